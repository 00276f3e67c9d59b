"""Stored data under another release, CPU or Firecracker."""

import os
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from e2b import Volume

from lab.census import vmm, vmms
from lab.guest import connect, create, mark, marks, mounted_at, sh
from lab.memory import memory
from lab.node import Node
from lab.util import until

FORMATS = sorted(Path(__file__).with_name("formats").glob("*.tar.gz"))
OLD_FIRECRACKER = os.environ.get("LAB_OLD_FIRECRACKER", "")


@pytest.mark.boots
@pytest.mark.parametrize("archive", FORMATS, ids=lambda path: path.name)
def test_a_data_folder_of_each_released_format_opens(node, host, archive):
    """formats/write.py, run on a release, wrote these folders."""
    old = Node(host, "old")
    # The folder's records and cached images would otherwise expire as it ages.
    old.more = ("--record-time 36500d --cache-time 36500d", "")
    host.run(f"mkdir {old.data} && tar xzf - -C {old.data}", archive.read_bytes())
    host.run(f"ln -s {node.data}/assets {old.data}/assets")
    with node.stopped():
        try:
            old.start()
            (listed,) = old.listing("/v2/sandboxes")
            assert (listed["state"], listed["metadata"]) == ("paused", {"kept": "yes"})
            path = f"/sandboxes/{listed['sandboxID']}"
            assert old.api("GET", path)["network"]["allowOut"] == ["a.test"]
            assert old.api("GET", f"{path}/record")["commands"][0]["exitCode"] == 0
            assert [it["endReason"] for it in old.listing("/records")].count("killed") == 2
            assert [(it["name"], it["maxSandboxes"]) for it in old.listing("/keys")] == [("old", 3)]
            assert [volume.name for volume in Volume.list()] == ["old"]
            assert old.snapshots() == {"default/kept:default"}
            assert old.api("GET", "/node/storage")["registries"]["layers"] > 0

            read = "cat /image ~/note; echo $FROM_IMAGE $FROM_CREATE"
            resumed = connect(listed["sandboxID"])
            assert sh(resumed, f"{read}; cat /data/note") == "image\npaused\n1 2\nvolume"
            if host.engine == "qemu":
                assert sh(create("kept"), read) == "image\nsnapshot\n1 2"
            old.clear()
        finally:
            old.stop()
            host.run(f"rm -rf {old.data}")


@contextmanager
def another_cpu(node):
    fake = f"{node.host.home}/cpuinfo"
    edit = "s/^(model|CPU part)\\t.*/\\1: other/"
    node.host.run(f"sed -E '{edit}' /proc/cpuinfo >{fake} && mount -o bind {fake} /proc/cpuinfo")
    try:
        node.restart()
        yield
    finally:
        node.host.run("umount /proc/cpuinfo")
        node.restart()


def test_memory_from_another_cpu_is_refused_and_its_disk_boots(node):
    sandbox = create()
    written = mark(sandbox)
    sh(sandbox, "sync")
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.pause()
    path = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    with another_cpu(node):
        for refusal in (
            node.error(409, "POST", path, {}),
            node.error(409, "POST", "/v2/sandboxes", {"templateID": snapshot}),
        ):
            assert "CPU" in refusal
            assert "memory: false" in refusal
        node.api("POST", path, {"memory": False}, status=201)
        assert marks(sandbox).disk == written.disk
        sandbox.kill()
    assert marks(create(snapshot)) == written


@pytest.mark.boots
@pytest.mark.long("it boots a template several times")
def test_a_template_from_an_image_is_booted_again_for_another_cpu(node):
    def built():
        return node.api("GET", "/v2/templates/base")["updatedAt"]

    first = create()
    before = mounted_at(first)
    first.kill()
    first_built = built()
    with another_cpu(node):
        with pytest.raises(httpx.ReadTimeout):
            node.http.post(
                f"{node.url}/v2/sandboxes",
                json={"templateID": "base"},
                headers={"X-API-Key": node.key},
                timeout=0.5,
            )
        until("the boot that its client gave up", lambda: built() != first_built)
        boots = {mounted_at(create()) for _ in range(2)}
        assert len(boots - {before}) == 1
        node.clear()
    assert sh(create(), "echo back") == "back"


@pytest.mark.testhost("it needs Firecracker")
def test_a_snapshot_keeps_its_firecracker(node, host):
    sandbox = create()
    written = mark(sandbox)
    program = f"sha256sum </proc/{vmm(host, sandbox.sandbox_id)}/exe"
    before = host.run(program)
    sandbox.pause()
    newer = f"{host.home}/firecracker-newer"
    host.run(f"cp $(which firecracker) {newer} && echo >>{newer}")
    node.stop()
    try:
        node.start(env=f"COPPICE_FIRECRACKER={newer}")
        assert before.split()[0] not in host.run(f"cat {node.data}/assets/installed.json")
        assert marks(connect(sandbox.sandbox_id)) == written
        assert host.run(f"sha256sum </proc/{vmm(host, sandbox.sandbox_id)}/exe") == before
    finally:
        node.stop()
        node.start(env="COPPICE_FIRECRACKER=$(which firecracker)")


@pytest.mark.testhost("it needs Firecracker")
@pytest.mark.skipif(not OLD_FIRECRACKER, reason="LAB_OLD_FIRECRACKER names no Firecracker 1.16.1")
def test_what_firecracker_1_16_saved_still_restores(node, host):
    """That release has no discard, and a snapshot format that later ones refuse."""

    def versions():
        # A spare's VMM does not bear the name of the sandbox that took it.
        asked = [host.attempt(f"/proc/{pid}/exe --version") for pid in vmms(host, "--api-sock")]
        return {it.out.split()[1] for it in asked if it.out}

    old = f"{host.home}/firecracker-old"
    host.put(old, Path(OLD_FIRECRACKER).read_bytes(), 0o755)
    with node.configured("", f"COPPICE_FIRECRACKER={old}"):
        booted = node.api(
            "POST", "/v2/sandboxes", {"templateID": "base", "memory": False}, status=201
        )
        sandbox = connect(booted["sandboxID"])
        assert versions() == {"v1.16.1"}
        written = mark(sandbox)
        snapshot = sandbox.create_snapshot().snapshot_id
        sandbox.pause()
    with node.configured("--spares 3", "COPPICE_FIRECRACKER=$(which firecracker)"):
        for _ in range(3):
            create(snapshot).kill()
        clone = create(snapshot)
        until("a spare", lambda: memory(node)["spares"])
        assert (marks(connect(sandbox.sandbox_id)), marks(clone)) == (written, written)
        assert sandbox.sandbox_id in host.run(f"grep 'takes a spare' {node.log}")
        assert versions() == {"v1.16.1"}
        create()
        assert len(versions()) == 2
        node.clear()
