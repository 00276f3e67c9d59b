"""Other people's programs, unmodified, against a node. scripts/frameworks installs them."""

import base64
import json
import shlex
import shutil
from pathlib import Path

import pytest
from e2b_code_interpreter import Sandbox as Interpreter

from lab import images, outside
from lab.guest import connect, create, detach, proxied, sh
from lab.host import OUTSIDE
from lab.plot import draw, sampled
from lab.programs import HARBOR, INSTALLED, rewards, run
from lab.util import COPPICE, LOGS, PATIENCE, REPO, until

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("building")]
HERE = Path(__file__).parent
NODE_JS = INSTALLED / "node/bin/node"


@pytest.fixture(scope="module")
def debian(host, registry):
    return images.publish(host, "debian", images.debian_layer())


def harbor(folder, *more):
    run(folder, HARBOR, "run", "--path=tasks", "--agent=oracle", "--env=e2b", *more)
    return rewards(folder)


@pytest.mark.usefixtures("debian")
def test_harbor_rewards_the_right_solution_only(node, tmp_path):
    for name in ("right", "wrong"):
        shutil.copytree(HERE / "task", tmp_path / "tasks" / name)
    (tmp_path / "tasks/wrong/solution/solve.sh").write_text('#!/bin/bash\necho 41 >"$ANSWER"\n')
    assert harbor(tmp_path) == [("right", 1), ("wrong", 0)]
    assert not node.states()


@pytest.mark.usefixtures("debian")
def test_a_burst_of_twice_the_capacity_fails_no_harbor_trial(node, host, tmp_path):
    """Each trial holds 128 MiB with its VMM, and four times that is all there is."""
    for folder in ("first", "burst"):
        shutil.copytree(HERE / "task", tmp_path / folder / "tasks/right")
    harbor(tmp_path / "first")
    solution = tmp_path / "burst/tasks/right/solution/solve.sh"
    held = {"qemu": 90, "firecracker": 124}[host.engine]
    ballast = f"head -c {held}M /dev/zero >/dev/shm/ballast; sleep 20"
    solution.write_text(f"{solution.read_text()}{ballast}\n")
    with node.configured("--memory-limit 512"), sampled(node) as samples:
        earned = harbor(tmp_path / "burst", "--n-attempts=8", "--n-concurrent=8")
    draw(samples, LOGS / f"{host.engine}-burst.svg")
    assert earned == [("right", 1)] * 8
    assert max(sample["waiting"] for sample in samples) > 0


def test_verifiers_runs_a_rollout(node, debian, tmp_path):
    printed = run(
        tmp_path, INSTALLED / "verifiers/bin/python", HERE / "rollout.py", debian, OUTSIDE
    )
    assert json.loads(printed.splitlines()[-1]) == {
        "reward": 1,
        "heard": ["", "closed"],
        "errors": [],
    }
    assert not node.states()


def test_the_package_from_npm(node, tmp_path):
    shutil.copy(HERE / "drive.mjs", tmp_path)
    (tmp_path / "node_modules").symlink_to(INSTALLED / "node_modules")
    run(tmp_path, NODE_JS, "drive.mjs")
    assert "from-js" in node.templates()


def test_the_e2b_cli(node, tmp_path):
    def e2b(line):
        program = INSTALLED / "node_modules/@e2b/cli/dist/index.js"
        settings = {"NO_UPDATE_NOTIFIER": "1", "E2B_PROJECT_ID": "any"}
        return run(tmp_path, NODE_JS, program, *shlex.split(line), **settings)

    e2b("sandbox create base --detach --timeout 3600")
    (sandbox,) = node.states()
    assert e2b(f"sandbox exec {sandbox} echo hello").strip() == "hello"
    lines = e2b(f"sandbox logs {sandbox} --format json").split("\n")
    logs = [json.loads(line) for line in lines if line]
    assert (logs[0]["message"], logs[0]["level"]) == ("created", "info")
    assert any("echo hello" in entry["message"] for entry in logs)
    for line in ("list", f"info {sandbox}", f"metrics {sandbox}", f"logs {sandbox}"):
        assert sandbox in e2b(f"sandbox {line}")
    e2b(f"sandbox pause {sandbox}")
    assert node.states() == {sandbox: "paused"}
    e2b(f"sandbox resume {sandbox}")
    e2b(f"sandbox snapshot create {sandbox}")
    (snapshot,) = node.snapshots()
    assert snapshot in e2b("sandbox snapshot list")
    e2b(f"sandbox kill {sandbox}")
    assert not node.states()

    # More than a page.
    tags = [f"t{number}" for number in range(100)]
    node.api("POST", "/templates/tags", {"target": "base", "tags": tags}, status=201)
    try:
        listed = json.loads(e2b("template list --format json"))
        assert {name for entry in listed for name in entry["names"]} == node.templates()
        assert len(listed) > 100
    finally:
        node.api("DELETE", "/templates/tags", {"name": "base", "tags": tags}, status=204)
    e2b("template unpublish base --yes")
    with pytest.raises(AssertionError, match="belongs to one key"):
        e2b("template publish base --yes")


def test_schemathesis_finds_no_server_error(node, tmp_path):
    """It also holds every answer against the document. A key of its own keeps it from draining."""
    key = node.cli_json("key create fuzz --max-sandboxes 3")["key"]
    checks = "not_a_server_error,response_schema_conformance,status_code_conformance"
    options = [
        "--checks",
        checks,
        "--max-examples",
        "40",
        "--seed",
        "1",
        "--request-timeout",
        str(PATIENCE),
    ]
    program = INSTALLED / "schemathesis/bin/schemathesis"
    printed = run(
        tmp_path, program, "run", f"{node.url}/openapi.json", "-H", f"X-API-Key: {key}", *options
    )
    print(printed)
    for entry in node.http.get(f"{node.url}/v2/sandboxes", headers={"X-API-Key": key}).json():
        node.http.delete(f"{node.url}/sandboxes/{entry['sandboxID']}", headers={"X-API-Key": key})
    node.cli("key revoke fuzz")


@pytest.mark.usefixtures("registry")
def test_docker_runs_in_a_sandbox(node, host):
    image = images.publish(host, "docker", (INSTALLED / "docker.tar").read_bytes(), User="root")
    node.cli(f"pull {image} --name docker")
    sandbox = create("docker")
    detach(sandbox, "dockerd >/var/log/dockerd 2>&1")
    until(
        "dockerd",
        lambda: sh(sandbox, "docker info -f '{{.Driver}}' 2>/dev/null; :") == "overlay2",
        600,
    )
    sandbox.files.write("/image.tar", images.busybox_layer({"www/index.html": b"contained"}))
    script = f"""
        docker import /image.tar small >/dev/null
        docker run --rm --memory 64m small wget -qO- http://{outside.NAME}/; echo
        docker run -d -p 8080:80 small httpd -f -h /www >/dev/null
    """
    assert sh(sandbox, "set -e\n" + script, timeout=600) == host.address
    until(
        "the container's port", lambda: proxied(node, sandbox.sandbox_id, "/").text == "contained"
    )


@pytest.mark.usefixtures("registry")
def test_systemd_runs_as_the_init(node, host):
    image = images.publish(host, "systemd", (INSTALLED / "systemd.tar").read_bytes(), User="root")
    new = {"image": image, "init": "/sbin/init"}
    sandbox = connect(node.api("POST", "/sandboxes-cold", new, status=201)["sandboxID"])
    until("its start", lambda: sh(sandbox, "systemctl is-system-running; :") == "running", 600)
    assert sh(sandbox, "systemd-run --quiet --pipe cat /proc/1/comm") == "systemd"


def test_the_code_interpreter_draws(node):
    wheels = {
        f"/wheels/{path.name}": path.read_bytes() for path in (INSTALLED / "wheels").iterdir()
    }
    outside.files.update(
        wheels, **{"/wheels/": "".join(f'<a href="{path}"></a>' for path in wheels).encode()}
    )
    options = (
        f"--no-index --no-compile --find-links http://{OUTSIDE}/wheels/ --trusted-host {OUTSIDE}"
    )
    arguments = ["--name", "code-interpreter-v1", "--build-arg", f"PIP_OPTIONS={options}"]
    run(REPO, COPPICE, "build", "templates/code-interpreter", *arguments, **node.cli_env())
    sandbox = Interpreter.create(timeout=3600, request_timeout=PATIENCE)
    cell = "import matplotlib.pyplot as p, pandas; p.plot([1, 3]); p.show(); pandas.DataFrame([1])"
    picture, table = sandbox.run_code(cell).results
    assert base64.b64decode(picture.png).startswith(b"\x89PNG")
    assert "<table" in table.html
