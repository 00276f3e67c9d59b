"""Runs the E2B Python SDK's own tests against a node.

Arguments: the engine, the SDK's `packages/python-sdk` folder or its `tests`, then any for pytest.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from .machine import machine
from .node import running_node
from .util import PATIENCE

LIVE = [
    "sync/api_sync",
    "sync/sandbox_sync",
    "async/api_async",
    "async/sandbox_async",
    "shared/git",
]
# These are not even copied, so that no argument can bring them back.
NAME_PUBLIC_HOSTS = [
    "test_network.py",
    "test_internet_access.py",
    "test_config_propagation.py",
    "test_sync_client_lifecycle.py",
    "test_args.py",
]
NEED_WILDCARD_DNS = ["test_host.py", "test_secured.py"]
DESELECTED = [
    ("test_create.py", "test_auto_resume_wakes_on_http_request"),  # Needs wildcard DNS and TLS.
    ("test_connect.py", "test_connect_normalizes_unset_tokens"),  # Mocks a route the SDK gave up.
]


def main(engine: str, folder: str, *arguments: str) -> int:
    source = Path(folder).resolve()
    tests = source / "tests" if (source / "tests").is_dir() else source
    if not (tests / LIVE[0]).is_dir():
        sys.exit(f"{folder} does not hold the tests of the E2B Python SDK")
    with machine(engine) as host, running_node(host):
        # A copy, so that the SDK's source beside the tests does not shadow the installed package.
        copy = host.scratch / "sdk"
        left_out = shutil.ignore_patterns(*NAME_PUBLIC_HOSTS, *NEED_WILDCARD_DNS)
        shutil.copytree(tests, copy / "tests", ignore=left_out)
        shutil.copy(tests.parent / "pytest.ini", copy)
        pytest = [sys.executable, "-m", "pytest", "-ra", "--tb=short", f"-otimeout={PATIENCE}"]
        pytest += [
            f"--deselect=tests/{d}/{file}::{test}" for d in LIVE for file, test in DESELECTED
        ]
        chosen = any(argument.startswith("tests/") for argument in arguments)
        paths = [] if chosen else [f"tests/{path}" for path in LIVE]
        return subprocess.run([*pytest, *paths, *arguments], cwd=copy, check=False).returncode


sys.exit(main(*sys.argv[1:]))
