"""Turns the arguments of a create into the metadata that the node reads its settings from."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import e2b
from e2b import InvalidArgumentException, SandboxException

from ._records import api_name

# The node gives up comparing two disks after ten minutes, and may first have waited for a guest
# that is silent. A client that gave up sooner could not tell whose fault that was.
COMPARISON_SECONDS = 720

Paths = str | Sequence[str]


class CarryException(SandboxException):
    """The source's files cannot be read, or do not fit. That is its guest's doing."""


@dataclass(frozen=True)
class Carry:
    """The paths that a new sandbox is to have as `source` has them, deletions included."""

    source: e2b.Sandbox | e2b.AsyncSandbox | str
    """A running or paused sandbox, its ID, or a snapshot."""
    paths: Paths
    _: KW_ONLY
    exclude: Paths = ()
    """Absolute paths or patterns, or patterns that begin with `**/`."""
    turn: int | None = None
    """Takes the files from this turn of the source, which may then have ended."""

    def __post_init__(self) -> None:
        scope(self.paths, self.exclude)

    def __str__(self) -> str:
        """The value of the metadata `coppice.carry`."""
        source = self.source if isinstance(self.source, str) else self.source.sandbox_id
        turn = "" if self.turn is None else f"@{self.turn}"
        return f"{source}{turn}:{scope(self.paths, self.exclude)}"


class CreateOptions(e2b.ApiParams, total=False):
    carry: Carry | None
    """Files of another sandbox to start with."""
    drives: Mapping[str, str] | None
    """The snapshot to mount, read-only, at each path."""
    turns: bool | None
    """Keeps the state after each command."""
    turn_seconds: int | None
    """How long those states outlive the sandbox."""
    output: bool | None
    """Keeps the beginning and the end of each command's output in the record."""

    # The SDK's own.
    secure: bool | None
    allow_internet_access: bool | None
    mcp: e2b.McpServer | None
    network: e2b.SandboxNetworkOpts | None
    iam: e2b.SandboxIamOpts | None
    lifecycle: e2b.SandboxLifecycle | None
    volume_mounts: Mapping[str, e2b.Volume | e2b.AsyncVolume | str] | None
    logger: logging.Logger | None
    idempotency_key: str | None
    cpu_count: int | None
    memory_mb: int | None


def scope(paths: Paths, exclude: Paths) -> str:
    """Paths and exclusions, as the list that the node reads."""
    included, excluded = ([it] if isinstance(it, str) else list(it) for it in (paths, exclude))
    if not included:
        raise InvalidArgumentException("Give at least one path.")
    return ",".join([*map(_listed, included), *(f"!{_listed(it, '**/')}" for it in excluded)])


def _listed(path: str, other_start: str = "/") -> str:
    """Refuses a path that the node would take for another, since it splits and trims its lists."""
    if "," in path:
        why = "has a comma, which separates paths in the metadata. Name a folder above it"
    elif not path.startswith(("/", other_start)):
        why = "must begin with /, or with **/ if it is excluded"
    elif path != path.rstrip():
        why = "ends with white space, which the node would drop. Name a folder above it"
    else:
        return path
    raise InvalidArgumentException(f"The path {path!r} {why}.")


def sdk_arguments(metadata: Mapping[str, str] | None, options: CreateOptions) -> dict[str, Any]:
    """The keyword arguments for the SDK's own `create`."""
    rest: dict[str, Any] = dict(options)
    if drives := rest.pop("drives", None):
        rest["drives"] = ",".join(f"{name}:{_listed(path)}" for path, name in drives.items())
    labels = dict(metadata or {})
    for name in ("carry", "drives", "turns", "turn_seconds", "output"):
        if (value := rest.pop(name, None)) is not None:
            key = f"coppice.{api_name(name)}"
            if key in labels:
                raise InvalidArgumentException(f"Give `{name}` or the metadata {key}, not both.")
            labels[key] = ("on" if value else "off") if isinstance(value, bool) else str(value)
    if needs_patience(options):
        rest["request_timeout"] = COMPARISON_SECONDS
    return {**rest, "metadata": labels}


def needs_patience(options: CreateOptions) -> bool:
    return options.get("carry") is not None and options.get("request_timeout") is None


@contextmanager
def carry_errors(options: CreateOptions) -> Iterator[None]:
    try:
        yield
    except SandboxException as error:
        if error.status_code == 422:
            raise CarryException(*error.args, status_code=422) from None
        raise
