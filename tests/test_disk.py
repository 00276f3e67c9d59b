"""The host's disk: guests that fill it, and space that they give back."""

from contextlib import contextmanager

import pytest
from e2b import BuildException, Template, Volume

from lab.guest import MIB, connect, create, detach, mark, marks, sh
from lab.host import Host
from lab.util import until

# Direct writes leave the guest's memory small, and so what is kept for pauses.
FLOOD = """
    head -c 4M <(yes) >/dev/shm/piece
    for ((at = 0; at < {mib} / 4; at++)); do
        dd if=/dev/shm/piece of={path} bs=4M seek=$at oflag=direct status=none || exit
    done
"""
APPEND = """
    for ((n = 1; ; n++)); do
        echo $n >>appended && sync appended || echo $n >>/dev/shm/failed
        echo $n >>/dev/shm/appended
        [ ! -e /dev/shm/stop ] || exit 0
        sleep 0.2
    done
"""


def used_mib(node, folder):
    return int(node.host.run(f"du -smx {node.data}/{folder} 2>/dev/null || true").split()[0])


def record(node, sandbox):
    return node.api("GET", f"/sandboxes/{sandbox.sandbox_id}/record")


def test_freed_space_goes_back_to_the_host(node, scale):
    def delete(command, folder):
        """Only one folder counts, since the node saves other things meanwhile."""
        goal = used_mib(node, folder) - mib * 0.9
        sh(sandbox, command, user="root")
        until("the space to come back", lambda: used_mib(node, folder) < goal, timeout=120)

    mib, volume = scale(40, 400), Volume.create("scratch")
    sandbox = create(volume_mounts={"/data": volume.name})
    written = mark(sandbox)
    for path in ("/plain", "/data/plain", "/sealed"):
        sh(sandbox, FLOOD.format(mib=mib, path=path) + "sync", user="root")
    delete("rm /plain; sync", "blockd")
    delete("rm /data/plain", "blockd")
    sandbox.pause()
    connect(sandbox.sandbox_id)
    delete("rm /sealed; sync", "layers")
    assert marks(sandbox) == written
    sandbox.pause()
    assert marks(connect(sandbox.sandbox_id)) == written
    sandbox.kill()
    assert Volume.destroy(volume.volume_id)


class TestOnASmallFileSystem:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def small(cls, node, host):
        node.stop()
        # Also in the test host, whose own disk has marks that its guests are too slow to reach.
        with Host.fillable(host, node.data):
            node.start()
            yield
            node.clear()
            node.stop()
        node.start()

    @contextmanager
    def leaving(self, node, mib):
        """Another program takes all but `mib` above the mark under which new work is refused."""
        metrics, filler = node.scrape(), f"{node.data}/filler"
        spare = metrics["coppice_disk_available_bytes",] - metrics["coppice_disk_reserved_bytes",]
        node.host.run(f"fallocate -l {int(spare) - mib * MIB} {filler}")
        try:
            yield filler
        finally:
            node.host.run(f"rm {filler}")

    def test_a_guest_that_fills_it_is_ended_and_its_neighbour_notices_nothing(self, node):
        hog, neighbour = create(), create()
        written, appender = mark(neighbour), detach(neighbour, APPEND)
        with self.leaving(node, 64):
            detach(hog, FLOOD.format(mib=8192, path="flood"))
            until("its writes to wait", lambda: node.scrape()["coppice_disk_waiting",])
            assert "disk" in node.error(503, "GET", "/ready")
            until("its end", lambda: hog.sandbox_id not in node.states())
            until("room", lambda: node.request("GET", "/ready").is_success)
            ended, metrics = record(node, hog), node.scrape()
            assert (ended["endReason"], ended["hostDiskFull"]) == ("lost", True)
            assert "the host's disk was nearly full" in ended["endDetail"]
            assert (ended["fault"], ended["stalledMs"] >= 4000) == ("guest", True)
            assert metrics["coppice_disk_evictions_total",] == 1
            assert metrics["coppice_lost_sandboxes_total",] == 1

        stop = f"touch /dev/shm/stop; while [ -e /proc/{appender} ]; do sleep 0.1; done"
        check = "dd if=appended iflag=direct status=none | cmp - /dev/shm/appended"
        assert (
            sh(neighbour, f"{stop}; {check} && [ ! -e /dev/shm/failed ] && echo whole") == "whole"
        )
        assert marks(neighbour) == written
        assert not record(node, neighbour)["hostDiskFull"]

    def test_new_work_is_refused_and_pauses_and_resumes_are_not(self, node):
        sandbox = create()
        with self.leaving(node, -80):
            written = mark(sandbox)
            for path, body in [
                ("/v2/sandboxes", {"templateID": "base"}),
                (f"/sandboxes/{sandbox.sandbox_id}/snapshots", {}),
                ("/v3/templates", {"name": "refused"}),
            ]:
                assert "disk is nearly full" in node.error(507, "POST", path, body)
            pull = node.try_cli("pull 127.0.0.1:1/refused --name refused")
            assert "disk is nearly full" in pull.err
            assert sandbox.pause()
            assert marks(connect(sandbox.sandbox_id)) == written

    def test_when_another_program_fills_it_writes_wait_and_none_fails(self, node, host):
        patient, killed = create(), create()
        with self.leaving(node, 0) as filler:
            host.attempt(f"cat /dev/zero >>{filler}")
            for each in (patient, killed):
                detach(each, f"sleep 1; ({FLOOD.format(mib=8, path='late')}) && sync && touch done")
            until("both to wait", lambda: node.scrape()["coppice_disk_waiting",] == 2)
            assert killed.kill()
        until("the write", lambda: patient.files.exists("done"))
        read = "dd if=late iflag=direct bs=1M status=none | cmp - <(yes | head -c 8M) && echo whole"
        assert sh(patient, read) == "whole"

    @pytest.mark.boots
    @pytest.mark.long("a guest that fills it is ended in the same way")
    def test_a_build_that_fills_it_fails_and_says_why(self, node):
        # The generic guest that a build runs in may have expired, and would not fit.
        Template.build(Template().from_template("base").run_cmd("true"), "flood")
        template = Template().from_template("base").run_cmd(FLOOD.format(mib=8192, path="~/flood"))
        with self.leaving(node, 64), pytest.raises(BuildException, match="disk was nearly full"):
            Template.build(template, "flood")
