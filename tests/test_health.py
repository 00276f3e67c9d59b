"""Guests that crash or fall silent, and what their records say of that."""

import pytest
from e2b import TimeoutException

from lab.census import vmm
from lab.guest import create, detach, mark, marks, sh
from lab.util import until

# Timer interrupts that land inside the kernel's allocator.
FAST_TIMER = """exec python3 -S -c '
import os, signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
while True:
    [os.close(end) for end in os.pipe()]
'"""


@pytest.mark.long("it waits for a guest to count as silent")
def test_a_silent_guest_is_not_listed_as_healthy(node, host):
    def listed():
        return node.listing("/v2/sandboxes")[0].get("unresponsiveSince")

    sandbox = create()
    written, path = mark(sandbox), f"/sandboxes/{sandbox.sandbox_id}"
    pid = vmm(host, sandbox.sandbox_id)
    assert listed() is None
    host.run(f"kill -STOP {pid}")
    until("the silence to be noticed", listed)
    assert node.api("GET", f"{path}/record")["unresponsive"]
    with pytest.raises(TimeoutException, match="envd has not answered"):
        sh(sandbox, "true")

    host.run(f"kill -CONT {pid}")
    assert marks(sandbox) == written
    until("its recovery to be noticed", lambda: not listed())
    assert not node.api("GET", f"{path}/record")["unresponsive"]


def test_a_panic_during_a_start_leaves_a_record(node):
    source = create()
    # A new host name is the first that a guest sees of its start.
    trap = f"""
        while read -r name </proc/sys/kernel/hostname; [ $name = {source.sandbox_id} ]; do :; done
        echo c >/proc/sysrq-trigger
    """
    pid = detach(source, trap, user="root")
    sh(source, f"renice -n -20 -p {pid}", user="root")
    snapshot = source.create_snapshot().snapshot_id
    source.kill()

    node.request("POST", "/v2/sandboxes", {"templateID": snapshot, "metadata": {"fate": "panic"}})
    (record,) = until("a record", lambda: node.api("GET", "/records?metadata=fate=panic"))
    path = f"/sandboxes/{record['sandboxID']}/record"
    assert until("its end", lambda: node.api("GET", path)["endReason"]) == "lost"
    assert "Kernel panic" in node.api("GET", path)["endDetail"]


def test_a_failed_start_leaves_a_record(node):
    paused = create()
    paused.pause()
    # A restart empties the pool, whose warm VMs are past that step.
    node.restart()
    with node.fault("fail start.envd"):
        node.error(500, "POST", "/v2/sandboxes", {"templateID": "base", "metadata": {"x": "y"}})
        node.error(500, "POST", f"/sandboxes/{paused.sandbox_id}/connect", {})
    (record,) = node.api("GET", "/records?metadata=x=y")
    assert (record["endReason"], "injected fault" in record["endDetail"]) == ("lost", True)
    assert "its VM failed" in node.cli(f"logs {paused.sandbox_id}")


def test_restores_under_a_fast_timer_do_not_panic(node, host, scale):
    source = create()
    if host.engine == "qemu":
        assert "cx16" not in source.files.read("/proc/cpuinfo"), "QEMU emulates that wrongly"
    detach(source, FAST_TIMER)
    until("the timer", lambda: "python3" in sh(source, "cat /proc/*/comm; sleep 1"))
    snapshot = source.create_snapshot().snapshot_id
    source.kill()
    for _ in range(scale(2, 500 if host.engine == "qemu" else 20)):
        clone = create(snapshot)
        assert sh(clone, "echo alive") == "alive"
        assert clone.kill()
        logs = node.api("GET", f"/v2/sandboxes/{clone.sandbox_id}/logs?level=error")
        assert logs == {"logs": []}
