"""A dockerd, and the images that it builds. Its folder is kept, as the cache of those builds."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.host import OUTSIDE
from lab.util import COPPICE, REPO, TARGET, call, program, until

from .daemons import SETTINGS, daemon, succeeds

CACHE = TARGET / "containers"
IMAGE = "coppice:0.1.0"
DEBIAN = "debian:bookworm-slim"
STAND_INS = {
    "pause": "registry.k8s.io/pause:3.10",
    "postgres": "postgres:15",
    "seaweedfs": "chrislusf/seaweedfs:4.18",
}
BUILD_STAGE = "FROM scratch AS build\nCOPY coppice /src/target/release/\n"


@contextmanager
def dockerd() -> Iterator[None]:
    assert "CONTAINER_HOST_STATE" in os.environ, "run this under scripts/container-host"
    socket = "unix:///run/docker.sock"
    os.environ.pop("DOCKER_CONTEXT", None)
    os.environ.update(DOCKER_HOST=socket, DOCKER_CONFIG="/run/docker-client", DOCKER_BUILDKIT="0")
    Path("/run/daemon.json").write_text("{}")
    flags = [f"--host={socket}", f"--data-root={CACHE}/docker", "--config-file=/run/daemon.json"]
    flags += ["--containerd=/run/containerd/containerd.sock", f"--dns={OUTSIDE}"]
    with daemon("containerd", "--config", SETTINGS / "containerd.toml"), daemon("dockerd", *flags):
        until("dockerd", lambda: succeeds("docker", "version"))
        yield


def build(tag: str, *arguments: str | Path) -> None:
    call("docker", "build", "--force-rm", "--network=none", "--tag", tag, *arguments)


def build_images(*stand_ins: str) -> None:
    """Builds the last stage of deploy/Dockerfile around the program under test."""
    if not succeeds("docker", "image", "inspect", DEBIAN):
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        call("docker", "import", "--change", path, CACHE / "debian.tar", DEBIAN)
    with tempfile.TemporaryDirectory(dir="/var/lib") as folder:
        shutil.copy(COPPICE, folder)
        last_stage = (REPO / "deploy/Dockerfile").read_text().rpartition("\nFROM ")[2]
        Path(folder, "Dockerfile").write_text(f"{BUILD_STAGE}FROM {last_stage}")
        build(IMAGE, folder)
    with tempfile.TemporaryDirectory(dir="/var/lib") as folder:
        shutil.copytree(Path(__file__).with_name("stand-ins"), folder, dirs_exist_ok=True)
        shutil.copy(program("weed"), folder)
        for name in stand_ins:
            build(STAND_INS[name], "--target", name, folder)
    call("docker", "image", "prune", "--force")
