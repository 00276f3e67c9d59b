"""Drains, and the failure of a node, a link, a gateway and the database."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.census import all_vmms, vmm, vmms
from lab.guest import connect, create, detach, mark, marks, sh
from lab.util import until

EVERY_2_S = {"coppice.checkpointSeconds": "2"}
simulated = pytest.mark.long("the simulation covers it, and a similar test has real VMs")


def pause_safely(cluster, sandbox):
    made = mark(sandbox)
    sandbox.pause()
    assert cluster.info(sandbox)["inRepository"]
    return made


def await_checkpoint(cluster, sandbox):
    """The second from now began after this call."""
    for _ in range(2):
        last = cluster.info(sandbox).get("checkpointAt")
        until("a checkpoint", lambda last=last: cluster.info(sandbox).get("checkpointAt") != last)


def vms(node, *sandboxes):
    return [pid for each in sandboxes for pid in vmms(node.host, each.sandbox_id)]


def frozen(node):
    pids = all_vmms(node.host)
    return [it for it in pids if node.host.attempt(f"grep '^State:.T' /proc/{it}/status").out]


def test_a_drain_under_load_fails_no_request_and_ends_no_process(cluster):
    b, is_done = cluster.nodes[1], threading.Event()
    *running, paused = [b.create() for _ in range(3)]
    sleepers = [detach(sandbox, "sleep 9999") for sandbox in running]
    made = mark(paused)
    paused.pause()

    def count(sandbox):
        rounds = 0
        while not is_done.is_set():
            rounds += 1
            assert sh(sandbox, "echo >>/dev/shm/count; wc -l </dev/shm/count") == str(rounds)
        return rounds

    def churn():
        while not is_done.is_set():
            assert create().kill()

    with ThreadPoolExecutor() as pool:
        load = [*(pool.submit(count, sandbox) for sandbox in running), pool.submit(churn)]
        try:
            drained = cluster.front.cli_json("drain b")
            b.await_exit()
            time.sleep(1)
        finally:
            is_done.set()
        assert all(each.result() for each in load[:-1])
        load[-1].result()
    assert {sandbox.sandbox_id for sandbox in running} <= set(drained["moved"])
    assert (drained["paused"], all_vmms(b.host)) == ([paused.sandbox_id], [])
    assert "b" not in cluster.states()
    for sandbox, pid in zip(running, sleepers, strict=True):
        assert cluster.holder(sandbox) in ("a", "c.tls")
        assert pid in [process.pid for process in sandbox.commands.list()]
    assert marks(connect(paused.sandbox_id)) == made


@simulated
def test_a_drain_and_a_repeated_pause_outlast_an_outage(cluster):
    front, b = cluster.front, cluster.nodes[1]
    running, paused = b.create(), b.create()
    made, pause = [mark(running), mark(paused)], f"/sandboxes/{paused.sandbox_id}/pause"
    with ThreadPoolExecutor() as pool:
        with cluster.store.outage():
            drain = pool.submit(front.cli_json, "drain b")
            front.error(503, "POST", pause)
            assert "on the node b only" in front.error(503, "POST", pause)
            until("a move to fail", lambda: "cannot move a sandbox yet" in b.log_tail())
        assert front.request("POST", pause).status_code in (204, 409)
        assert cluster.info(paused)["inRepository"]
        assert drain.result()["moved"] == [running.sandbox_id]
    b.await_exit()
    assert [marks(connect(each.sandbox_id)) for each in (running, paused)] == made


def test_a_drain_that_runs_out_of_time_pauses_to_the_local_disk(cluster):
    b = cluster.nodes[1]
    sandbox = b.create()
    made = mark(sandbox)
    with cluster.store.outage():
        drained = cluster.front.cli_json("drain b --grace 4s")
        b.await_exit()
    assert (drained, all_vmms(b.host)) == ({"paused": [sandbox.sandbox_id], "failed": {}}, [])
    cluster.mend()
    assert marks(connect(sandbox.sandbox_id)) == made


def test_a_drain_can_wait_for_sandboxes_to_finish(cluster):
    c = cluster.nodes[2]
    sandbox = c.create()
    with ThreadPoolExecutor() as pool:
        drain = pool.submit(cluster.front.cli_json, f"drain --wait {c.name}")
        until("it to drain", lambda: cluster.states()[c.name] == "draining")
        assert c.http.get(f"{c.url}/ready").status_code == 503
        assert cluster.holder(create()) != c.name
        assert (sh(sandbox, "echo on"), cluster.holder(sandbox)) == ("on", c.name)
        sandbox.kill()
        assert drain.result() == {"paused": [], "failed": {}}
    c.await_exit()


def test_a_node_that_dies_loses_only_what_was_never_saved(cluster):
    front, b = cluster.front, cluster.nodes[1]
    paused, plain, unsent = b.create(), b.create(), b.create()
    guarded = b.create(metadata=EVERY_2_S)
    made, at_checkpoint = pause_safely(cluster, paused), mark(guarded)
    await_checkpoint(cluster, guarded)
    with cluster.store.outage():
        only_there = mark(unsent)
        refusal = front.error(503, "POST", f"/sandboxes/{unsent.sandbox_id}/pause")
        assert "is paused on the node b only" in refusal
        mark(guarded)
        b.host.power_off()
    b.pid = None
    try:
        assert len(front.states()) >= 4
        assert marks(connect(paused.sandbox_id)) == made
        assert marks(guarded) == at_checkpoint
        assert cluster.info(guarded)["recoveredFrom"]
        logs = f"/v2/sandboxes/{guarded.sandbox_id}/logs?search=checkpoint"
        until("its log to say so", lambda: front.api("GET", logs)["logs"])
        until("the other to be given up", lambda: not cluster.info(plain))
        path = f"/sandboxes/{plain.sandbox_id}"
        until("the reason", lambda: "its node b went away" in front.error(404, "GET", path))
        assert front.api("GET", f"{path}/record")["endReason"] == "lost"
        assert "only copy" in front.error(503, "POST", f"/sandboxes/{unsent.sandbox_id}/connect")
        assert cluster.states()["b"] == "away"
    finally:
        b.host.boot()
    cluster.mend()
    assert marks(connect(unsent.sandbox_id)) == only_there


def test_a_node_that_is_cut_off_serves_on_freezes_and_cannot_commit(cluster):
    (_, other), b = cluster.gateways, cluster.nodes[1]
    plain, paused, guarded = b.create(), b.create(), b.create(metadata=EVERY_2_S)
    made = pause_safely(cluster, paused)
    await_checkpoint(cluster, guarded)
    kept = mark(plain)
    stale = vms(b, guarded)
    with b.cut_off(cluster.front):
        until("the freeze", lambda: frozen(b))
        until("the takeover", lambda: cluster.holder(guarded) not in ("b", None))
        connect(paused.sandbox_id, api_url=other.url)
        assert (marks(paused), frozen(b)) == (made, stale)
        newer = [mark(guarded), mark(paused)]
        assert marks(plain) == kept
    cluster.mend()
    until(
        "its copy to end", lambda: vms(b, guarded, paused, plain) == [vmm(b.host, plain.sandbox_id)]
    )
    assert [marks(each) for each in (guarded, paused, plain)] == [*newer, kept]
    assert [cluster.holder(each) == "b" for each in (guarded, paused, plain)] == [
        False,
        False,
        True,
    ]


@simulated
def test_a_node_that_is_wholly_cut_off_ends_what_was_given_up(cluster):
    c = cluster.nodes[2]
    lost, killed = c.create(), c.create()
    with c.cut_off():
        until("its lease to end", lambda: cluster.states()[c.name] == "away")
        assert cluster.holder(create()) != c.name
        cluster.nodes[0].request("DELETE", f"/sandboxes/{killed.sandbox_id}")
        until("both to go", lambda: not cluster.info(lost) and not cluster.info(killed))
        assert c.api("GET", f"/sandboxes/{lost.sandbox_id}")["state"] == "running"
    until("their VMs to end", lambda: not vms(c, lost, killed))
    assert "was lost" in c.error(404, "GET", f"/sandboxes/{lost.sandbox_id}")


def test_a_write_under_an_earlier_tenure_is_refused(cluster):
    """The catalog is changed behind the back of a node that still has its lease."""
    b = cluster.nodes[1]
    sandbox = b.create()
    row = f"WHERE id = '{sandbox.sandbox_id}'"
    cluster.postgres.sql(f"UPDATE sandboxes SET node = 'a', tenure = tenure + 1 {row}")
    b.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause")
    until("its VM to end", lambda: not vms(b, sandbox))
    assert cluster.postgres.sql(f"SELECT labels FROM sandboxes {row} AND labels ? 'paused'") == []


def test_a_gateway_keeps_nothing(cluster):
    first, second = cluster.gateways
    sandbox = create()
    made, pid = mark(sandbox), detach(sandbox, "sleep 9999")
    first.stop("KILL")
    second.point_sdk()
    again = connect(sandbox.sandbox_id)
    assert (marks(again), [process.pid for process in again.commands.list()]) == (made, [pid])
    first.start()
    assert marks(sandbox) == made


@pytest.mark.slow
def test_commands_go_on_while_the_database_is_away(cluster):
    (front, unaware), (a, b, c) = cluster.gateways, cluster.nodes
    running, paused, guarded = [a.create(), c.create()], b.create(), b.create(metadata=EVERY_2_S)
    made, snapshot = mark(paused), running[0].create_snapshot().snapshot_id
    paused.pause()
    await_checkpoint(cluster, guarded)
    latest = mark(guarded)
    through_other = [connect(each.sandbox_id, sandbox_url=unaware.url) for each in running]
    cluster.postgres.crash()
    for _ in range(2):
        assert {sh(each, "echo on") for each in (*running, *through_other)} == {"on"}
        until("the leases to end", lambda: frozen(b) == [vmm(b.host, guarded.sandbox_id)])
    front.error(503, "POST", "/v2/sandboxes", {"templateID": "base"})
    front.error(503, "GET", "/v2/sandboxes")
    assert running[1].kill()
    cluster.mend()
    assert (marks(guarded), cluster.holder(guarded)) == (latest, "b")
    assert "recoveredFrom" not in cluster.info(guarded)
    assert marks(connect(paused.sandbox_id)) == made
    assert sh(create(snapshot), "echo kept") == "kept"
    until("the kill to be recorded", lambda: not cluster.info(running[1]))
    record = f"/sandboxes/{running[1].sandbox_id}/record"
    until("its end", lambda: front.api("GET", record)["endReason"] == "killed")


def test_a_sandbox_whose_vm_dies_goes_back_to_its_checkpoint(cluster):
    a = cluster.nodes[0]
    sandbox = a.create(metadata=EVERY_2_S)
    made = mark(sandbox)
    await_checkpoint(cluster, sandbox)
    a.host.run(f"kill -KILL {vmms(a.host, sandbox.sandbox_id)[0]}")
    until("it to come back", lambda: cluster.info(sandbox).get("recoveredFrom"))
    assert marks(sandbox) == made


@simulated
def test_a_failover_does_not_bring_back_what_a_rollback_undid(cluster):
    a = cluster.nodes[0]
    sandbox = a.create(metadata=EVERY_2_S)
    kept, snapshot = mark(sandbox), sandbox.create_snapshot().snapshot_id
    mark(sandbox)
    await_checkpoint(cluster, sandbox)
    # No later checkpoint may hide the one that the rollback leaves.
    with a.fault("fail capture.begin"):
        a.api("POST", f"/sandboxes/{sandbox.sandbox_id}/rollback", {"snapshotID": snapshot})
        until("the old VM to end", lambda: len(vms(a, sandbox)) == 1)
        a.host.run(f"kill -KILL {vmm(a.host, sandbox.sandbox_id)}")
        until("it to come back", lambda: cluster.info(sandbox).get("recoveredFrom"))
    assert marks(sandbox) == kept
