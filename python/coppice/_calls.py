"""Each of Coppice's calls, written once. `_methods` makes sync and async methods of them.

Each takes the SDK's connection options as `opts`, and leaves it to the method to apply them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Literal, Unpack
from urllib.parse import quote, urlencode

from e2b import ApiParams, InvalidArgumentException
from e2b.connection_config import ApiParamsWithLogger

from ._create import COMPARISON_SECONDS, Paths, scope
from ._records import Change, EndReason, Fault, Outcomes, Record, Turn, reader
from ._transport import Call, File, given


class ChangesOptions(ApiParams, total=False):
    against: str | None
    """The template, snapshot or turn (`ID@N`) to compare with, if not what it started from."""
    paths: Paths
    exclude: Paths


def get_changes(
    sandbox_id: str, *, turn: int | None = None, **opts: Unpack[ChangesOptions]
) -> Call[list[Change]]:
    """The paths that differ from what the sandbox started from, now or at a turn."""
    return _changes(_path(sandbox_id, "changes"), opts, turn)


def download_changes(
    sandbox_id: str, to: File, *, turn: int | None = None, **opts: Unpack[ChangesOptions]
) -> Call[None]:
    """Writes the added and modified files as a tar, to a path or a binary file."""
    return _as_tar(get_changes(sandbox_id, turn=turn, **opts), to)


def get_snapshot_changes(snapshot_id: str, **opts: Unpack[ChangesOptions]) -> Call[list[Change]]:
    """The paths in which a snapshot differs from what its sandbox started from."""
    return _changes(_path(snapshot_id, "changes", "snapshots"), opts)


def download_snapshot_changes(
    snapshot_id: str, to: File, **opts: Unpack[ChangesOptions]
) -> Call[None]:
    """Writes a snapshot's added and modified files as a tar, to a path or a binary file."""
    return _as_tar(get_snapshot_changes(snapshot_id, **opts), to)


def get_record(sandbox_id: str, **opts: Unpack[ApiParams]) -> Call[Record]:
    """What happened in the sandbox, and whose fault it was if it failed. It may have ended."""
    return Call("GET", _path(sandbox_id, "record"), reader(Record))


def set_reward(sandbox_id: str, reward: float | None, **opts: Unpack[ApiParams]) -> Call[None]:
    """Notes a reward on the sandbox's record, or with None removes it. It may have ended."""
    if reward is not None and not math.isfinite(reward):
        raise InvalidArgumentException(f"A reward must be a finite number, not {reward}.")
    body = {"reward": None if reward is None else float(reward)}
    return Call("PUT", _path(sandbox_id, "reward"), _nothing, body=body)


def get_turns(sandbox_id: str, **opts: Unpack[ApiParams]) -> Call[list[Turn]]:
    """The turns that are kept of the sandbox. It may have ended."""
    return Call("GET", _path(sandbox_id, "turns"), reader(list[Turn]))


def delete_turns(sandbox_id: str, **opts: Unpack[ApiParams]) -> Call[None]:
    """Frees the sandbox's turns before their time is up."""
    return Call("DELETE", _path(sandbox_id, "turns"), _nothing)


def fork(
    sandbox_id: str,
    timeout: int | None = None,
    count: int | None = None,
    *,
    turn: int | None = None,
    metadata: Mapping[str, str] | None = None,
    **opts: Unpack[ApiParamsWithLogger],
) -> Call[Any]:
    """Copies of the sandbox, with an exception in the place of each that did not start.

    They have `metadata` on top of their parent's. With `turn`, they start from the state after that
    command, and the parent may have ended.
    """
    labels = None if metadata is None else dict(metadata)
    body = given({"timeout": timeout, "count": count, "turn": turn, "metadata": labels})
    return Call("POST", _path(sandbox_id, "fork"), list, body=body)


def rollback(
    sandbox_id: str,
    snapshot_id: str | None = None,
    *,
    turn: int | None = None,
    memory: bool = True,
    **opts: Unpack[ApiParams],
) -> Call[None]:
    """Goes back to a snapshot or a turn, with the same ID. Without `memory`, it boots that disk."""
    body = given({"snapshotID": snapshot_id, "turn": turn, "memory": memory})
    return Call("POST", _path(sandbox_id, "rollback"), _nothing, body=body)


def pause_all(metadata: Mapping[str, str], **opts: Unpack[ApiParams]) -> Call[Outcomes]:
    """Pauses every running sandbox that has all of `metadata`."""
    return Call("POST", "/sandboxes/pause", reader(Outcomes), _having(metadata), {}, timeout=0)


def resume_all(
    metadata: Mapping[str, str], timeout: int | None = None, **opts: Unpack[ApiParams]
) -> Call[Outcomes]:
    """Resumes every paused one, with the time that it had left or `timeout`, whichever is more."""
    body = given({"timeout": timeout})
    return Call("POST", "/sandboxes/resume", reader(Outcomes), _having(metadata), body, timeout=0)


def kill_all(metadata: Mapping[str, str], **opts: Unpack[ApiParams]) -> Call[Outcomes]:
    """Kills every running or paused sandbox that has all of `metadata`."""

    def read(answer: Any) -> Outcomes:
        return Outcomes(answer["killed"], answer["failed"])

    return Call("DELETE", "/sandboxes", read, _having(metadata), timeout=0)


def export(
    metadata: Mapping[str, str] | None = None,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    fault: Fault | Literal["none"] | Sequence[Fault | Literal["none"]] | None = None,
    end_reason: EndReason | Literal["none"] | Sequence[EndReason | Literal["none"]] | None = None,
    family: str | None = None,
    **opts: Unpack[ApiParams],
) -> Call[Record]:
    """Streams the records that match every filter, the newest first.

    `since` and `until` bound the start. `family` is a sandbox that is no fork, with all that stem
    from it.
    """
    query = {
        **_having(metadata or {}),
        "since": since and since.astimezone().isoformat(),
        "until": until and until.astimezone().isoformat(),
        "fault": _words(fault),
        "endReason": _words(end_reason),
        "family": family,
    }
    return Call("GET", "/records/export", reader(Record), query, timeout=0)


def _path(name: str, action: str, kind: str = "sandboxes") -> str:
    return f"/{kind}/{quote(name, safe='')}/{action}"


def _changes(path: str, options: ChangesOptions, turn: int | None = None) -> Call[list[Change]]:
    is_narrowed = "paths" in options or "exclude" in options
    paths = scope(options.get("paths", "/"), options.get("exclude", ())) if is_narrowed else None
    query = {"from": options.get("against"), "turn": turn, "paths": paths}
    return Call("GET", path, reader(list[Change]), query, timeout=COMPARISON_SECONDS)


def _as_tar(listing: Call[Any], to: File) -> Call[None]:
    return replace(listing, read=_nothing, query={**listing.query, "tar": True}, timeout=0, to=to)


def _having(metadata: Mapping[str, str]) -> dict[str, str]:
    """The node decodes names and values once more than a form needs, as E2B's API does."""
    return {"metadata": urlencode({quote(key): quote(value) for key, value in metadata.items()})}


def _words(words: str | Sequence[str] | None) -> str | None:
    return words if words is None or isinstance(words, str) else ",".join(words)


def _nothing(answer: Any) -> None:
    pass
