"""Runs other people's programs, which find the node through the SDK's variables."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from .util import REPO, TARGET

# Where scripts/frameworks puts them.
INSTALLED = TARGET / "frameworks"
HARBOR = INSTALLED / "harbor/bin/harbor"


def run(folder: Path, *argv: str | Path, **variables: str) -> str:
    """The output of a program that must succeed, with `folder` as its home."""
    env = {
        **os.environ,
        "HOME": str(folder),
        "PATH": f"{os.environ['PATH']}:{HARBOR.parent}",
        "PYTHONPATH": str(REPO / "tests/frameworks"),
        "HARBOR_TELEMETRY": "off",
        **variables,
    }
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def trials(folder: Path) -> list[Any]:
    """What Harbor wrote of each trial that it ran in `folder`."""
    return [json.loads(path.read_text()) for path in folder.glob("jobs/*/*/result.json")]


def rewards(folder: Path) -> list[tuple[str, float]]:
    """The reward of each trial, by task. None may have failed."""
    done = trials(folder)
    assert not [trial["exception_info"] for trial in done if trial["exception_info"]]
    return sorted((it["task_name"], it["verifier_result"]["rewards"]["reward"]) for it in done)
