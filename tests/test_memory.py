"""The memory governor. All pressure here comes from a limit on the node's own cgroup."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.census import vmm
from lab.guest import connect, create, detach, fork, mark, marks, sh
from lab.memory import Agent, events, limited, memory, private_mib
from lab.util import call, until


def test_memory_layers_are_cached_only_in_their_view(node, host):
    if host.engine != "qemu":
        pytest.skip("the test host has no fincore")
    sandbox = create()
    sh(sandbox, "sync")
    before = node.layers()
    sh(sandbox, "head -c 20M /dev/urandom >/dev/shm/data")
    sandbox.pause()
    new = node.layers_since(before)
    layer = f"{node.data}/layers/{max(new, key=new.get)}"

    def cached():
        return int(call("fincore", "--bytes", "--noheadings", "--output", "RES", layer))

    assert cached() > 20 << 20
    connect(sandbox.sandbox_id)
    until("the layer to leave the page cache", lambda: cached() == 0)


@pytest.mark.testhost("only Firecracker reports free pages")
def test_an_idle_guest_gives_back_its_file_cache(host):
    sandbox = create()
    sh(sandbox, "head -c 40M /dev/zero >file")
    assert private_mib(host, sandbox) >= 40
    until("the memory to come back", lambda: private_mib(host, sandbox) < 16)
    assert sh(sandbox, "cmp -n 40M file /dev/zero && stat -c %s file") == str(40 << 20)


@pytest.mark.slow
def test_a_waiting_agent_is_paged_out_and_goes_on(node, host, scale):
    sibling, sandbox = create(), create()
    before, pid = mark(sibling), vmm(host, sandbox.sandbox_id)
    detach(sibling, "sleep 3600")
    heap = scale(100, 200)
    agent = Agent(sandbox, heap)
    held = private_mib(host, sandbox)
    with limited(node, sandbox, 170):
        until("half its heap to go", lambda: private_mib(host, sandbox) <= held - heap / 2)
    assert "swap" not in sh(sandbox, "ls -A /.coppice /")
    agent.check()
    assert vmm(host, sandbox.sandbox_id) == pid
    # Nothing was taken from the memory that they share.
    assert marks(sibling) == before

    # Swap goes wherever the disk goes, and a boot removes it.
    used = int(sh(sandbox, "df -m --output=used / | tail -n 1"))
    assert sh(*fork(sandbox, 1), "wc -l </proc/swaps") == "2"
    if host.engine == "qemu":
        node.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", {"memory": False}, status=204)
        assert int(sh(connect(sandbox.sandbox_id), "df -m --output=used / | tail -n 1")) < used - 60


def test_creates_wait_for_room_and_are_refused_last(node, host):
    def ask():
        return node.request("POST", "/v2/sandboxes", {"templateID": "base"})

    with node.configured("--reclaim off --hibernate-after 1 --queue-time 8"):
        paused = create()
        back = {"snapshotID": paused.create_snapshot().snapshot_id}
        paused.pause()
        first = create()
        sh(first, "head -c 80M /dev/zero >/dev/shm/ballast")
        sleeper = detach(first, "exec sleep 3600")
        with limited(node, first, 120), ThreadPoolExecutor() as pool:
            until("the node to be full", lambda: memory(node)["pressure"] == "hold")
            asked = pool.submit(ask)
            until("it to wait", lambda: memory(node)["waiting"] == 1)
            refusal = asked.result()
            assert (refusal.status_code, refusal.headers["Should-Retry"]) == (429, "false")
            assert "maximum number of concurrent" in refusal.json()["message"]
            node.error(429, "POST", f"/sandboxes/{paused.sandbox_id}/rollback", back)
            paused.kill()
            assert list(node.states()) == [first.sandbox_id]

            first.commands.kill(sleeper)
            until("room for another", lambda: ask().status_code == 201)
            until("the record of why", lambda: "hibernated" in events(node, first))
        assert list(node.states().values()) == ["running"] * 2
        assert first.files.get_info("/dev/shm/ballast").size == 80 << 20
        node.clear()


def test_guests_that_outgrow_the_memory_are_not_killed(node, host):
    with node.configured("--memory-limit 384 --reclaim off"):
        sandboxes = [create(), create()]
        with ThreadPoolExecutor() as pool:
            agents = list(pool.map(lambda sandbox: Agent(sandbox, 190), sandboxes))
        assert "moved a guest's to disk" in node.log_tail(20)
        for agent in agents:
            agent.check()
        for sandbox in sandboxes:
            earliest = int(host.run("date +%s"))
            assert int(sh(sandbox, "date +%s")) >= earliest - 2
        reports = [node.api("GET", f"/sandboxes/{each.sandbox_id}/record") for each in sandboxes]
        assert max(report["stalledMs"] for report in reports) > 0
        node.clear()
