"""Paths, programs and polling."""

import json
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
COPPICE = TARGET / os.environ.get("LAB_PROFILE", "release") / "coppice"
LAB = TARGET / "lab"
LOGS = LAB / "logs"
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


def asset(*keys: str) -> Path | None:
    """The file that the seed's record of its assets names under `keys`."""
    record = SEED / "assets/installed.json"
    entry = json.loads(record.read_text()) if record.exists() else None
    for key in keys:
        entry = entry and entry[key]
    return SEED / "assets/sha256" / entry if entry else None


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
