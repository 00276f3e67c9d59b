"""Warm VMs."""

from contextlib import suppress

import pytest

from lab.census import processes, vmms
from lab.guest import connect, create, fork, mark, marks, sh
from lab.host import OUTSIDE
from lab.memory import limited, memory
from lab.util import until


@pytest.fixture(scope="module", autouse=True)
def pool(node):
    """With one warm VM and no spare, a test knows which VMM waits and which a create gets."""
    with node.configured("--pool 1 --spares 0"):
        yield


def warm_vmm(node, template="base"):
    """Puts a template in demand, and returns the PID and command line of the waiting VMM."""
    if not memory(node)["warm"]:
        for _ in range(4):
            create(template).kill()
        until("a warm VM", lambda: memory(node)["warm"])
    lines = {pid: " ".join(argv) for pid, argv in processes(node.host).items()}
    others = ["coppice serve", "coppice blockd", *node.states()]
    (waiting,) = (it for it in lines.items() if not any(other in it[1] for other in others))
    return waiting


def take(node, template="base", **options):
    _, line = warm_vmm(node, template)
    sandbox = create(template, **options)
    assert sandbox.sandbox_id in line
    # This saves the next caller four creates, unless the host is slow and the demand has lapsed.
    with suppress(TimeoutError):
        until("the next warm VM", lambda: memory(node)["warm"], timeout=10)
    return sandbox


def test_a_warm_sandbox_is_like_any_other(node, host):
    reach = f"curl -sm 60 {OUTSIDE} || echo refused"
    first = take(node, envs={"WHO": "first"})
    closed = take(node, envs={"WHO": "second"}, allow_internet_access=False)
    assert sh(first, f"echo $WHO $E2B_SANDBOX_ID; {reach}").split() == [
        "first",
        first.sandbox_id,
        host.address,
    ]
    assert sh(closed, f"echo $WHO; {reach}").split() == ["second", "refused"]
    random = "head -c 16 /dev/urandom | cksum"
    assert sh(first, random) != sh(closed, random)
    assert abs(int(sh(first, "date +%s")) - int(host.run("date +%s"))) < 60
    # Nothing of the warming shows.
    record = node.api("GET", f"/sandboxes/{closed.sandbox_id}/record")
    assert "$WHO" in record["commands"][0]["command"]
    assert set(node.states()) == {first.sandbox_id, closed.sandbox_id}

    written = mark(first)
    assert marks(*fork(first, 1)) == written
    first.pause()
    assert marks(connect(first.sandbox_id)) == written


def test_a_warm_vm_that_has_died_costs_no_create(node, host):
    pid, _ = warm_vmm(node)
    host.run(f"kill -KILL {pid}")
    assert sh(create(), "echo alive") == "alive"


def test_a_restart_keeps_sandboxes_and_no_warm_vm(node, host):
    sandbox = take(node)
    written = mark(sandbox)
    pid, _ = warm_vmm(node)
    node.restart("KILL")
    until("the warm VM to end", lambda: not host.alive(pid))
    assert list(node.states()) == [sandbox.sandbox_id]
    assert marks(connect(sandbox.sandbox_id)) == written
    pid, _ = warm_vmm(node)
    with node.stopped():
        assert not host.alive(pid)
        assert vmms(host, sandbox.sandbox_id)


def test_the_pool_gives_way_to_the_governor(node, host):
    sandbox = take(node)
    pid, _ = warm_vmm(node)
    with limited(node, sandbox, 170):
        until("the warm VM to end", lambda: not host.alive(pid))
        assert memory(node)["warm"] == 0
    until("the pool to fill again", lambda: memory(node)["warm"])


def test_a_snapshot_does_not_run_ahead_in_a_pool(node):
    node.restart()
    source = create()
    snapshot = source.create_snapshot().snapshot_id
    for _ in range(4):
        create(snapshot).kill()
    sh(source, "sleep 2")
    assert not [it for it in node.api("GET", "/node/stages") if it["operation"] == "warm"]


@pytest.mark.boots
@pytest.mark.usefixtures("building")
def test_a_removed_template_takes_its_warm_vms_along(node, tmp_path):
    node.restart()
    (tmp_path / "Dockerfile").write_text("FROM base\nENV BUILT=yes\n")
    node.cli(f"build {tmp_path} --name pooled")
    assert sh(take(node, "pooled"), "echo $BUILT") == "yes"
    pid, _ = warm_vmm(node, "pooled")
    node.clear()
    node.api("DELETE", "/templates/pooled", status=204)
    until("the warm VM to end", lambda: not node.host.alive(pid))
