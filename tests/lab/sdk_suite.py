"""Runs the E2B Python SDK's own tests against a node.

Arguments: the engine, the SDK's `packages/python-sdk` folder or its `tests`, then any for pytest.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import images, outside
from .host import OUTSIDE
from .machine import machine
from .node import Node, running_node
from .util import PATIENCE, call

LIVE = [
    *(
        f"{kind}/{area}_{kind}"
        for kind in ("sync", "async")
        for area in ("api", "sandbox", "template")
    ),
    "shared/git",
]
# These are not even copied, so that no argument can bring them back.
NAME_PUBLIC_HOSTS = [
    "test_internet_access.py",
    "test_config_propagation.py",
    "test_sync_client_lifecycle.py",
    "test_args.py",
]
# Every call to the API in these is a mock.
NEED_NO_SERVER = ["test_stacktrace.py"]
# The tests of test_network.py that name no public host. No other of that file is run.
LOCAL_NETWORK_TESTS = "not test_network.py or allow_public_traffic or mask_request_host"


@contextmanager
def surroundings(node: Node) -> Iterator[None]:
    """Wildcard DNS, a trusted CA, and Debian in place of the images that the tests name."""
    host = node.host
    outside.serve(host.scratch)
    for name, text in (
        ("resolv.conf", f"nameserver {OUTSIDE}"),
        ("nsswitch.conf", "hosts: files dns"),
    ):
        (host.scratch / name).write_text(text + "\n")
        call("mount", "--bind", host.scratch / name, f"/etc/{name}")
    flags = (
        f"--tls-listen 0.0.0.0:443 --domain {outside.DOMAIN} --registry-mirror {images.REGISTRY}"
    )
    with images.registry(host, is_private=False), node.configured(flags):
        for name in ("library/ubuntu:22.04", "e2bdev/base"):
            images.publish(host, name, images.debian_layer())
        (host.scratch / "ca.pem").write_text(host.run(f"cat {node.data}/ca.pem") + "\n")
        os.environ["SSL_CERT_FILE"] = str(host.scratch / "ca.pem")
        yield


def main(engine: str, folder: str, *arguments: str) -> int:
    source = Path(folder).resolve()
    tests = source / "tests" if (source / "tests").is_dir() else source
    if not (tests / LIVE[0]).is_dir():
        sys.exit(f"{folder} does not hold the tests of the E2B Python SDK")
    with machine(engine) as host, running_node(host) as node, surroundings(node):
        # A copy, so that the SDK's source beside the tests does not shadow the installed package.
        copy = host.scratch / "sdk"
        left_out = shutil.ignore_patterns(*NAME_PUBLIC_HOSTS, *NEED_NO_SERVER)
        shutil.copytree(tests, copy / "tests", ignore=left_out)
        shutil.copy(tests.parent / "pytest.ini", copy)
        pytest = [sys.executable, "-m", "pytest", "-ra", "--tb=short", f"-otimeout={PATIENCE}"]
        chosen = any(argument.startswith("tests/") for argument in arguments)
        paths = [] if chosen else [f"tests/{path}" for path in LIVE]
        return subprocess.run(
            [*pytest, *paths, *arguments, "-k", LOCAL_NETWORK_TESTS], cwd=copy, check=False
        ).returncode


sys.exit(main(*sys.argv[1:]))
