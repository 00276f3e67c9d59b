"""Runs docker-py's own integration tests for containers, execs and images under `coppice docker`.

Arguments: the engine, a checkout of docker-py, then any for pytest.
`scripts/frameworks docker-py` installs what they import.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import images
from .docker import client_env
from .host import Host
from .machine import machine
from .node import running_node
from .programs import INSTALLED
from .util import COPPICE, PATIENCE

PYTHON = INSTALLED / "docker-py/bin/python"
FILES = [
    f"tests/integration/{area}_test.py"
    for area in ("api_container", "api_exec", "api_image", "models_containers", "models_images")
]


def publish_stand_ins(host: Host) -> None:
    """BusyBox, under the names of the images that the tests pull."""
    files = {
        "etc/passwd": b"root:x:0:0::/root:/bin/sh\npostgres:x:70:70::/:/bin/sh\n",
        "etc/group": b"root:x:0:\npostgres:x:70:\n",
        **{f"{folder}/.keep": b"" for folder in ("mnt", "root", "tmp", "var/opt")},
    }
    for name in ("alpine:3.10", "alpine:latest", "busybox:latest", "hello-world:latest"):
        # Each has an ID of its own, as the real ones do.
        layer = images.busybox_layer({**files, "etc/image": name.encode()})
        images.publish(host, f"library/{name}", layer, Cmd=["/bin/sh"], Env=["PATH=/bin"])


def main(engine: str, folder: str, *arguments: str) -> int:
    source = Path(folder).resolve()
    if not (source / FILES[0]).is_file():
        sys.exit(f"{folder} is not a checkout of docker-py")
    if not PYTHON.exists():
        sys.exit("run `scripts/frameworks docker-py` first")
    with (
        machine(engine) as host,
        running_node(host) as node,
        images.registry(host, is_private=False),
        node.configured(f"--registry-mirror {images.REGISTRY}"),
    ):
        publish_stand_ins(host)
        # A copy, so that the source beside the tests does not shadow the installed package.
        copy = host.scratch / "docker-py"
        shutil.copytree(source / "tests", copy / "tests")
        shutil.copy(source / "pytest.ini", copy)
        pytest = [str(PYTHON), "-m", "pytest", "-ra", f"-otimeout={PATIENCE}"]
        chosen = any(argument.startswith("tests/") for argument in arguments)
        return subprocess.run(
            [COPPICE, "docker", "--rm", "--", *pytest, *([] if chosen else FILES), *arguments],
            cwd=copy,
            env={**os.environ, **client_env(node), "PYTHONPATH": ""},
            check=False,
        ).returncode


sys.exit(main(*sys.argv[1:]))
