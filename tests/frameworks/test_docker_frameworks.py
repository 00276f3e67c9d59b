"""Programs that were written for Docker, unmodified, under `coppice docker`."""

import difflib
import json
import shutil
from pathlib import Path

import pytest

from frameworks.docker_runs import check_mini_swe_agent, folder_layer, through_docker
from lab import images
from lab.docker import CLIENTS, needs_clients
from lab.programs import HARBOR, INSTALLED, rewards
from lab.util import call, until

pytestmark = [pytest.mark.frameworks, needs_clients, pytest.mark.usefixtures("building")]
HERE = Path(__file__).parent

BUGGY = "add() { echo $(($1 - $2)); }\n"
# In the shell, since Python starts slowly in the test host. Like pytest, it prints many lines and
# then its results, which count only if they arrive before the marker that follows on stderr.
TESTS = """. ./add.sh
for line in {1..200}; do echo "collecting $line"; done
check() { if [ "$(add $2 $3)" = $4 ]; then echo PASSED $1; else echo FAILED $1; false; fi; }
check test_zero 5 0 5 && check test_sum 40 2 42
"""
EVAL_SCRIPT = """#!/bin/bash
set -uxo pipefail
cd /testbed
: '>>>>> Start Test Output'
bash tests.sh
: '>>>>> End Test Output'
"""


@pytest.fixture(scope="module")
def debian(host, registry):
    return images.publish(host, "debian", images.debian_layer())


@pytest.fixture(scope="module")
def testbed(host, registry, tmp_path_factory):
    """An image with a repository that has a bug."""
    folder = tmp_path_factory.mktemp("testbed")
    (folder / "add.sh").write_text(BUGGY)
    (folder / "tests.sh").write_text(TESTS)
    for line in ("init", "add .", "-c user.name=lab -c user.email=lab@lab.test commit -m Add"):
        call("git", *line.split(), cwd=folder)
    layers = [images.debian_layer(), folder_layer(folder, "testbed")]
    return images.publish(host, "testbed:latest", *layers)


def patch(text):
    return "".join(difflib.unified_diff([BUGGY], [text], "a/add.sh", "b/add.sh"))


def swebench(node, folder, image, patches, *more):
    """The harness's report on one instance for each of `patches`."""
    instance = {
        "image": image,
        "repo": "lab/add",
        "version": "1",
        "FAIL_TO_PASS": ["test_sum"],
        "PASS_TO_PASS": ["test_zero"],
        "log_parser": "parse_log_pytest",
        "eval_type": "pass_and_fail",
        "eval_script": EVAL_SCRIPT,
    }
    dataset = [{"instance_id": name, **instance} for name in patches]
    predictions = [
        {"instance_id": name, "model_name_or_path": "scripted", "model_patch": text}
        for name, text in patches.items()
    ]
    (folder / "dataset.json").write_text(json.dumps(dataset))
    (folder / "predictions.json").write_text(json.dumps(predictions))
    harness = [INSTALLED / "swebench/bin/python", "-m", "swebench.harness.run_evaluation"]
    options = ["--dataset_name=dataset.json", "--predictions_path=predictions.json", "--run_id=lab"]
    print(through_docker(node, folder, *harness, *options, *more))
    for log in folder.glob("logs/**/run_instance.log"):
        print(log.read_text())
    return json.loads((folder / "scripted.lab.json").read_text())


def test_swebench_resolves_the_gold_patch_only(node, testbed, tmp_path):
    """The harness starts no container for an empty patch, so a wrong one shows a failing test."""
    gold, wrong = (patch(BUGGY.replace("-", operator)) for operator in ("+", "- 2 *"))
    report = swebench(node, tmp_path, testbed, {"gold": gold, "wrong": wrong, "empty": ""})
    kinds = ("resolved", "unresolved", "empty_patch", "error")
    assert [report[f"{kind}_ids"] for kind in kinds] == [["gold"], ["wrong"], ["empty"], []]
    details = json.loads(
        (tmp_path / "logs/run_evaluation/lab/scripted/wrong/report.json").read_text()
    )
    tests = details["wrong"]["tests_status"]
    assert tests["FAIL_TO_PASS"]["failure"] == ["test_sum"]
    assert tests["PASS_TO_PASS"]["success"] == ["test_zero"]
    assert report["unstopped_containers"] == []
    assert report["unremoved_images"] == [testbed]
    assert not node.states()


def test_mini_swe_agent_submits(node, debian, tmp_path):
    check_mini_swe_agent(node, tmp_path, debian)


@pytest.mark.usefixtures("debian")
def test_harbor_runs_a_task_with_two_services(node, host, tmp_path):
    images.publish(host, "store", images.busybox_layer({"www/numbers.txt": b"3\n4\n35\n"}))
    shutil.copytree(HERE / "services", tmp_path / "tasks/services")
    through_docker(node, tmp_path, HARBOR, "run", "--path=tasks", "--agent=oracle", "--env=docker")
    assert rewards(tmp_path) == [("services", 1)]
    assert not node.states()


def test_inspect_passes_its_self_check(node, debian, tmp_path):
    """Not as root, whom the checks of file permissions cannot stop."""
    (tmp_path / "Dockerfile").write_text(
        f"FROM {debian}\nRUN useradd --create-home agent\nUSER agent\nWORKDIR /home/agent\n"
    )
    plugins = tmp_path / ".docker/cli-plugins"
    plugins.mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(INSTALLED / "inspect-ai/compose/bin/docker-compose")
    (plugins / "docker-buildx").symlink_to(CLIENTS / "docker-buildx")
    program = [INSTALLED / "inspect-ai/bin/python", HERE / "inspect_eval.py"]
    through_docker(node, tmp_path, *program, DOCKER_CONFIG=str(plugins.parent))
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    print(len(outcome["passed"]), "checks passed")
    assert not outcome["failed"], "\n".join(outcome["failed"].values())
    assert len(outcome["passed"]) >= 40
    assert outcome["heard"] == ["42\n"]
    assert not node.states()


@pytest.mark.usefixtures("registry")
def test_swe_rex_reaches_its_server_by_a_published_port(node, host, tmp_path):
    server = folder_layer(INSTALLED / "swe-rex/guest", "usr/local/lib/python3.11/dist-packages")
    launcher = b"#!/usr/bin/python3\nfrom swerex.server import main\nmain()\n"
    layers = [images.debian_layer(), server, images.layer({"usr/bin/swerex-remote": launcher})]
    image = images.publish(host, "rex", *layers)
    python = INSTALLED / "swe-rex/bin/python"
    through_docker(node, tmp_path, python, HERE / "rex_deployment.py", image)
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert outcome == {"printed": "42", "status": 3, "file": "42\n"}
    until("the container to go", lambda: not node.states())
