"""A server on loopback that streams whatever replies it is given, and a launcher that is connected to it."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue
from threading import Thread
from types import SimpleNamespace

from PySide6.QtCore import QObject, Signal

from greenroom_app.state.engine.api_client import ApiClient
from greenroom_app.state.engine.model_choice import ModelChoice
from greenroom_app.state.engine.supervisor import Phase

USUAL = {"temperature": 1.0, "top_p": 0.95, "top_k": 500, "min_p": 0.0, "repetition_penalty": 1.0, "seed": None}
STATS = {
    "decode_tok_s": 42.5,
    "running": [],
    "waiting": 0,
    "recent_requests": [],
    "settings": {"max_context": 32_768},
    "model": {"reasoning": True, "tools": True, "vision": True},
    "sampling": dict.fromkeys(("auto", "low", "medium", "high"), USUAL | {"presence_penalty": 0.0})
    | {"none": USUAL | {"temperature": 0.7, "presence_penalty": 1.5}},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(STATS).encode())

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        if self.headers["X-Request-Id"].startswith("title-"):
            server.title_requests.append(body)
            (script := Queue()).put({"content": server.title})
            script.put("stop")
        else:
            server.requests.append(body)
            script = server.scripts.get(str(body["messages"][-1]["content"]), server.scripts[None])
        if len(json.dumps(body["messages"])) > server.longest_chars:
            self.send_response(400)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": "Too long", "code": "context_length_exceeded"}}).encode())
            return
        self.send_response(200)
        self.end_headers()
        start, tokens = time.monotonic(), 0
        try:
            while isinstance(delta := script.get(), dict):
                tokens += 1
                time.sleep(max(start + tokens / self.server.tok_s - time.monotonic(), 0))
                self.event({"choices": [{"delta": delta}]})
            usage = {"prompt_tokens": 100, "completion_tokens": tokens}
            self.event({"choices": [{"delta": {}, "finish_reason": delta}], "usage": usage})
        except OSError:
            pass  # the reply was stopped

    def event(self, body):
        self.wfile.write(f"data: {json.dumps(body)}\n\n".encode())

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    def __init__(self, tok_s=float("inf")):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.tok_s = tok_s
        self.requests = []
        self.longest_chars = float("inf")  # of the messages that fit
        self.title, self.title_requests = "", []
        self.scripts = {None: Queue()}  # deltas, then a finish reason. By the message that they answer, or for any
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def write(self, *pieces, field="content", to=None):
        for piece in pieces:
            self.scripts.setdefault(to, Queue()).put({field: piece})

    def call(self, *calls):
        """Each is a tool's name and its arguments, which arrive in two pieces."""
        for index, (name, arguments) in enumerate(calls):
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            for function in {"name": name, "arguments": text[:3]}, {"arguments": text[3:]}:
                self.write([{"index": index, "function": function}], field="tool_calls")
        self.finish("tool_calls")

    def finish(self, reason="stop", to=None):
        self.scripts[to].put(reason)


class ScriptedEngine(QObject):
    changed = Signal()
    measured = Signal(object)
    phase = Phase.READY
    failure = timing = None


class ScriptedLauncher(QObject):
    changed = Signal()
    choice = ModelChoice("Scripted model")
    history = SimpleNamespace(synthetic=False)

    def __init__(self, address):
        super().__init__()
        self.engine = ScriptedEngine(self)
        self.engine.api = ApiClient(address, self)

    def wake(self):
        pass

    def begin(self):
        self.engine.measured.emit(STATS)
        self.engine.changed.emit()
