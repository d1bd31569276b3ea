"""The one thread that loads and runs the engine, and how requests reach it.

While it decodes, that thread only appends each token to a list. The event loop collects them on a timer: woken for
each token, it would take the interpreter's lock just when the next decode step is to be launched.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from threading import Event, Thread

from greenroom.backends.base import Floats
from greenroom.chat.dialect import TAGS
from greenroom.embeddings.embedder import Embedder
from greenroom.errors import CannotChat, LastingFault
from greenroom.generation.engine import Engine
from greenroom.generation.grammar_check import GrammarChecker
from greenroom.generation.guided_decoding import Guide, GuideFactory
from greenroom.generation.lazy_constraints import LazyConstraints
from greenroom.generation.loading import OpenedModel, Overrides, fitting_plan, open_file, serving_plan
from greenroom.generation.reply import Delta, Finish, Reply
from greenroom.generation.request import Request, Timings
from greenroom.generation.sampling import Odds, Sampling, odds
from greenroom.hub.pull import obtain_model
from greenroom.kvcache.segments import Prompt
from greenroom.models.bert import is_bert
from greenroom.planner.quantisations import best_quantisation
from greenroom.planner.search import Plan
from greenroom.progress import Progress
from greenroom.server.errors import ApiError, CannotEmbed
from greenroom.server.history import History, Record
from greenroom.server.limits import check_queue
from greenroom.server.request_log import log_entry
from greenroom.weights.gguf import GgufFile

_COLLECT_SECONDS = 0.025  # between two collections of a reply's tokens; its first and its end are not kept waiting
_WAITING_SECONDS = 0.5  # between two empty collections before that, which let a stream send keep-alives
_ABANDON_SECONDS = 5.0  # for a load to reach a point where it can stop; a stalled download never does
_CLOSE_SECONDS = 30.0  # for a prefill chunk to end and the engine to close, which saves what its cache has learnt


@dataclass(frozen=True)
class LoadedModel:
    opened: OpenedModel
    plan: Plan
    engine: Engine
    guides: GuideFactory
    grammar_checker: GrammarChecker = field(default_factory=GrammarChecker)


@dataclass(frozen=True)
class Job:
    """A request, whichever API it came through. It can run once."""

    prompt: Prompt
    max_tokens: int | None
    sampling: Sampling
    reply: Reply
    guide: Guide | None
    top_logprobs: int | None
    preamble: Callable[[], int] | None = None  # counts the prompt's tokens that come before the conversation itself
    constraints: LazyConstraints | None = None
    later_choices: Sequence[Callable[[], "Job"]] = ()  # each is made in its turn, since a guide may be large
    chat: str | None = None  # the id of the app's chat, for the disk cache


@dataclass(frozen=True)
class Finished:
    reason: Finish
    stop_string: str | None
    context_full: bool
    prompt_tokens: int  # the cached ones included
    cached_tokens: int
    reply_tokens: int  # those of the reasoning included
    reasoning_tokens: int
    prompt_tok_s: float
    decode_tok_s: float

    @property
    def prefill_seconds(self) -> float:
        return (self.prompt_tokens - self.cached_tokens) / self.prompt_tok_s if self.prompt_tok_s else 0.0

    @property
    def decode_seconds(self) -> float:
        """For clients that divide the reply's tokens by it. A reply of one token has only its prompt's rate."""
        rate = self.decode_tok_s or self.prompt_tok_s
        return self.reply_tokens / rate if rate else 0.0


class _Abandoned(BaseException):
    """Unwinds a load that nobody waits for any more, past any handler of ordinary errors."""


class _Task:
    """Work for the thread. The event loop makes it, waits for it, and closes it."""

    def __init__(self) -> None:
        self.cancel = Event()
        self.done = False
        self.error: BaseException | None = None
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()

    def finish(self, error: BaseException | None) -> None:
        self.error, self.done = error, True
        self.wake()

    def wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._woken.set)

    async def wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()
        self._woken.clear()

    def close(self) -> None:
        self.cancel.set()


class _Call(_Task):
    """It runs whole, between two steps."""

    def __init__(self, work: Callable[[_Task], None]) -> None:
        super().__init__()
        self._work = work

    def run(self) -> None:
        try:
            if not self.cancel.is_set():
                self._work(self)
        except (Exception, _Abandoned) as error:
            self.finish(error)
        else:
            self.finish(None)


class _Run(_Task):
    """A job on its way through the engine."""

    def __init__(self, job: Job, request_id: str) -> None:
        super().__init__()
        self.request_id = request_id
        self.tokens: deque[tuple[int, Odds | None]] = deque()
        self.begun = False  # it has made a token
        self.request: Request | None = None  # once the thread has taken it
        self._job = job

    @property
    def timings(self) -> Timings | None:
        """None while it waits."""
        return self.request.timings if self.request else None

    def start(self, engine: Engine) -> None:
        job = self._job
        self.request = engine.request(
            job.prompt,
            job.max_tokens,
            job.sampling,
            job.reply.stop_tokens,
            guide=job.guide,
            constraints=job.constraints,
            cancel=self.cancel,
            preamble=job.preamble,
            chat=job.chat,
        )
        engine.add_request(self.request)

    def collect(self) -> bool:
        """After each step, while its logits last. Says whether the request has ended, and raises its error."""
        assert self.request
        tokens, count = self.request.tokens, self._job.top_logprobs
        while tokens:
            token = tokens.popleft()
            self.tokens.append((token.id, None if count is None else odds(token.logits, token.id, count)))
            if not self.begun:
                self.begun = True
                self.wake()
        if self.request.error:
            raise self.request.error
        return self.request.is_done


class Worker:
    """Its methods belong to the event loop. Tasks start in order of arrival, and never wait for a slow client."""

    def __init__(self, alias: str | None = None) -> None:
        self.alias = alias  # the model's name in every answer, instead of its file's
        self.loaded: LoadedModel | Embedder | None = None
        self.loading = ("Starting", 0, 0)  # stage, done, total
        self.has_failed = False  # there was a lasting fault, and no reply has come since
        self.fault = ""  # the latest one's message
        self.history = History()
        self.open_requests = 0  # requests that run or wait
        self._tasks: SimpleQueue[_Call | _Run | None] = SimpleQueue()
        self._runs: list[_Run] = []  # that the engine has. Only the thread changes it, by replacing the list
        self._thread = Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def running(self) -> list[tuple[str, Timings]]:
        """Each request that has left the queue, by its X-Request-Id, which may be empty."""
        return [(run.request_id, timings) for run in self._runs if (timings := run.timings)]

    def either_model(self) -> LoadedModel | Embedder:
        if self.loaded is None:
            raise ApiError(503, f"The model is not ready yet ({self.loading[0]}). /health says when it is.", "loading")
        return self.loaded

    def ready(self) -> LoadedModel:
        if isinstance(loaded := self.either_model(), Embedder):
            raise CannotChat(loaded.name)
        return loaded

    def ready_embedder(self) -> Embedder:
        if isinstance(loaded := self.either_model(), LoadedModel):
            raise CannotEmbed(loaded.opened.model.name)
        return loaded

    async def load(
        self, name: str, overrides: Overrides, progress: Progress, for_chat: bool = False
    ) -> LoadedModel | Embedder:
        def work(task: _Task) -> None:
            def report(stage: str, done: int, total: int) -> None:
                if task.cancel.is_set() and self.loaded is None:
                    raise _Abandoned
                self.loading = (stage, done, total)
                progress(stage, done, total)

            file = GgufFile(obtain_model(best_quantisation(name, report, overrides), report))
            if is_bert(file) and not for_chat:
                self.loaded = Embedder(file, overrides, report, self.alias)
                return
            opened = open_file(file, report, overrides)
            opened = replace(opened, model=replace(opened.model, name=self.alias or opened.model.name))
            report("Planning", 0, 0)
            plan = (fitting_plan if for_chat else serving_plan)(opened.model, overrides, progress=report)
            report("Loading the model", 0, 0)
            guides = GuideFactory(opened.tokenizer, opened.model.vocab, opened.chat.stop_tokens, TAGS)
            # This builds the merge table, which the first request should not wait for. A file whose tokenizer fails
            # still serves token ids, and says what is wrong to other requests.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(opened.tokenizer.encode, "")
                engine = Engine(opened.file, plan.settings, report, plan.notices)
            self.loaded = LoadedModel(opened, plan, engine, guides)

        await self._call(work)
        return self.either_model()

    async def embed(self, tokens: Sequence[int]) -> Floats:
        embedder, vectors = self.ready_embedder(), []
        try:
            await self._call(lambda task: vectors.append(embedder.embed(tokens)))
        except LastingFault as fault:
            self.has_failed, self.fault = True, str(fault)
            raise
        return vectors[0]

    def record(self, record: Record) -> None:
        self.history.add(record)
        if entry := log_entry.get(None):
            entry.replies.append(record)

    async def _call(self, work: Callable[[_Task], None]) -> None:
        with closing(_Call(work)) as task:
            self._tasks.put(task)
            while not task.done:
                await task.wait(_WAITING_SECONDS)
        if task.error:
            raise task.error

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Counts a request against the queue's limit, for as long as it is open."""
        check_queue(self.open_requests)
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    async def reply(
        self, job: Job, route: str, request_id: str = ""
    ) -> AsyncGenerator[Sequence[Delta | Finished], None]:
        """Yields what has come since the last time, which may be nothing, and `Finished` at the end of each choice.

        Closing it cancels. Each choice joins the queue anew, so that many do not hold up other requests.
        """
        for make in (None, *job.later_choices):
            choice = await asyncio.to_thread(make) if make else job
            async with aclosing(self._choice(choice, route, request_id)) as updates:
                async for update in updates:
                    yield update

    async def _choice(self, job: Job, route: str, request_id: str) -> AsyncGenerator[Sequence[Delta | Finished], None]:
        engine, reply = self.ready().engine, job.reply
        run, prompt_tokens, outcome = _Run(job, request_id), len(job.prompt.tokens), "cancelled"
        try:
            with closing(run):
                self._tasks.put(run)
                while True:
                    await run.wait(_COLLECT_SECONDS if run.begun else _WAITING_SECONDS)
                    done, deltas = run.done, []
                    while run.tokens and not reply.finish:
                        deltas += reply.add(*run.tokens.popleft())
                    if done and not reply.finish and not run.error:
                        deltas += reply.end(cut=True)
                    if reply.finish:
                        break
                    yield deltas
                    if done and run.error:
                        outcome = "error"
                        raise run.error
            outcome = reply.finish
        finally:
            timings = (run.begun and run.timings) or Timings()
            counts = prompt_tokens, timings.cached_tokens, len(reply.token_ids)
            rates = timings.prompt_tok_s, timings.decode_tok_s
            self.record(Record(time.time(), route, *counts, *rates, outcome))
        full = prompt_tokens + len(reply.token_ids) >= engine.settings.max_context
        yield [*deltas, Finished(reply.finish, reply.stop_string, full, *counts, reply.reasoning_tokens, *rates)]

    async def close(self) -> None:
        """Call it once no request is left."""
        self._tasks.put(None)
        await asyncio.to_thread(self._thread.join, _CLOSE_SECONDS if self.loaded else _ABANDON_SECONDS)

    def _run(self) -> None:
        while True:
            if self._runs and self._tasks.empty():
                self.ready().engine.step()
                self._runs = [run for run in self._runs if self._goes_on(run, run.collect)]
            elif isinstance(task := self._tasks.get(), _Call):
                task.run()
            elif task is None:
                break
            elif self._goes_on(task, partial(task.start, self.ready().engine)):
                self._runs = [*self._runs, task]
            task = None  # it must not keep its prompt alive
        if loaded := self.loaded:
            (loaded if isinstance(loaded, Embedder) else loaded.engine).close()

    def _goes_on(self, run: _Run, has_ended: Callable[[], bool | None]) -> bool:
        """On the thread, since the client may have left by the time of a fault."""
        try:
            if not has_ended():
                return True
        except Exception as error:
            run.cancel.set()
            if isinstance(error, LastingFault):
                self.has_failed, self.fault = True, str(error)
            run.finish(error)
        else:
            self.has_failed &= not run.begun
            run.finish(None)
        return False
