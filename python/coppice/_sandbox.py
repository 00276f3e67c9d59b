"""The SDK's two classes, with the calls added."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

import e2b
from e2b.connection_config import ApiParamsWithLogger

from . import _calls
from ._create import CreateOptions, carry_errors, needs_patience, sdk_arguments
from ._methods import (
    Giving,
    async_function,
    async_generator,
    async_method,
    function,
    generator,
    method,
)
from ._transport import Call

if TYPE_CHECKING:
    # The SDK's `connect` returns an object of the class that it is called on, but is not typed so.
    def _any_connect(
        sandbox_id: str,
        timeout: int | None = None,
        *,
        on_resume: e2b.SandboxOnResume | e2b.SandboxOnResumeOptions | None = "restore",
        **opts: Unpack[ApiParamsWithLogger],
    ) -> Call[Any]: ...

    _connect = Giving["Sandbox"].of(_any_connect)
    _async_connect = Giving["AsyncSandbox"].of(_any_connect)

_fork = Giving["list[Sandbox | Exception]"].of(_calls.fork)
_async_fork = Giving["list[AsyncSandbox | Exception]"].of(_calls.fork)


class Sandbox(e2b.Sandbox):
    """An `e2b.Sandbox` that also has Coppice's own calls."""

    get_changes = method(_calls.get_changes)
    download_changes = method(_calls.download_changes)
    get_record = method(_calls.get_record)
    set_reward = method(_calls.set_reward)
    get_turns = method(_calls.get_turns)
    delete_turns = method(_calls.delete_turns)
    rollback = method(_calls.rollback)
    fork = method(_fork)

    get_snapshot_changes = function(_calls.get_snapshot_changes)
    download_snapshot_changes = function(_calls.download_snapshot_changes)
    pause_all = function(_calls.pause_all)
    resume_all = function(_calls.resume_all)
    kill_all = function(_calls.kill_all)
    export = generator(_calls.export)

    @classmethod
    def create(  # type: ignore[override]
        cls,
        template: str | None = None,
        timeout: int | None = None,
        metadata: Mapping[str, str] | None = None,
        envs: dict[str, str] | None = None,
        **options: Unpack[CreateOptions],
    ) -> Self:
        """The SDK's `create`, with `carry`, `drives`, `turns`, `turn_seconds` and `output`."""
        arguments = sdk_arguments(metadata, options)
        with carry_errors(options):
            sandbox = super().create(template, timeout, envs=envs, **arguments)
        _restore_request_timeout(sandbox, options)
        return sandbox

    if TYPE_CHECKING:
        connect = method(_connect)

        def __enter__(self) -> Self: ...


class AsyncSandbox(e2b.AsyncSandbox):
    """An `e2b.AsyncSandbox` that also has Coppice's own calls."""

    get_changes = async_method(_calls.get_changes)
    download_changes = async_method(_calls.download_changes)
    get_record = async_method(_calls.get_record)
    set_reward = async_method(_calls.set_reward)
    get_turns = async_method(_calls.get_turns)
    delete_turns = async_method(_calls.delete_turns)
    rollback = async_method(_calls.rollback)
    fork = async_method(_async_fork)

    get_snapshot_changes = async_function(_calls.get_snapshot_changes)
    download_snapshot_changes = async_function(_calls.download_snapshot_changes)
    pause_all = async_function(_calls.pause_all)
    resume_all = async_function(_calls.resume_all)
    kill_all = async_function(_calls.kill_all)
    export = async_generator(_calls.export)

    @classmethod
    async def create(  # type: ignore[override]
        cls,
        template: str | None = None,
        timeout: int | None = None,
        metadata: Mapping[str, str] | None = None,
        envs: dict[str, str] | None = None,
        **options: Unpack[CreateOptions],
    ) -> Self:
        """The SDK's `create`, with `carry`, `drives`, `turns`, `turn_seconds` and `output`."""
        arguments = sdk_arguments(metadata, options)
        with carry_errors(options):
            sandbox = await super().create(template, timeout, envs=envs, **arguments)
        _restore_request_timeout(sandbox, options)
        return sandbox

    if TYPE_CHECKING:
        connect = async_method(_async_connect)

        async def __aenter__(self) -> Self: ...


def _restore_request_timeout(sandbox: Sandbox | AsyncSandbox, options: CreateOptions) -> None:
    """The SDK would give every later request the long limit that only the carry needed."""
    if needs_patience(options):
        usual = e2b.ConnectionConfig(**sandbox._resolve_api_params())
        sandbox.connection_config.request_timeout = usual.request_timeout
