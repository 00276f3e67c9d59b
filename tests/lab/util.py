"""Paths, programs and polling."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

REPO = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPO / "target")).resolve()
COPPICE = TARGET / "release/coppice"
LAB = TARGET / "lab"
# A data folder that `coppice setup` filled while it had a network.
SEED = LAB / "seed"
# How long to wait for anything. It only bounds a hang: no test asserts on speed.
PATIENCE = 180


def call(*argv: str | Path, stdin: bytes = b"", cwd: Path | None = None) -> bytes:
    """Runs a program on this machine, and returns its output."""
    done = subprocess.run(argv, input=stdin, cwd=cwd, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{argv} exited with {done.returncode}: {done.stderr.decode()}")
    return done.stdout


def program(name: str) -> Path:
    found = shutil.which(name)
    if found is None:
        raise RuntimeError(f"{name} is not on PATH; scripts/install-deps test installs it")
    return Path(found)


def firecracker() -> Path | None:
    """The binary on PATH, else the one among the assets."""
    if found := shutil.which("firecracker"):
        return Path(found)
    assets = sorted((SEED / "assets").rglob("firecracker*"))
    return next((path for path in assets if path.is_file() and os.access(path, os.X_OK)), None)


def until(what: str, probe: Callable[[], T | None], timeout: float = PATIENCE) -> T:
    """Polls until `probe` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    pause = 0.05
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 1)
    return result
