"""A thread for copies, which a dead disk or GPU may stop for good."""

import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread, current_thread
from typing import Any

_Work = tuple[Future[Any], Callable[[], Any]]

_EXIT_TIMEOUT_S = 1.0  # for the last copy of an engine that was never closed


class CopyThread(Executor):
    """Runs its work in order. Python would join a `ThreadPoolExecutor`'s thread at exit, however long that took, and
    the process would keep all its memory meanwhile."""

    def __init__(self, name: str, timeout_s: float) -> None:
        """`shutdown` waits for no more than `timeout_s` seconds."""
        self._timeout_s = timeout_s
        self._queue: SimpleQueue[_Work | None] = SimpleQueue()
        self._thread = Thread(target=_serve, args=(self._queue,), name=name, daemon=True)
        self._thread.start()
        self._finalizer = weakref.finalize(self, _end, self._queue, self._thread, _EXIT_TIMEOUT_S)

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        if not self._finalizer.alive:
            raise RuntimeError(f"The thread {self._thread.name} has been shut down")
        future: Future[Any] = Future()
        self._queue.put((future, partial(work, *arguments, **keywords)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._finalizer.detach()
        while cancel_futures:
            try:
                if queued := self._queue.get_nowait():
                    queued[0].cancel()
            except Empty:
                break
        _end(self._queue, self._thread, self._timeout_s if wait else 0)


def _serve(queue: SimpleQueue[_Work | None]) -> None:
    while queued := queue.get():
        _run(*queued)
        del queued  # an idle thread must not keep its owner alive


def _run(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def _end(queue: SimpleQueue[_Work | None], thread: Thread, timeout_s: float) -> None:
    queue.put(None)
    if thread is not current_thread():
        thread.join(timeout_s)
