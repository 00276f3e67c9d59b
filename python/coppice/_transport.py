"""Sends a call through the SDK's own HTTP client, so that its settings and retries apply."""

import json
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

import httpx
from e2b import ConnectionConfig, SandboxException, SandboxNotFoundException
from e2b.api import client_async, client_sync, handle_api_exception

T = TypeVar("T", covariant=True)

File = str | os.PathLike[str] | IO[bytes]


@dataclass(frozen=True)
class Call(Generic[T]):
    """A request, and how to read its answer. It does no I/O, so it serves both kinds of client."""

    method: str
    path: str
    read: Callable[[Any], T]
    query: Mapping[str, Any] = field(default_factory=dict)
    body: Mapping[str, Any] | None = None
    timeout: float | None = None
    """Replaces the SDK's time limit unless the caller gives one. 0 is no limit."""
    to: File | None = None
    """Takes the answer, in place of `read`."""


def send(call: Call[T], config: ConnectionConfig) -> T:
    with _sink(call.to) as sink, closing(_chunks(call, config)) as chunks:
        for chunk in chunks:
            sink.write(chunk)
        return _result(call, sink)


async def send_async(call: Call[T], config: ConnectionConfig) -> T:
    with _sink(call.to) as sink:
        async with aclosing(_chunks_async(call, config)) as chunks:
            async for chunk in chunks:
                sink.write(chunk)
        return _result(call, sink)


def stream(call: Call[T], config: ConnectionConfig) -> Generator[T, None, None]:
    """Reads each line of the answer as it arrives."""
    rest = bytearray()
    with closing(_chunks(call, config)) as chunks:
        for chunk in chunks:
            yield from map(call.read, _lines(rest, chunk))


async def stream_async(call: Call[T], config: ConnectionConfig) -> AsyncGenerator[T, None]:
    rest = bytearray()
    async with aclosing(_chunks_async(call, config)) as chunks:
        async for chunk in chunks:
            for line in _lines(rest, chunk):
                yield call.read(line)


def _chunks(call: Call[Any], config: ConnectionConfig) -> Generator[bytes, None, None]:
    client = client_sync.get_api_client(config).get_httpx_client()
    with client.stream(**_request(call)) as response:
        if not response.is_success:
            response.read()
            raise _failure(response)
        yield from response.iter_bytes()


async def _chunks_async(call: Call[Any], config: ConnectionConfig) -> AsyncGenerator[bytes, None]:
    client = client_async.get_api_client(config).get_async_httpx_client()
    async with client.stream(**_request(call)) as response:
        if not response.is_success:
            await response.aread()
            raise _failure(response)
        async for chunk in response.aiter_bytes():
            yield chunk


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _request(call: Call[Any]) -> dict[str, Any]:
    return {"method": call.method, "url": call.path, "params": given(call.query), "json": call.body}


def _failure(response: httpx.Response) -> Exception:
    kind = SandboxNotFoundException if response.status_code == 404 else SandboxException
    error: Exception = handle_api_exception(response, kind)
    return error


def _result(call: Call[T], sink: IO[bytes]) -> T:
    text = sink.getvalue() if call.to is None and isinstance(sink, BytesIO) else b""
    return call.read(json.loads(text) if text else None)


def _lines(rest: bytearray, chunk: bytes) -> Iterator[Any]:
    """The JSON of each line that `chunk` completes. What follows the last stays in `rest`.

    httpx would also split at characters such as U+2028, which a command may print.
    """
    *ends, last = chunk.split(b"\n")
    for end in ends:
        yield json.loads(rest + end)
        rest.clear()
    rest += last


@contextmanager
def _sink(to: File | None) -> Iterator[IO[bytes]]:
    """A path gets its content only when that is whole, since a tar that is cut short may parse."""
    if not isinstance(to, str | os.PathLike):
        yield BytesIO() if to is None else to
        return
    unfinished = Path(to).with_name(f".{uuid.uuid4().hex}.part")
    try:
        with unfinished.open("xb") as file:
            yield file
        unfinished.replace(to)
    finally:
        unfinished.unlink(missing_ok=True)
