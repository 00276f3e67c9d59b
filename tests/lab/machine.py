"""Picks the host for an engine, and owns it."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .host import ADDRESS, Host, NamespaceHost, connect_lab
from .testhost import TestHost
from .util import LAB, LOGS


@contextmanager
def machine(
    engine: str, kernel: Path | None = None, extra: Iterable[Path] = (), address: str = ADDRESS
) -> Iterator[Host]:
    """A booted host. Only its console's log outlives it. The usual address must come first."""
    if address == ADDRESS:
        connect_lab()
    LOGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="run-", dir=LAB) as folder:
        scratch = Path(folder)
        scratch.chmod(0o755)
        host: Host
        if engine == "qemu":
            host = NamespaceHost(scratch, address)
        else:
            host = TestHost(scratch, kernel, extra, address)
        try:
            host.boot()
            yield host
        finally:
            host.power_off()
            shutil.copy(host.console, LOGS / f"{engine}-console-{host.number}.log")
