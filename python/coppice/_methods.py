"""Makes methods of the calls, and keeps their signatures for type checkers and `help`."""

import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_args, overload

from e2b import ConnectionConfig, NotFoundException, SandboxException
from e2b.api import api_exception_from_code
from e2b.connection_config import ApiParamsWithLogger
from packaging.version import Version

from . import _calls, _transport
from ._transport import Call, given

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

CONNECTION_OPTIONS = frozenset(ApiParamsWithLogger.__annotations__)


class _Method:
    def __init__(
        self,
        describe: Callable[..., Call[Any]],
        send: Callable[[Call[Any], ConnectionConfig], Any],
        takes_id: bool,
    ) -> None:
        self._describe, self._send, self._takes_id = describe, send, takes_id
        parameters = inspect.signature(describe).parameters
        # `**opts` would swallow a misspelt argument, such as a filter.
        (options,) = get_args(parameters["opts"].annotation)
        self._known = CONNECTION_OPTIONS.union(parameters, options.__annotations__)

    def _bound(self, sandbox: Any, owner: Any) -> Callable[..., Any]:
        def start(*args: Any, **kwargs: Any) -> Any:
            if unknown := kwargs.keys() - self._known:
                raise TypeError(f"{self._describe.__name__}() has no argument {min(unknown)!r}")
            this = sandbox
            if this is None and args and isinstance(args[0], owner):
                this, args = args[0], args[1:]
            options = given({name: kwargs[name] for name in kwargs.keys() & CONNECTION_OPTIONS})
            if this is None:
                params = dict(owner._resolve_api_params(**options))
            else:
                params = this.connection_config.get_api_params(**options) | options
            ids = [this.sandbox_id] if this is not None and self._takes_id else []
            call = self._describe(*ids, *args, **kwargs)
            if self._describe is _calls.fork:
                call = replace(call, read=partial(_children, owner, dict(params)))
            if call.timeout is not None and "request_timeout" not in options:
                params["request_timeout"] = call.timeout
            if call.timeout == 0:
                # A long answer that is read slowly would hold up the rest of an HTTP/2 connection.
                params["http_version"] = "1.1"
            return self._send(call, ConnectionConfig(**params))

        async def start_async(*args: Any, **kwargs: Any) -> Any:
            return await start(*args, **kwargs)

        return wraps(self._describe)(start_async if self._send is _transport.send_async else start)


class SandboxMethod(_Method, Generic[P, R]):
    """As in the SDK, it is called on a sandbox, or on the class with a sandbox's ID."""

    @overload
    def __get__(self, sandbox: None, owner: type) -> Callable[Concatenate[str, P], R]: ...
    @overload
    def __get__(self, sandbox: object, owner: type) -> Callable[P, R]: ...
    def __get__(self, sandbox: object, owner: type) -> Callable[..., R]:
        return self._bound(sandbox, owner)


class NodeMethod(_Method, Generic[P, R]):
    """It is about no one sandbox. Called on one, it takes that sandbox's connection options."""

    def __get__(self, sandbox: object, owner: type) -> Callable[P, R]:
        return self._bound(sandbox, owner)


class Giving(Generic[T]):
    """Names the result of a call that gives sandboxes, whose type depends on the class."""

    @classmethod
    def of(cls, call: Callable[P, Call[Any]]) -> Callable[P, Call[T]]:
        return call


def method(call: Callable[Concatenate[str, P], Call[T]]) -> SandboxMethod[P, T]:
    return SandboxMethod(call, _transport.send, takes_id=True)


def async_method(
    call: Callable[Concatenate[str, P], Call[T]],
) -> SandboxMethod[P, Coroutine[Any, Any, T]]:
    return SandboxMethod(call, _transport.send_async, takes_id=True)


def function(call: Callable[P, Call[T]]) -> NodeMethod[P, T]:
    return NodeMethod(call, _transport.send, takes_id=False)


def async_function(call: Callable[P, Call[T]]) -> NodeMethod[P, Coroutine[Any, Any, T]]:
    return NodeMethod(call, _transport.send_async, takes_id=False)


def generator(call: Callable[P, Call[T]]) -> NodeMethod[P, Generator[T, None, None]]:
    return NodeMethod(call, _transport.stream, takes_id=False)


def async_generator(call: Callable[P, Call[T]]) -> NodeMethod[P, AsyncGenerator[T, None]]:
    return NodeMethod(call, _transport.stream_async, takes_id=False)


def _children(kind: Any, params: dict[str, Any], answer: list[Any]) -> list[Any]:
    """The sandboxes of a fork. The answer has their tokens, so none needs a connect."""

    def child(entry: Any) -> Any:
        if error := entry.get("error"):
            usual = NotFoundException if error["code"] == 404 else SandboxException
            return api_exception_from_code(error["code"], error["message"], usual)
        sandbox = entry["sandbox"]
        headers = {
            "E2b-Sandbox-Id": sandbox["sandboxID"],
            "E2b-Sandbox-Port": str(ConnectionConfig.envd_port),
            "X-Access-Token": sandbox["envdAccessToken"],
        }
        return kind(
            sandbox_id=sandbox["sandboxID"],
            sandbox_domain=sandbox.get("domain"),
            envd_version=Version(sandbox["envdVersion"]),
            envd_access_token=sandbox["envdAccessToken"],
            traffic_access_token=sandbox.get("trafficAccessToken"),
            connection_config=ConnectionConfig(extra_sandbox_headers=headers, **params),
        )

    return list(map(child, answer))
