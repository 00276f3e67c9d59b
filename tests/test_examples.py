"""The programs in examples/, as a user runs them."""

import json
import subprocess
import sys

import pytest

from lab.census import vmm
from lab.guest import connect
from lab.programs import HARBOR, rewards, run
from lab.util import REPO, until

EXAMPLES = REPO / "examples"


def exported(node, label):
    return list(map(json.loads, node.cli(f"export --metadata {label}").splitlines()))


@pytest.mark.parametrize(
    ("name", "printed"),
    [("rollouts", "rewards: [1, 0, 1, 0]"), ("tree_search", "moves: ['* 2', '+ 5']")],
)
@pytest.mark.slow
def test_a_program_on_the_sdk(node, tmp_path, name, printed):
    assert run(tmp_path, sys.executable, EXAMPLES / f"{name}.py") == f"{printed}\n"
    assert not node.states()
    assert not node.snapshots()


def test_the_rl_loop_survives_preemption_and_drops_a_machine_fault(node, host, tmp_path):
    command = [sys.executable, EXAMPLES / "rl_loop.py", "step-1"]

    def records():
        return sorted(exported(node, "run=step-1"), key=lambda it: it["sandboxID"])

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout.readline() == "forked: 4\n"
        until("a first command", lambda: any(it["commands"] for it in records()))
        trainer.terminate()
        assert trainer.stdout.read().startswith("paused: ")
    assert (trainer.returncode, set(node.states().values())) == (0, {"paused"})

    unlucky = connect(records()[1]["sandboxID"]).sandbox_id
    host.run(f"kill -KILL {vmm(host, unlucky)}")
    until("its end", lambda: unlucky not in node.states())
    assert run(tmp_path, *command).splitlines()[1:] == [
        "solves: reward 1",
        "errs: dropped, fault: machine",
        "cheats: reward 0",
        "crashes: reward 0, fault: guest",
    ]
    # No command was left out or repeated, and the cheat was in place.
    solves, _, cheats, _ = ([it["exitCode"] for it in record["commands"]] for record in records())
    assert solves == cheats == [0, 0]
    assert not node.states()
    assert not node.snapshots()


@pytest.mark.boots
@pytest.mark.skipif(not HARBOR.exists(), reason="`scripts/frameworks harbor` found no Python 3.12")
@pytest.mark.usefixtures("building")
@pytest.mark.slow
def test_the_harbor_run(node, tmp_path):
    run(tmp_path, EXAMPLES / "harbor/run.sh")
    assert rewards(tmp_path) == [("task", 1)] * 3
    assert not node.states()

    (job,) = tmp_path.glob("jobs/*")
    job_id = json.loads((job / "result.json").read_text())["id"]
    *records, source = exported(node, f"harbor.job_id={job_id}")
    agents = [it for it in records if it["metadata"].get("run") == job.name]
    assert [(it["parentSandboxID"], it["reward"]) for it in agents] == [
        (source["sandboxID"], 1)
    ] * 3
    labels = [
        (it["metadata"]["harbor.trial_name"], it["metadata"]["harbor.role"]) for it in records
    ]
    names = sorted(path.name for path in job.glob("task__*"))
    assert sorted(labels) == [(name, role) for name in names for role in ("agent", "verifier")]
