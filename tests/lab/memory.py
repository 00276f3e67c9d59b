"""A node's memory, and programs that use a guest's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from e2b import Sandbox

from .census import cgroups, status, vmm
from .host import OUTSIDE, Host
from .node import Node
from .outside import ECHO_PORT
from .util import until

# Holds a heap that does not compress, and a connection. For each line of input it asks the
# server, which echoes, and says whether the reply and the heap are intact.
AGENT = f"""
import os, socket, sys, zlib
block = os.urandom(1 << 20)
heap = [block[n:] + block[:n] for n in range(1, int(sys.argv[1]) + 1)]
sums = [zlib.crc32(part) for part in heap]
model = socket.create_connection(("{OUTSIDE}", {ECHO_PORT})).makefile("rw", 1)
print(model.readline(), end="", flush=True)
for line in sys.stdin:
    model.write(line)
    model.flush()
    print(model.readline() == line and sums == [zlib.crc32(part) for part in heap], flush=True)
"""


class Agent:
    """A command that waits, with its stream open."""

    def __init__(self, sandbox: Sandbox, heap_mib: int) -> None:
        self.handle = sandbox.commands.run(
            f'exec python3 -Sc "$AGENT" {heap_mib}',
            envs={"AGENT": AGENT},
            background=True,
            stdin=True,
            timeout=0,
        )
        self.output = iter(self.handle)
        assert self.line() == "hello"

    def line(self) -> str:
        text = ""
        while not text.endswith("\n"):
            out, err, _ = next(self.output)
            text += out or err or ""
        return text.strip()

    def check(self) -> None:
        self.handle.send_stdin("prompt\n")
        assert self.line() == "True"


def private_mib(host: Host, sandbox: Sandbox) -> int:
    return int(status(host, vmm(host, sandbox.sandbox_id))["RssAnon"].split()[0]) >> 10


@contextmanager
def limited(node: Node, sandbox: Sandbox, spare_mib: int) -> Iterator[None]:
    """Limits the cgroup above a sandbox's to what it holds and `spare_mib`."""
    host, names = node.host, "-name memory.max -o -name memory.limit_in_bytes"
    own = PurePath(host.run(f"find {' '.join(cgroups(host, sandbox.sandbox_id))} {names}"))
    file = own.parents[1] / own.name
    try:
        host.run(f"echo {2048 << 20} >{file}")
        seen = until("the limit to count", lambda: (it := memory(node))["totalMiB"] == 2048 and it)
        host.run(f"echo {(2048 - seen['availableMiB'] + spare_mib) << 20} >{file}")
        yield
    finally:
        host.run(f"echo {'max' if own.suffix == '.max' else -1} >{file}")


def memory(node: Node) -> Any:
    return node.api("GET", "/node/memory")


def events(node: Node, sandbox: Sandbox) -> list[str]:
    logs = node.api("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs")["logs"]
    return [entry["fields"]["type"] for entry in logs]
