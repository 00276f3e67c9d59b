"""Programs of this machine in a sandbox, whose image lacks them and which reaches no mirror."""

import io
import re
import tarfile
from pathlib import Path

from e2b import Sandbox

from .guest import sh
from .util import PATIENCE, call, program

# Defines `run PROGRAM ARGUMENTS...`. The programs bring their own loader and libraries.
RUN = 'run() { /opt/lib/ld-linux* --library-path /opt/lib --argv0 "$1" "/opt/$1" "${@:2}"; }'


def install(sandbox: Sandbox, names: list[str], folders: list[Path]) -> None:
    """Puts programs, and folders that they need, into /opt."""
    programs = [program(name) for name in names]
    libraries = map(Path, set(re.findall(r"(/\S+) \(0x", call("ldd", *programs).decode())))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path in programs + folders:
            tar.add(path, path.name)
        for path in libraries:
            tar.add(path, f"lib/{path.name}")
    sandbox.files.write("/tmp/borrowed.tar", archive.getvalue(), request_timeout=PATIENCE)
    sh(sandbox, "tar -xf /tmp/borrowed.tar -C /opt", user="root")
