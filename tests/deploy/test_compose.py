"""deploy/compose.yaml under a real dockerd."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from lab.util import COPPICE, LOGS, REPO, SEED, call, until

from .daemons import SETTINGS, succeeds
from .docker import build_images, dockerd
from .workload import Workload, cli, point_clients

FILES = ["--file", REPO / "deploy/compose.yaml", "--file", SETTINGS / "compose.yaml"]


def compose(line: str) -> str:
    return call("docker-compose", "--env-file=/dev/null", *FILES, *line.split()).decode()


@pytest.fixture(scope="module")
def engine() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        stack.enter_context(dockerd())
        build_images("postgres", "seaweedfs")
        yield stack


@pytest.fixture(scope="module")
def workload(engine: ExitStack) -> Iterator[Workload]:
    point_clients("https://127.0.0.1:8443", Path("/run/tls.crt"))
    os.environ.update(POSTGRES_PASSWORD="lab", S3_SECRET_KEY="lab", COPPICE_ENGINE="qemu")
    # A run that was interrupted leaves its containers in Docker's folder.
    compose("down --volumes --timeout 0")
    try:
        copy = "--entrypoint cp setup --archive /assets /var/lib/coppice"
        compose(f"run --rm --no-deps --volume {SEED}/assets:/assets:ro {copy}")
        compose("up --detach --wait")
        compose("cp gateway:/tls/tls.crt /run")
        yield Workload.start()
    finally:
        (LOGS / "compose.log").write_text(compose("logs --timestamps"))
        compose("down --volumes --timeout 0")


def test_sandboxes_are_created_forked_paused_and_resumed(workload: Workload):
    assert [(it["nodeID"], it["state"]) for it in cli("nodes")] == [("node", "ready")]
    workload.check()


def test_a_new_node_container_loses_no_sandbox(workload: Workload):
    old = compose("ps --quiet node")
    compose("up --detach --wait --no-deps --force-recreate node")
    assert compose("ps --quiet node") != old
    workload.check()


def test_down_and_up_lose_no_sandbox(workload: Workload):
    compose("down")
    assert not compose("ps --all --quiet")
    compose("up --detach --wait")
    workload.check()


def test_a_restart_of_dockerd_loses_no_sandbox(engine: ExitStack, workload: Workload):
    """Docker stops all containers at once, as at a shutdown, and starts them in no order."""
    engine.close()
    assert not succeeds("pgrep", "qemu|coppice|postgres|weed")
    engine.enter_context(dockerd())
    until("the gateway", lambda: succeeds(COPPICE, "nodes"))
    workload.check()
