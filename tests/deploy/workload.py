"""What a client does with a deployment, and what it must find after a restart."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from e2b import Sandbox

from lab import outside
from lab.guest import Marks, connect, create, detach, fork, mark, marks, sh
from lab.util import COPPICE, call, until

API_KEY = "e2b_" + "5" * 40


def point_clients(url: str, certificate: Path) -> None:
    os.environ.pop("E2B_DEBUG", None)
    os.environ.update(
        SSL_CERT_FILE=str(certificate),
        COPPICE_URL=url,
        COPPICE_API_KEY=API_KEY,
        E2B_API_KEY=API_KEY,
        E2B_API_URL=url,
        E2B_SANDBOX_URL=url,
        E2B_VOLUME_API_URL=url,
        E2B_DOMAIN="localhost",
    )


def cli(*arguments: str) -> Any:
    return json.loads(call(COPPICE, *arguments, "--json"))


def states() -> dict[str, str]:
    return {it["sandboxID"]: it["state"] for it in cli("ls")}


@dataclass
class Workload:
    """A sandbox and two forks of it, one of them paused. All have one process, and own marks."""

    running: list[Sandbox]
    paused: Sandbox
    pid: int
    written: dict[str, Marks]

    @classmethod
    def start(cls) -> "Workload":
        outside.files["/greeting"] = b"hello"
        parent = create()
        pid, inherited = detach(parent, "exec sleep infinity"), mark(parent)
        children = fork(parent, 2)
        assert [marks(child) for child in children] == [inherited, inherited]
        written = {it.sandbox_id: mark(it) for it in (parent, *children)}
        children[1].pause()
        return cls([parent, children[0]], children[1], pid, written)

    def check(self) -> None:
        """Each is in the state that it was left in, with its memory, disk, process and network."""
        expected = {it.sandbox_id: "running" for it in self.running}
        expected[self.paused.sandbox_id] = "paused"
        until(f"the states {expected}", lambda: states() == expected)
        for sandbox in (*self.running, connect(self.paused.sandbox_id)):
            assert marks(sandbox) == self.written[sandbox.sandbox_id]
            assert self.pid in [process.pid for process in sandbox.commands.list()]
            assert sh(sandbox, f"curl -sS http://{outside.NAME}/greeting") == "hello"
            # So that an older snapshot does not pass the next check.
            self.written[sandbox.sandbox_id] = mark(sandbox)
        self.paused.pause()
