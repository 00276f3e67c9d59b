"""Things to do in a sandbox, through the E2B SDK."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from e2b import Sandbox

from .node import Node
from .util import PATIENCE, until

MIB = 1 << 20
LIFETIME = 6 * 3600
SERVER_PORT = 8080


def create(template: str = "base", **options: Any) -> Sandbox:
    options.setdefault("timeout", LIFETIME)
    return Sandbox.create(template, request_timeout=PATIENCE, **options)


def connect(sandbox_id: str, **options: Any) -> Sandbox:
    return Sandbox.connect(sandbox_id, timeout=LIFETIME, request_timeout=PATIENCE, **options)


def fork(sandbox: Sandbox, count: int) -> list[Sandbox]:
    results = sandbox.fork(count=count, timeout=LIFETIME)
    children = [child for child in results if isinstance(child, Sandbox)]
    assert len(children) == count, results
    return children


def sh(sandbox: Sandbox, command: str, **options: Any) -> str:
    """The output of a command that must succeed."""
    options.setdefault("timeout", PATIENCE)
    return str(sandbox.commands.run(command, **options).stdout).strip()


def detach(sandbox: Sandbox, command: str, **options: Any) -> int:
    """Starts a command that has no time limit and no listener, and returns its PID."""
    handle = sandbox.commands.run(command, background=True, timeout=0, **options)
    handle.disconnect()
    return int(handle.pid)


def boot_id(sandbox: Sandbox) -> str:
    return sandbox.files.read("/proc/sys/kernel/random/boot_id")


def mounted_at(sandbox: Sandbox) -> str:
    """When envd mounted the root disk. Clones share that, whereas each has a boot ID of its own."""
    date = sh(sandbox, "/.coppice/bin/stat -c %z /proc/1/cwd/disk", user="root")
    assert not date.startswith("1970-01-01 00:00:00.000"), date
    return date


@dataclass(frozen=True)
class Marks:
    """Checksums of a file in a guest's memory and of one on its disk. Empty for a missing file."""

    memory: str
    disk: str


# The direct read makes the disk answer, rather than the guest's page cache.
READ_MARKS = """
    echo "$(cksum 2>/dev/null </dev/shm/mark)"
    dd if=mark iflag=direct bs=1M status=none | cksum
"""


def marks(sandbox: Sandbox) -> Marks:
    memory, _, disk = sh(sandbox, READ_MARKS).rpartition("\n")
    return Marks(memory, disk)


def mark(sandbox: Sandbox) -> Marks:
    """Writes new random marks. Nothing flushes the one on disk."""
    command = (
        "for file in /dev/shm/mark mark; do head -c 300K /dev/urandom | tee $file | cksum; done"
    )
    return Marks(*sh(sandbox, command).splitlines())


def route(sandbox_id: str, port: int) -> dict[str, str]:
    return {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": str(port)}


def proxied(node: Node, sandbox_id: str, path: str, port: int = SERVER_PORT) -> httpx.Response:
    return node.http.get(node.url + path, headers=route(sandbox_id, port))


def start_server(node: Node, sandbox: Sandbox, address: str = "0.0.0.0") -> int:
    """Runs guest_server.py on SERVER_PORT, and returns its PID."""
    sandbox.files.write("server.py", Path(__file__).with_name("guest_server.py").read_text())
    pid = detach(sandbox, f"exec python3 -S server.py {address} {SERVER_PORT}")
    until("the guest's server", lambda: proxied(node, sandbox.sandbox_id, "/name").is_success)
    return pid


class DiskLoad:
    """Direct, synced writes and reads without end, checked against a copy in the guest's memory."""

    SCRIPT = """
        set -e -o pipefail
        cd /dev/shm
        for ((round = 0; ; round++)); do
            place="bs=256K seek=$((round % 16)) status=none"
            head -c 256K /dev/urandom >block
            dd if=block of=copy $place conv=notrunc
            dd if=block of=~/load $place conv=notrunc,fsync oflag=direct
            dd if=~/load bs=256K iflag=direct status=none | cmp - copy
            echo >>rounds
            [ ! -e stop ] || exit 0
        done
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        sandbox.files.write("/dev/shm/rounds", "")
        self.pid = detach(sandbox, self.SCRIPT)
        self.await_progress()

    def await_progress(self) -> None:
        def rounds() -> int:
            alive = self.pid in [process.pid for process in self.sandbox.commands.list()]
            assert alive, self.sandbox.commands.connect(self.pid).wait()
            return self.sandbox.files.get_info("/dev/shm/rounds").size

        before = rounds()
        until("the disk load to advance", lambda: rounds() > before)

    def finish(self) -> None:
        self.await_progress()
        self.sandbox.files.write("/dev/shm/stop", "")
        assert self.sandbox.commands.connect(self.pid, timeout=PATIENCE).wait().exit_code == 0


def curl(sandbox: Sandbox, *requests: str) -> list[tuple[int, str]]:
    """The status and body of each request, which is curl's arguments. One curl makes them all."""
    each = (f"-sm 120 -w '\\n%{{http_code}}@@' {request}" for request in requests)
    output = sandbox.commands.run(f"curl {' --next '.join(each)} || true", timeout=2 * PATIENCE)
    answers = (answer.rpartition("\n") for answer in output.stdout.split("@@")[:-1])
    return [(int(status), body.strip()) for body, _, status in answers]


def requests_of(node: Node, sandbox: Sandbox) -> list[Any]:
    """What its record says has passed the egress gateway."""
    return list(node.api("GET", f"/sandboxes/{sandbox.sandbox_id}/record")["requests"])
