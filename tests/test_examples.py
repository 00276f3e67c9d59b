"""The programs in examples/, as a user runs them."""

import sys

import pytest

from lab.programs import HARBOR, rewards, run
from lab.util import REPO

EXAMPLES = REPO / "examples"


@pytest.mark.parametrize(
    ("name", "printed"),
    [("rollouts", "rewards: [1, 0, 1, 0]"), ("tree_search", "moves: ['* 2', '+ 5']")],
)
def test_a_program_on_the_sdk(node, tmp_path, name, printed):
    assert run(tmp_path, sys.executable, EXAMPLES / f"{name}.py") == f"{printed}\n"
    assert not node.states()
    assert not node.snapshots()


@pytest.mark.boots
@pytest.mark.skipif(not HARBOR.exists(), reason="`scripts/frameworks harbor` found no Python 3.12")
@pytest.mark.usefixtures("building")
def test_the_harbor_run(node, tmp_path):
    run(tmp_path, EXAMPLES / "harbor/run.sh")
    assert rewards(tmp_path) == [("task", 1)] * 3
    assert not node.states()
    records = node.listing("/records")
    (source,) = {record["parentSandboxID"] for record in records[:3]}
    assert records[3]["sandboxID"] == source
