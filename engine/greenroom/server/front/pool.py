"""Which models are loaded: it loads one on demand, makes room for it, and unloads it when it has been idle."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from aiohttp import ClientSession

from greenroom.errors import UserError
from greenroom.hardware.vram_release import wait_until_freed
from greenroom.hub.installed import Installed
from greenroom.server.errors import ApiError, api_error
from greenroom.server.front.budget import Budget, Footprint
from greenroom.server.front.child import Child
from greenroom.server.limits import check_queue
from greenroom.server.request_log import RequestLog

_LOADING_POLL_SECONDS = 0.05


@dataclass(eq=False)
class Member:
    """A model, from the first request for it until its process has gone."""

    child: Child
    idle_seconds: float
    users: int = 0  # requests that it answers, or that wait for it to load
    last_used: float = field(default_factory=time.monotonic)
    footprint: Footprint | None = None  # None while it waits for room
    running: dict[str, Any] | None = None  # its entry of /api/ps, once it is loaded
    failure: ApiError | None = None  # why it was not loaded
    leaving: str = ""  # why it takes no more requests, and ends after its last

    @property
    def model(self) -> Installed:
        return self.child.model

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if no more requests come."""
        return self.idle_seconds - (0 if self.users else time.monotonic() - self.last_used)


class Pool:
    """Belongs to the event loop. Models get room in order of arrival, and none is unloaded during a request."""

    def __init__(
        self,
        budget: Budget,
        flags: Callable[[Installed], Sequence[str]],
        idle_seconds: float,
        session: ClientSession,
        log: RequestLog,
    ) -> None:
        self.members: dict[Path, Member] = {}
        self._budget, self._flags, self._idle_seconds = budget, flags, idle_seconds
        self._session, self._log = session, log
        self._open: Counter[Path] = Counter()  # requests, also those that wait for a member to leave
        self._in_the_way: list[Member] = []  # their new requests wait, or the model that needs room would never get it
        self._turn = asyncio.Lock()  # to make room
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def loaded(self) -> list[Member]:
        """The most recently used first."""
        return [member for member in self.wanted if member.running]

    @property
    def wanted(self) -> list[Member]:
        """Those that are loaded, and then those on their way."""
        staying = (member for member in self.members.values() if member.users or not member.leaving)
        return sorted(staying, key=lambda member: (not member.running, -member.last_used))

    @asynccontextmanager
    async def use(self, model: Installed, idle_seconds: float | None = None) -> AsyncIterator[Member]:
        """Waits until the model is loaded, and keeps it so. `idle_seconds` replaces its idle time."""
        check_queue(self._open[model.path])
        self._open[model.path] += 1
        try:
            await self._until(lambda: self._is_open(model.path))
            member = self.members.get(model.path) or self._add(model)
            member.users, member.last_used = member.users + 1, time.monotonic()
            if idle_seconds is not None:
                member.idle_seconds = idle_seconds
            try:
                await self._until(lambda: member.running or member.failure)
                if failure := member.failure:
                    raise ApiError(failure.status, str(failure), failure.code, failure.param)
                yield member
            finally:
                member.users, member.last_used = member.users - 1, time.monotonic()
                self._notify()
        finally:
            self._open[model.path] -= 1

    async def unload(self, path: Path, reason: str = "a client asked") -> None:
        """Returns once its requests are answered and its memory is free."""
        if member := self.members.get(path):
            member.leaving = reason
            self._notify()
            await self._until(lambda: self.members.get(path) is not member)

    async def close(self) -> None:
        """Call it once no request is left."""
        await asyncio.gather(*[self.unload(path, "the server ends") for path in self.members])

    def _is_open(self, path: Path) -> bool:
        member = self.members.get(path)
        return not member or not (member.leaving or member.child.has_ended or member in self._in_the_way)

    def _add(self, model: Installed) -> Member:
        member = self.members[model.path] = Member(Child(model, self._session, self._log), self._idle_seconds)
        self._tasks.add(task := asyncio.create_task(self._run(member)))
        task.add_done_callback(self._tasks.discard)
        return member

    async def _run(self, member: Member) -> None:
        child, name = member.child, member.model.name
        try:
            async with self._turn:
                await self._make_room(member)
            if member.footprint:
                self._log.write(f"Loading {name}")
                await self._load(member, member.footprint)
                member.leaving = await self._stay(member)
        except UserError as error:
            member.failure = ApiError(400, f"{name} cannot be loaded. {error}", "model_not_loaded", "model")
        except Exception as error:
            member.failure = api_error(error)
        finally:
            member.leaving = member.leaving or "it could not be loaded"
            self._notify()
            await child.stop()
            if member.footprint:
                if member.footprint.on_gpu:
                    await asyncio.to_thread(wait_until_freed, child.pid)
                self._log.write(f"Unloaded {name}: {member.leaving}")
            del self.members[member.model.path]
            self._notify()

    async def _make_room(self, member: Member) -> None:
        """Gives it a footprint, unless its requests all leave first."""
        needed, shared = None, False
        try:
            while member.users:
                holders = {each: each.footprint for each in self.members.values() if each.footprint}
                if needed is None or (shared and not holders):  # then the PC can be measured afresh
                    shared = bool(holders)
                    needed = await asyncio.to_thread(self._budget.footprint, member.model, list(holders.values()))
                    continue
                order = sorted(holders, key=lambda each: (not each.leaving, each.users > 0, each.last_used))
                others = [order[at] for at in self._budget.in_the_way(needed, [holders[each] for each in order])]
                if not others:
                    member.footprint = needed
                    return
                evicted = [] if any(each.users for each in others) else [each for each in others if not each.leaving]
                for each in evicted:
                    each.leaving = f"{member.model.name} needs the room"
                if evicted or others != self._in_the_way:
                    self._in_the_way = others
                    self._notify()
                await self._changed.wait()
        finally:
            self._in_the_way = []
            self._notify()

    async def _load(self, member: Member, footprint: Footprint) -> None:
        """It goes on after its clients have left, since they will most likely try again."""
        child = member.child
        await child.start([*self._flags(member.model), *([] if footprint.on_gpu else ["--device=cpu"])], self._notify)
        while member.users or not member.leaving:
            if child.has_ended:
                raise await child.failure()
            if running := (await child.get("/api/ps")).get("models"):
                member.running, member.last_used = running[0], time.monotonic()
                member.footprint = replace(footprint, ram_bytes=running[0]["size"] - running[0]["size_vram"])
                self._notify()
                return
            await asyncio.sleep(_LOADING_POLL_SECONDS)

    async def _stay(self, member: Member) -> str:
        """Returns when the model is to be unloaded, with the reason."""
        checked = member.last_used
        while not member.child.has_ended:
            if not member.users and (member.leaving or member.seconds_left <= 0):
                return member.leaving or "it was idle"
            if checked != member.last_used:
                checked = member.last_used
                if (await member.child.get("/health")).get("status") == "failed":
                    member.leaving = "it had a lasting fault"
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(None if member.users or math.isinf(left := member.seconds_left) else left):
                    await self._changed.wait()
        return "its process ended"

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()
