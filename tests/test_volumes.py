"""Volumes: their content routes, their one writer, their readers and forks."""

import os
import random
import socket

import pytest
from e2b import NotFoundException, SandboxException, Volume, VolumeException

from lab.census import no_leaks, vmm
from lab.guest import MIB, connect, create, fork, sh
from lab.util import until


@pytest.fixture
def volume(node):
    made = Volume.create("data")
    yield made
    node.clear()
    assert Volume.destroy(made.volume_id)


def test_content_with_no_sandbox(node, scale):
    with no_leaks(node):
        volume, data = Volume.create("content"), random.randbytes(MIB)
        with pytest.raises(NotFoundException):
            volume.write_file("/a/b/file", data)
        written = volume.write_file("/a/b/file", data, uid=7, mode=0o600, force=True)
        assert (written.size, written.uid, written.mode) == (MIB, 7, 0o600)
        volume.make_dir("/a/c")
        assert volume.update_metadata("/a/c", gid=8).gid == 8
        assert [entry.path for entry in volume.list("/a", depth=2)] == ["/a/b", "/a/b/file", "/a/c"]
        volume.remove("/a/c")
        for round in range(scale(3, 300)):
            volume.write_file("/count", str(round))
        node.restart("KILL")
        again = Volume.connect(volume.volume_id)
        assert (again.read_file("/a/b/file", format="bytes"), again.exists("/a/c")) == (data, False)
        assert [entry.name for entry in Volume.list()] == ["content"]
        url = f"{node.url}/volumecontent/{volume.volume_id}/dir?path=/"
        assert node.http.get(url, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert "already" in node.error(409, "POST", "/volumes", {"name": "content"})
        assert (Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)) == (True, False)


def test_one_writer_many_readers_and_private_forks(node, volume):
    volume.write_file("/note", "api\n", mode=0o666)
    writer = create(volume_mounts={"/data": volume})
    sh(writer, "echo writer >>/data/note; ln -s /etc/passwd /data/out")
    assert volume.read_file("/note") == "api\nwriter\n"
    with pytest.raises(NotFoundException):
        volume.read_file("/out")
    with pytest.raises(SandboxException, match="read-only"):
        create(volume_mounts={"/data": volume})
    node.error(409, "DELETE", f"/volumes/{volume.volume_id}")

    (child,) = fork(writer, 1)
    sh(child, "echo child >>/data/note; sync")
    child.kill()
    volume.write_file("/live", "live")
    with socket.create_connection((node.host.address, node.port)) as cut_short:
        head = f"PUT /volumecontent/{volume.volume_id}/file?path=/live HTTP/1.1\r\nHost: a\r\n"
        rest = f"Authorization: Bearer {volume.token}\r\nContent-Length: 9\r\n\r\nhalf"
        cut_short.sendall((head + rest).encode())
        sh(writer, "sleep 1")
    assert sh(writer, "cat /data/live; echo last >>/data/note") == "live"
    writer.kill()
    for reader in [create(volume_mounts={"/data:ro": "data"}) for _ in range(2)]:
        assert sh(reader, "cat /data/note; touch /data/x 2>/dev/null || echo refused").split() == [
            "api",
            "writer",
            "last",
            "refused",
        ]


def test_a_writer_that_pauses_is_adopted_or_is_lost(node, host, volume):
    writer = create(volume_mounts={"/data": volume})
    sh(writer, "echo paused >/data/note")
    writer.pause()
    assert volume.read_file("/note") == "paused\n"
    with pytest.raises(VolumeException, match="not running"):
        volume.write_file("/note", "")
    sh(connect(writer.sandbox_id), "echo adopted >>/data/note")
    node.restart("KILL")
    node.error(409, "DELETE", f"/volumes/{volume.volume_id}")
    sh(writer, "echo lost >>/data/note; sync")
    host.run(f"kill -KILL {vmm(host, writer.sandbox_id)}")
    until("the loss", lambda: not node.states())

    second = node.cli("start -q --timeout 1h --volume data:/data").strip()
    sh(connect(second), "echo down >>/data/note; sync")
    with node.stopped():
        host.run(f"kill -KILL {vmm(host, second)}")

    third = create(volume_mounts={"/data": volume})
    sh(third, "echo unadopted >>/data/note; sync")
    with node.fault("fail adopt.begin"):
        node.restart("KILL")
    assert not node.states()
    assert volume.read_file("/note").split() == ["paused", "adopted", "lost", "down", "unadopted"]


@pytest.mark.ublk
def test_the_host_caches_no_drive_of_a_restored_or_a_booted_vm(host, volume):
    def direct():
        process = f"/proc/{vmm(host, sandbox.sandbox_id)}"
        script = f"cd {process}/fd; for n in *; do [ ! -b $n ] || grep ^flags ../fdinfo/$n; done"
        return [bool(int(flags, 8) & os.O_DIRECT) for flags in host.run(script).split()[1::2]]

    sandbox = create(volume_mounts={"/data": volume})
    assert direct() == [True, True]
    sandbox.pause(keep_memory=False)
    connect(sandbox.sandbox_id)
    assert direct() == [True, True]
