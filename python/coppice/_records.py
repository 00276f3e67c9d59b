"""What the node answers, as typed values. The fields are the API's, in Python's spelling."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from datetime import datetime
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

Fault = Literal["guest", "machine"]
EndReason = Literal["killed", "expired", "exited", "lost"]


@dataclass(frozen=True)
class Change:
    path: str
    change: Literal["added", "modified", "deleted"]


@dataclass(frozen=True)
class Turn:
    turn: int
    captured_at: datetime
    stored_bytes: int
    expires_at: datetime | None
    """None while its sandbox lives."""


@dataclass(frozen=True)
class Output:
    """The beginning and the end of what a command printed."""

    stdout: str
    stderr: str
    omitted_bytes: int


@dataclass(frozen=True)
class Command:
    """Its duration, exit code and status are None if it has not ended."""

    pid: int
    command: str
    user: str
    started_at: datetime
    duration_ms: int | None
    exit_code: int | None
    status: str | None
    timed_out: bool
    turn: int | None
    output: Output | None


@dataclass(frozen=True)
class Request:
    """What passed the egress gateway. The method is CONNECT for a connection that is not HTTP."""

    at: datetime
    method: str
    url: str
    status: int | None
    bytes: int
    outcome: Literal["live", "cached", "replayed", "refused", "failed"]
    reason: str | None


@dataclass(frozen=True)
class Record:
    """What happened in a sandbox, which may have ended."""

    sandbox_id: str
    template_id: str
    alias: str | None
    image_digest: str | None
    parent_sandbox_id: str | None
    parent_turn: int | None
    ancestors: list[str]
    metadata: dict[str, str]
    started_at: datetime
    ended_at: datetime | None
    end_reason: EndReason | None
    end_detail: str | None
    fault: Fault | None
    fault_evidence: str | None
    reward: float | None
    commands: list[Command]
    oom_kills: int
    disk_full: bool
    host_disk_full: bool
    refused: dict[str, int]
    stalled_ms: int
    unresponsive: bool
    truncated: bool
    requests: list[Request]


@dataclass(frozen=True)
class Outcomes:
    """The result of acting on every sandbox that has some metadata."""

    done: list[str]
    failed: dict[str, str]
    """Why each of the others is as it was, by its ID."""


def reader(kind: type[T]) -> Callable[[Any], T]:
    """What makes a `kind` of its JSON. It ignores the fields that a newer node may add."""
    return _reader(kind)  # type: ignore[arg-type]


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    if kind is datetime:
        return datetime.fromisoformat
    if get_origin(kind) is UnionType:
        present = _reader(get_args(kind)[0])
        return lambda value: None if value is None else present(value)
    if get_origin(kind) is list:
        item = _reader(get_args(kind)[0])
        return lambda values: list(map(item, values or []))
    if isinstance(kind, type) and is_dataclass(kind):
        fields = [(api_name(name), _reader(it)) for name, it in get_type_hints(kind).items()]
        return lambda value: kind(*(read(value.get(name)) for name, read in fields))
    return lambda value: value


def api_name(field: str) -> str:
    first, *rest = field.split("_")
    return first + "".join("ID" if word == "id" else word.title() for word in rest)
