"""Starts and ends the servers that run containers."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.util import LOGS, PATIENCE

SETTINGS = Path(__file__).with_name("settings")


def spawn(*argv: str | Path) -> subprocess.Popen[bytes]:
    """Starts a server that ends with the test's namespaces, if not before."""
    with (LOGS / f"{argv[0]}.log").open("wb") as log:
        return subprocess.Popen(argv, stdout=log, stderr=log)


@contextmanager
def daemon(*argv: str | Path) -> Iterator[None]:
    server = spawn(*argv)
    try:
        yield
    finally:
        server.terminate()
        server.wait(PATIENCE)


def succeeds(*argv: str | Path) -> bool:
    return subprocess.run(argv, capture_output=True, check=False).returncode == 0
