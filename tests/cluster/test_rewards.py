"""Changes, carries, turns, faults and runs, wherever their sandboxes are."""

import pytest

from lab.guest import connect, create, detach, mark, marks, sh
from lab.util import until

TURNS = {"coppice.turns": "on"}


def test_a_run_is_graded_paused_and_exported_through_a_gateway(cluster):
    front, (a, b, _) = cluster.front, cluster.nodes
    run = {"run": 'a "cluster"', "coppice.output": "on"}
    policy, crashed = b.create(metadata=run | TURNS), a.create(metadata=run)
    name, made = policy.sandbox_id, mark(policy)
    assert front.cli_json(f"changes {name}") == [{"path": "/home/user/mark", "change": "added"}]
    grader = create(metadata={"coppice.carry": f"{name}:/home/user"})
    assert (marks(grader).disk, marks(grader).memory) == (made.disk, "")
    detach(crashed, "sleep 1; /.coppice/bin/reboot -f", user="root")
    until("the crash", lambda: not cluster.info(crashed))

    front.cli(f"pause --metadata 'run={run['run']}'")
    assert cluster.info(policy)["state"] == "paused"
    front.cli(f"resume --metadata 'run={run['run']}'")
    assert sh(policy, "printf 'a\\0b'") == "a\0b"
    front.cli(f"reward {name} 0.5")
    policy.kill()
    export = f"export --metadata 'run={run['run']}' --fault"
    assert front.cli_json(f"{export} guest")["sandboxID"] == crashed.sandbox_id
    record = until("its end", lambda: (it := front.cli_json(f"{export} none"))["endedAt"] and it)
    assert (record["reward"], record["commands"][-1]["output"]["stdout"]) == (0.5, "a\0b")
    summed = next(it for it in front.api("GET", "/runs") if it["value"] == run["run"])
    assert (summed["endReasons"], summed["meanReward"]) == ({"killed": 1, "lost": 1}, 0.5)

    (child,) = a.request("POST", f"/sandboxes/{name}/fork", {"turn": 1}).json()
    assert marks(connect(child["sandbox"]["sandboxID"])) == made
    assert len(front.api("GET", f"/records?family={name}")) >= 1
    for each in (name, child["sandbox"]["sandboxID"]):
        front.cli(f"turns {each} --rm")


def test_a_sandbox_whose_node_is_lost_goes_on_from_its_last_turn(cluster):
    b = cluster.nodes[1]
    sandbox = b.create(metadata=TURNS)
    mark(sandbox)
    first = until("a checkpoint", lambda: cluster.info(sandbox).get("checkpointAt"))
    made = mark(sandbox)
    until("the next", lambda: cluster.info(sandbox).get("checkpointAt") != first)
    sandbox.pause()
    b.resume(sandbox)
    until("a checkpoint after the resume", lambda: cluster.info(sandbox).get("checkpointAt"))
    with b.cut_off():
        assert until("a failover", lambda: cluster.info(sandbox).get("recoveredTurn")) == 2
        assert (marks(sandbox), cluster.holder(sandbox) != "b") == (made, True)
    assert "back at its turn 2" in cluster.front.cli(f"logs {sandbox.sandbox_id}")

    # A guest cannot have its last steps undone in the same way.
    with pytest.raises(Exception, match="fault: guest"):
        sh(sandbox, "sleep 1; /.coppice/bin/reboot -f", user="root")
    until("its end", lambda: not cluster.info(sandbox))
    cluster.front.cli(f"turns {sandbox.sandbox_id} --rm")
