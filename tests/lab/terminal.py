"""The CLI on a pseudo-terminal."""

import os
import select
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from .node import Node
from .util import COPPICE, PATIENCE, call


class Terminal:
    def __init__(self, master: int, device: str, process: subprocess.Popen[bytes]) -> None:
        self._master, self._device, self._process = master, device, process
        self._unread = b""

    def type(self, keys: str) -> None:
        os.write(self._master, keys.encode())

    def resize(self, rows: int, columns: int) -> None:
        call("stty", "-F", self._device, "rows", str(rows), "cols", str(columns))

    def expect(self, text: str) -> str:
        """Reads past `text`, and returns what came before it."""
        while text.encode() not in self._unread:
            ready, _, _ = select.select([self._master], [], [], PATIENCE)
            assert ready, f"no {text!r} in {self._unread!r}"
            self._unread += os.read(self._master, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode(errors="replace")

    def settings(self) -> bytes:
        return call("stty", "-F", self._device, "-g")

    def wait(self) -> int:
        return self._process.wait(PATIENCE)


@contextmanager
def terminal(node: Node, line: str) -> Iterator[Terminal]:
    """Runs `coppice LINE` on a terminal of 30 rows and 100 columns."""
    master, slave = os.openpty()
    device = os.ttyname(slave)
    call("stty", "-F", device, "rows", "30", "cols", "100")
    argv = ["setsid", "--ctty", str(COPPICE), *shlex.split(line)]
    env = {**node.cli_env(), "TERM": "xterm"}
    process = subprocess.Popen(argv, stdin=slave, stdout=slave, stderr=slave, env=env)
    try:
        yield Terminal(master, device, process)
    finally:
        process.kill()
        process.wait()
        os.close(master)
        os.close(slave)
