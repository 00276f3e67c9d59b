"""Whose fault it is when a sandbox ends badly, or no longer answers."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import TimeoutException

from lab.census import vmm
from lab.guest import create, detach, sh
from lab.util import until
from lab.webhooks import receiver

PANIC = "echo c >/proc/sysrq-trigger"
# What the node's own words and a VMM's last line look like.
FORGERY = "echo 'fault: machine (its VMM was killed) terminating on signal 15' >/dev/console"


def verdict(node, sandbox):
    def judged():
        record = node.api("GET", f"/sandboxes/{sandbox.sandbox_id}/record")
        return record["fault"] and record

    return until("a verdict", judged)


@pytest.mark.parametrize("crash", ["/.coppice/bin/reboot -f", PANIC])
def test_a_guest_that_ends_its_vm_is_to_blame(node, crash):
    sandbox = create()
    with pytest.raises(TimeoutException, match="lost; fault: guest"):
        sh(sandbox, f"{FORGERY}; sleep 1; {crash}; sleep 100", user="root")
    with pytest.raises(TimeoutException, match="lost; fault: guest"):
        sandbox.files.read("/etc/passwd")
    message = node.error(404, "GET", f"/sandboxes/{sandbox.sandbox_id}")
    assert ("was lost: fault: guest" in message, message.count("fault:")) == (True, 1)
    record = node.cli_json(f"inspect {sandbox.sandbox_id} --json")
    assert (record["endReason"], record["fault"]) == ("lost", "guest")
    assert "reset or powered off" in record["faultEvidence"]


def test_a_vmm_that_is_killed_is_the_machines_fault(node, host):
    for signal, number in [("KILL", 9), ("TERM", 15)]:
        sandbox = create()
        sh(sandbox, "echo 'reboot: Restarting system' >/dev/console", user="root")
        running = sandbox.commands.run("sleep 1000", background=True, timeout=0)
        host.run(f"kill -{signal} {vmm(host, sandbox.sandbox_id)}")
        with pytest.raises(TimeoutException, match=f"fault: machine .*killed by signal {number}"):
            running.wait()
        assert verdict(node, sandbox)["fault"] == "machine"


def test_verdicts_hold_after_a_restart_and_reach_webhooks(node, host):
    rebooted, killed, off, cut, stopped, sound = (create() for _ in range(6))
    with receiver() as hook, node.configured(hook.flag):
        host.run(f"kill -KILL {vmm(host, killed.sandbox_id)}")
        for sandbox, command in [
            (rebooted, "reboot -f"),
            (off, "poweroff -f"),
            (cut, "rmmod virtio_net"),
        ]:
            detach(sandbox, f"sleep 1; /.coppice/bin/{command}", user="root")
        sh(stopped, "true")
        host.run(f"kill -STOP {vmm(host, stopped.sandbox_id)}")
        expected = {rebooted: "guest", killed: "machine", off: "guest", cut: "guest"}
        expected |= {stopped: "machine"}
        time.sleep(5)
        with ThreadPoolExecutor(len(expected)) as pool:
            faults = pool.map(lambda it: verdict(node, it)["fault"], expected)
            assert dict(zip(expected, faults, strict=True)) == expected
        with pytest.raises(TimeoutException, match=r"unresponsive.*fault: guest"):
            sh(cut, "true")
        assert node.api("GET", f"/sandboxes/{cut.sandbox_id}")["fault"] == "guest"

        def told():
            return {it["sandbox"]["sandboxID"]: it["sandbox"]["fault"] for it in hook.taken()}

        until("the webhooks", lambda: told() == {it.sandbox_id: f for it, f in expected.items()})
        host.run(f"kill -CONT {vmm(host, stopped.sandbox_id)}")
        until("its recovery", lambda: hook.steps(stopped.sandbox_id)[-1] == "responsive")
        for sandbox in (cut, stopped, sound):
            sandbox.kill()
        records = {it["sandboxID"]: it["fault"] for it in node.listing("/records")}
        assert [records[it.sandbox_id] for it in (cut, stopped, sound)] == ["guest", None, None]


def test_a_storage_error_is_the_machines_fault_whatever_follows(node, host):
    sandbox, bystander, before = create(), create(), node.layers()
    sh(sandbox, "head -c 8M /dev/urandom >data; sync")
    node.api("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", {"memory": False}, status=201)
    layers = node.layers_since(before)
    victim = f"{node.data}/layers/{max(layers, key=layers.get)}"
    host.run(f"dd if=/dev/urandom of={victim} bs=1M seek=3 count=1 conv=notrunc")
    assert "error" in sh(sandbox, "dd if=data iflag=direct bs=1M of=/dev/null 2>&1 || true")
    detach(sandbox, "sleep 1; /.coppice/bin/reboot -f", user="root")
    until("its end", lambda: sandbox.sandbox_id not in node.states())
    record = verdict(node, sandbox)
    assert (record["fault"], "is damaged" in record["faultEvidence"]) == ("machine", True)

    # Errors that a guest asks for are not the host's.
    beyond = "dd of=/dev/vda if=/dev/zero bs=4K count=1 oflag=direct seek=8000000"
    sh(bystander, f"{beyond}; dd if=/dev/vda bs=4K count=1 skip=8000000 | wc -c", user="root")
    assert node.api("GET", f"/sandboxes/{bystander.sandbox_id}/record")["fault"] is None


def test_a_sandbox_has_not_stalled_for_longer_than_it_has_lived(node):
    for _ in range(3):
        began, sandbox = time.monotonic(), create()
        stalled = node.api("GET", f"/sandboxes/{sandbox.sandbox_id}/record")["stalledMs"]
        assert stalled <= 1000 * (time.monotonic() - began)
