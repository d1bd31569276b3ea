"""The real server on a thread of the test's own process, and a reply with calls for a scripted model to give."""

import asyncio
import threading
from contextlib import contextmanager

from greenroom.progress import silent
from greenroom.server.app import serving
from greenroom.server.listener import listen
from greenroom.server.worker import Worker
from tests.support.commands import Client

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TWO_CALLS = (
    "Hm.\n</think>\n\nWait.\n\n"
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>\n"
    "<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n</function>\n</tool_call>"
)


@contextmanager
def server_thread(model, api_key=None, max_context=256, origins=(), image_hosts=(), device="cpu"):
    listener, stop = listen("127.0.0.1", 0, api_key, origins, image_hosts), threading.Event()

    async def serve():
        worker = Worker()
        async with serving(worker, listener):
            await worker.load(str(model), {"device": device, "max_context": max_context, "pool_workers": 1}, silent)
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    try:
        yield Client(listener.url)
    finally:
        stop.set()
        thread.join()
