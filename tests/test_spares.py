"""Namespaces, disks and VMMs that are made before a start needs them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Volume

from lab.census import (
    await_one_vmm_each,
    block_daemon,
    census,
    matching,
    settled_census,
    spares_taken,
    status,
    vmm,
)
from lab.guest import connect, create, fork, mark, marks, sh
from lab.host import OUTSIDE
from lab.memory import limited, memory
from lab.util import until

needs_vmms = pytest.mark.testhost("QEMU cannot start before its VM is known")


@pytest.fixture(scope="module", autouse=True)
def spares(node):
    """A create that gets a warm VM takes no spare, so these tests have no warm VMs."""
    with node.configured("--pool 0 --spares 3"):
        yield


def stock(node):
    """Makes the demand, and waits for a spare."""
    if not memory(node)["spares"]:
        for _ in range(4):
            create().kill()
        until("a spare", lambda: memory(node)["spares"])


def spare_vmms(host):
    return matching(host, "spare-")


def take(node, **options):
    stock(node)
    sandbox = create(**options)
    assert spares_taken(node.host, sandbox.sandbox_id)
    return sandbox


def test_a_sandbox_on_a_spare_is_like_any_other(node, host):
    reach = f"curl -sm 60 {OUTSIDE} || echo refused"
    closed = take(node, allow_internet_access=False)
    assert sh(closed, reach) == "refused"
    sandbox = take(node)
    assert sh(sandbox, reach) == host.address

    written = mark(sandbox)
    sandbox.pause()
    stock(node)
    assert marks(connect(sandbox.sandbox_id)) == written
    assert len(spares_taken(host, sandbox.sandbox_id)) == 2
    stock(node)
    (child,) = fork(sandbox, 1)
    assert spares_taken(host, child.sandbox_id)
    assert marks(child) == written
    assert marks(closed) != written


def test_their_number_follows_bursts_up_to_the_limit(node):
    node.restart()
    for _ in range(2):
        create().kill()
    assert memory(node)["spares"] == 0
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: create(), range(5)))
    until("three spares", lambda: memory(node)["spares"] == 3)
    node.clear()
    assert node.scrape()["coppice_spares",] == 3


def test_a_restart_keeps_sandboxes_and_no_spare(node, host):
    node.restart()
    before = census(node)
    sandbox = take(node)
    written = mark(sandbox)
    for signal in ("KILL", "TERM"):
        stock(node)
        node.restart(signal)
        assert marks(connect(sandbox.sandbox_id)) == written
    sandbox.kill()
    await_one_vmm_each(node)

    def freed():
        return set(census(node) - before) <= {"descriptors", "mounts"}

    until("the spares to be freed", freed)


@pytest.mark.long("warm VMs give way by the same code")
def test_spares_give_way_to_the_governor(node):
    node.restart()
    sandbox = create()
    stock(node)
    with limited(node, sandbox, 170):
        until("the spares to end", lambda: not memory(node)["spares"])
    until("the spares to come back", lambda: memory(node)["spares"])


def test_a_start_whose_guest_fails_is_not_run_again_without_its_spare(node):
    stock(node)
    with node.fault("fail start.envd") as hits:
        node.error(500, "POST", "/v2/sandboxes", {"templateID": "base"})
        assert hits() == 1
    take(node)


def test_a_spare_outlasts_the_block_worker(node, host):
    stock(node)
    _, worker = block_daemon(host)
    host.run(f"kill -KILL {worker}")
    until("a new worker", lambda: block_daemon(host)[1] != worker)
    sandbox = take(node)
    assert mark(sandbox) == marks(sandbox)


@needs_vmms
def test_a_spare_vmm_is_jailed_and_cannot_write_shared_memory(node, host):
    stock(node)
    waiting = spare_vmms(host)
    pid = vmm(host, take(node).sandbox_id)
    assert pid in waiting
    facts = status(host, pid)
    assert "0" not in facts["Uid"].split()
    assert (int(facts["CapEff"], 16), facts["Seccomp"]) == (0, "2")
    options = host.run(f"awk '$2 == \"/memory\" {{print $4}}' /proc/{pid}/mounts").split(",")
    assert {"ro", "nosuid", "nodev"} <= set(options)
    assert host.cgroup in host.run(f"cat /proc/{pid}/cgroup")


@needs_vmms
def test_a_spare_vmm_that_has_died_costs_no_create(node, host):
    stock(node)
    pids = spare_vmms(host)
    host.run(f"kill -KILL {' '.join(map(str, pids))}")
    until("the VMMs to end", lambda: not set(pids) & set(spare_vmms(host)))
    assert sh(create(), "echo alive") == "alive"


@needs_vmms
def test_nor_does_one_that_cannot_be_given_its_memory(node, host):
    node.restart()
    stock(node)
    settled_census(node)
    for pid in spare_vmms(host):
        host.run(f"touch /proc/{pid}/root/memory")
    assert sh(create(), "echo alive") == "alive"
    host.run(f"grep 'a spare is unfit' {node.log}")
    until("the other spares to end", lambda: not spare_vmms(host))


def test_a_start_takes_the_address_of_a_spare_if_no_other_is_left(node):
    """The subnet has room for eight, and a sandbox with a volume takes no spare."""
    with node.configured("--pool 0 --spares 1 --subnet 10.213.0.0/28"):
        stock(node)
        volume = Volume.create("data")
        parent = create(volume_mounts={"/data": volume})
        children = [fork(parent, 1)[0] for _ in range(7)]
        assert sh(children[-1], f"curl -sm 60 {OUTSIDE}") == node.host.address
        assert memory(node)["spares"] == 0
        node.clear()
        assert Volume.destroy(volume.volume_id)
