"""Builds, and tasks of several containers, by Docker's CLI, buildx and Compose."""

import json

import pytest

from lab import images
from lab.docker import front_end, needs_clients

pytestmark = [needs_clients, pytest.mark.boots, pytest.mark.usefixtures("building", "registry")]

COMPOSE = """
services:
  web:
    build: .
    stop_grace_period: 0s
    volumes: ["data:/data"]
    networks: [inner]
    healthcheck: {test: "wget -qO- 127.0.0.1", interval: 1s, retries: 100}
  main:
    image: $IMAGE
    command: sleep infinity
    init: true
    networks: [inner]
    depends_on: {web: {condition: service_healthy}}
networks:
  inner: {internal: true}
volumes:
  data: {}
"""


@pytest.fixture(scope="module")
def docker(node):
    with front_end(node) as docker:
        yield docker
        docker("image prune -af")


@pytest.fixture(scope="module")
def image(host):
    return images.publish(host, "small", images.busybox_layer({}))


@pytest.mark.parametrize("buildkit", ["1", "0"])
def test_a_build(docker, image, tmp_path, buildkit):
    text = f"""\ufeffFROM {image}
        ARG WORD
        COPY . /app
        RUN echo $WORD >/word && echo printed-$WORD
        LABEL kind=test
        ENTRYPOINT ["cat", "/word"]
    """
    (tmp_path / "Dockerfile").write_text(text, newline="\r\n")
    (tmp_path / ".dockerignore").write_text("secret\r\n")
    (tmp_path / "secret").write_text("hidden")
    (tmp_path / "é file").write_text("copied")
    line = f"build -t built:{buildkit} --build-arg WORD=w{buildkit} {tmp_path}"
    done = docker.attempt(line, DOCKER_BUILDKIT=buildkit)
    assert (done.status, f"printed-w{buildkit}" in done.out + done.err) == (0, True), done
    done = docker.attempt(f"run --rm built:{buildkit} '/app/é file' /app/secret")
    assert (done.status, done.out) == (1, f"w{buildkit}\ncopied")
    assert docker("images -f label=kind=test --format {{.Tag}} built") == buildkit
    docker(f"rmi -f built:{buildkit}")

    done = docker.attempt("build -", f"FROM {image}\nCOPY absent /", DOCKER_BUILDKIT=buildkit)
    assert (done.status, "absent" in done.err) == (1, True), done


def test_compose_brings_up_services_that_find_each_other(node, docker, image, tmp_path):
    def compose(line):
        return docker(f"compose -p task -f {tmp_path}/compose.yaml {line}", IMAGE=image)

    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / "Dockerfile").write_text(
        f"FROM {image}\nRUN mkdir /data && echo seeded >/data/index.html\nCMD httpd -f -h /data"
    )
    compose("build")
    compose("up --detach --wait")
    assert compose("ps --format {{.Service}}:{{.Health}}").split() == ["main:", "web:healthy"]
    assert compose("exec -T main wget -qO- web") == "seeded"
    compose(f"cp {tmp_path}/compose.yaml web:/data")
    compose("down")
    assert (node.states(), node.api("GET", "/networks")) == ({}, [])
    assert docker(f"run --rm -v task_data:/d:ro {image} ls /d").split() == [
        "compose.yaml",
        "index.html",
    ]
    compose("down --volumes --rmi local")
    assert (docker("volume ls -q"), docker("images -q task-web")) == ("", "")


def test_a_context_on_standard_input(docker, image):
    files = {"Dockerfile": f"FROM {image}\nCOPY file /".encode(), "file": b"copied"}
    built = docker("build -q -", images.layer(files).decode())
    assert docker(f"run --rm {built} cat /file") == "copied"


def test_attached_services_use_a_volume_in_turn(docker, image):
    shared = {"image": image, "volumes": ["data:/data"]}
    after = {"first": {"condition": "service_completed_successfully"}}
    first = {**shared, "command": "touch /data/handed-on"}
    second = {**shared, "command": "ls /data", "depends_on": after}
    text = json.dumps({"services": {"first": first, "second": second}, "volumes": {"data": {}}})
    assert "handed-on" in docker("compose -p turns -f - up", text)
    docker("compose -p turns -f - down --volumes", text)
