"""The prepared sandboxes that trials are forked from, one for each task."""

import asyncio
import atexit
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import httpx
from coppice import AsyncSandbox, Sandbox
from e2b.exceptions import NotFoundException, RateLimitException, SandboxException
from tenacity import retry, retry_if_exception_type, wait_random_exponential

from .builds import Template

# A source ends by itself this long after its last fork, even if this process is killed.
LINGER_SECONDS = 120


@dataclass(frozen=True)
class Source:
    sandbox: AsyncSandbox
    template: Template


_sources: dict[str, Source] = {}
# A lock belongs to one event loop.
_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, defaultdict[str, asyncio.Lock]]
_locks = WeakKeyDictionary()


# A full node or quota frees up. The trial's time limit bounds the wait.
when_there_is_room = retry(
    retry=retry_if_exception_type(RateLimitException), wait=wait_random_exponential(max=15)
)


@when_there_is_room
async def fork(
    task: str, prepare: Callable[[], Awaitable[Source]], timeout: int, labels: dict[str, str]
) -> tuple[AsyncSandbox, Template]:
    """A new copy of the source of `task`, which `prepare` makes unless it is there."""
    async with _locks.setdefault(asyncio.get_running_loop(), defaultdict(asyncio.Lock))[task]:
        if not await _kept(task):
            _sources[task] = await prepare()
            await _kept(task)
        source = _sources[task]
    # The class's method, since an instance's connections belong to the loop that made it.
    (child,) = await AsyncSandbox.fork(source.sandbox.sandbox_id, timeout=timeout, metadata=labels)
    if isinstance(child, Exception):
        raise child
    return child, source.template


async def _kept(task: str) -> bool:
    if task in _sources:
        with suppress(NotFoundException):
            await AsyncSandbox.set_timeout(_sources[task].sandbox.sandbox_id, LINGER_SECONDS)
            return True
        del _sources[task]
    return False


@atexit.register
def _end_all() -> None:
    # If the node does not answer, they expire.
    with suppress(SandboxException, httpx.TransportError):
        for source in _sources.values():
            Sandbox.kill(source.sandbox.sandbox_id, request_timeout=5)
