"""What captures store, what is freed, and what happens when storage fails."""

import random
from contextlib import suppress

import httpx
import pytest
from e2b import Sandbox

from lab.census import no_leaks, settled_census, vmm
from lab.guest import MIB, connect, create, mark, marks, sh
from lab.memory import memory
from lab.util import PATIENCE, until

SMALL = 16 * MIB


def fill_memory(sandbox, mib):
    """Fills a file in the guest's memory with pages that are not zero, and returns its checksum."""
    mount = "mkdir -p /mnt/ram && mount -t tmpfs -o size=800m ram /mnt/ram"
    fill = f"yes $RANDOM | head -c {mib}M | tee /mnt/ram/big | cksum"
    return sh(sandbox, f"{mount} && {fill}", user="root", timeout=10 * PATIENCE)


def read_memory(sandbox):
    return sh(sandbox, "cksum </mnt/ram/big", timeout=10 * PATIENCE)


def damage(node, layer):
    path = f"{node.data}/layers/{layer}"
    node.host.run(f"head -c $(stat -c %s {path}) /dev/urandom | dd of={path} bs=64k conv=notrunc")


def test_captures_store_only_what_changed(node, scale):
    def stored(capture):
        before = node.layers()
        result = capture()
        return result, sum(node.layers_since(before).values())

    mib = scale(40, 500)
    sandbox = create()
    checksum, first_marks = fill_memory(sandbox, mib), mark(sandbox)
    first, size = stored(sandbox.create_snapshot)
    assert size >= mib * MIB

    second_marks = mark(sandbox)
    second, size = stored(sandbox.create_snapshot)
    assert size <= SMALL

    for snapshot, written in ((first, first_marks), (second, second_marks)):
        clone = create(snapshot.snapshot_id)
        assert (read_memory(clone), marks(clone)) == (checksum, written)
    _, size = stored(clone.pause)
    assert size <= SMALL, "memory that was only read was stored again"


def test_pages_written_to_zero_take_no_space_and_hide_the_old_ones(node):
    sandbox = create()
    fill_memory(sandbox, 32)
    sandbox.create_snapshot()
    sh(sandbox, "dd if=/dev/zero of=/mnt/ram/big bs=1M count=32 conv=notrunc", user="root")
    before = node.layers()
    sandbox.pause()
    assert sum(node.layers_since(before).values()) <= SMALL
    connect(sandbox.sandbox_id)
    assert sh(sandbox, "cmp -n 32M /mnt/ram/big /dev/zero && echo zero") == "zero"


@pytest.mark.testhost("QEMU's pages are read in place whatever their number")
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_large_pause_reads_pages_in_place(node, host, scale, is_refused):
    """Also those that the guest has freed and used again, and those above the gap at 3 GiB."""
    sandbox = create(memory_mb=scale(1024, 3200))
    process = f"/proc/{vmm(host, sandbox.sandbox_id)}"

    def parts():
        return int(host.run(f"grep -c /memory {process}/maps"))

    before = parts()
    sh(sandbox, "head -c 16M /dev/zero >/dev/shm/freed && rm /dev/shm/freed")
    until("freed pages to split the mapping", lambda: parts() > before)
    checksum, written = fill_memory(sandbox, 130), mark(sandbox)
    if is_refused:
        with node.fault("fail capture.save"):
            node.error(500, "POST", f"/sandboxes/{sandbox.sandbox_id}/pause")
        assert "dirty" not in host.run(f"ls {process}/root").split()
    sandbox.pause(request_timeout=PATIENCE)
    connect(sandbox.sandbox_id)
    assert (read_memory(sandbox), marks(sandbox)) == (checksum, written)


def test_a_long_chain_keeps_every_generation(node, scale):
    """The long count passes the 255 layers that a stack can have, so it needs merging."""
    generations = scale(10, 300)
    sandbox = create()
    for generation in range(generations):
        sandbox.files.write(f"/dev/shm/chain/{generation}", f"{generation}\n")
        sandbox.files.write(f"chain/{generation}", f"{generation}\n")
        if generation == 2:
            early = sandbox.create_snapshot()
        elif generation % 4:
            sandbox.pause()
            connect(sandbox.sandbox_id)
        else:
            sh(sandbox, "sync")
            Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)

    read = "sync; echo 1 >/proc/sys/vm/drop_caches; sort -n /dev/shm/chain/* /home/user/chain/*"
    for each, count in ((sandbox, generations), (create(early.snapshot_id), 3)):
        assert sh(each, read, user="root").split() == [str(n // 2) for n in range(2 * count)]


def test_unused_layers_are_freed(node):
    # With no earlier starts the node makes no spare, whose blank disk is a layer too.
    node.restart()
    settled_census(node)
    before = node.layers()
    sandbox = create()
    mark(sandbox)
    snapshot = sandbox.create_snapshot().snapshot_id
    kept = node.layers_since(before)
    mark(sandbox)
    sandbox.pause()
    sandbox.kill()
    assert kept
    until("the pause's layers to go", lambda: node.layers_since(before).keys() == kept.keys())
    Sandbox.delete_snapshot(snapshot)
    until("the snapshot's layers to go", lambda: not node.layers_since(before))


def test_rewriting_a_file_does_not_grow_the_host_disk(node, host, scale):
    mib, passes = scale(16, 1024), scale(10, 50)
    sandbox, neighbour = create(), create()

    def used_mib():
        return int(host.run(f"du -smx {node.data}").split()[0])

    before = used_mib()
    write = "dd if=/dev/shm/piece of=big bs=4M seek=$at oflag=direct conv=notrunc status=none"
    script = f"""
        set -e
        head -c 16M <(yes) >/dev/shm/piece
        for _ in $(seq {passes}); do for at in $(seq 0 4 {mib // 4 - 1}); do {write}; done; done
    """
    flood = sandbox.commands.run(script, background=True, timeout=0)
    assert sh(neighbour, "echo answers | tee file; sync") == "answers"
    flood.wait()
    until("the garbage to be reclaimed", lambda: used_mib() - before < 2 * mib + 64)


def test_a_pause_on_a_full_disk_fails_and_loses_nothing(node, host):
    filler = f"{node.data}/filler"
    node.stop()
    with host.fillable(node.data):
        node.start()
        try:
            sandbox = create()
            checksum, written = fill_memory(sandbox, 8), mark(sandbox)
            sh(sandbox, "sync; cksum /bin/bash")
            free = f"$(df -k {node.data} | awk 'END {{print $4}}')"
            host.attempt(f"fallocate -l $(({free} - 4096))k {filler}; cat /dev/zero >>{filler}")

            refused = node.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", {})
            assert refused.is_server_error
            assert any(word in refused.json()["message"].lower() for word in ("space", "full"))
            assert node.states() == {sandbox.sandbox_id: "running"}
            assert sh(sandbox, "echo alive") == "alive"

            host.run(f"rm {filler}")
            assert sandbox.pause()
            connect(sandbox.sandbox_id)
            assert (read_memory(sandbox), marks(sandbox)) == (checksum, written)
            assert sandbox.kill()
        finally:
            host.run(f"rm -f {filler}")
            node.clear()
            node.stop()
    node.start()


@pytest.mark.parametrize("mode", ["full", "filesystem"])
def test_a_damaged_layer_fails_the_resume_by_name(node, mode):
    sandbox = create()
    mark(sandbox)
    before = node.layers()
    sandbox.pause(mode=mode)
    layers = node.layers_since(before)
    victim = max(layers, key=layers.get)
    damage(node, victim)
    refused = node.request("POST", f"/v2/sandboxes/{sandbox.sandbox_id}/connect", {})
    assert refused.is_error
    assert victim.split(".")[0] in refused.json()["message"]
    assert node.states() == {sandbox.sandbox_id: "paused"}
    assert sandbox.kill()


def test_creates_leak_nothing_whether_they_fail_or_not(node, scale, pytestconfig):
    def broken_snapshot(pick):
        source = create()
        sh(source, "echo x >file; sync")
        before = node.layers()
        snapshot = source.create_snapshot().snapshot_id
        layers = node.layers_since(before)
        source.kill()
        damage(node, pick(layers, key=layers.get))
        return {"templateID": snapshot}

    chance = random.Random(pytestconfig.getoption("seed"))
    with no_leaks(node):
        # The smallest new layer is the disk's, and the largest is the memory's. The disk's comes
        # first, while there are too few starts for a spare, whose blank layer is smaller still.
        failing = [broken_snapshot(min), broken_snapshot(max), {"templateID": "absent"}]
        failing.append({"templateID": "base", "cpuCount": 99})
        for attempt in range(scale(4, 100)):
            assert node.request("POST", "/v2/sandboxes", failing[attempt % 4]).is_error
            assert node.states() == {}
            assert create().kill()
        until("both pools to fill", lambda: (it := memory(node))["warm"] and it["spares"])
        for _ in range(scale(3, 100)):
            with suppress(httpx.TimeoutException):
                hang_up = chance.uniform(0.005, 0.2)
                node.request(
                    "POST", "/v2/sandboxes", {"templateID": "base", "timeout": 1}, timeout=hang_up
                )
        until("the abandoned sandboxes to expire", lambda: not node.states())


def test_no_request_reaches_another_sandbox(scale):
    """Addresses and devices are reused, so a stale connection would show here."""
    for _ in range(scale(4, 500)):
        sandbox = create()
        assert sh(sandbox, "echo $E2B_SANDBOX_ID") == sandbox.sandbox_id
        assert sandbox.kill()
