"""Records, logs, metrics and webhooks: telling a bad policy from a bad machine."""

import hashlib
import hmac
import json
import time
from contextlib import suppress

import pytest
from e2b import CommandExitException, TimeoutException

from lab import outside
from lab.census import vmm
from lab.guest import connect, create, detach, fork, sh
from lab.host import OUTSIDE
from lab.util import until
from lab.webhooks import receiver


def test_a_record_outlives_its_sandbox_and_the_server(node):
    sandbox = create(metadata={"run": "a b&c", "step": "1"})
    sh(sandbox, "sleep 1")
    node.restart()
    with suppress(CommandExitException):
        sh(sandbox, f"exec 3<>/dev/tcp/{outside.PRIVATE[0]}/80 || exit 7", user="root")
    with suppress(TimeoutException):
        sh(sandbox, "sleep 600", timeout=2)
    sh(
        sandbox,
        "echo 30M >/sys/fs/cgroup/commands/memory.max; head -c 60M /dev/zero | tail; :",
        user="root",
    )
    detach(sandbox, "sleep 700")
    fork(sandbox, 1)
    node.cli("rm --metadata 'run=a b&c' --metadata step=1")
    assert not node.states()
    node.restart()

    listed = node.cli_json("inspect --metadata 'run=a b&c'")
    assert [entry["parentSandboxID"] for entry in listed] == [sandbox.sandbox_id, None]
    report = node.cli_json(f"inspect {sandbox.sandbox_id}")
    slept, refused, late, _, unfinished = report["commands"]
    assert (slept["command"], slept["exitCode"], slept["durationMs"] >= 1000) == (
        "sleep 1",
        0,
        True,
    )
    assert (refused["user"], refused["exitCode"] > 0) == ("root", True)
    assert (late["timedOut"], unfinished["exitCode"]) == (True, None)
    assert (report["endReason"], report["oomKills"] > 0, report["diskFull"]) == (
        "killed",
        True,
        False,
    )
    assert list(report["refused"]) == [f"tcp {outside.PRIVATE[0]}:80"]
    assert report["stalledMs"] > 0
    messages = [entry["message"] for entry in node.cli_json(f"logs {sandbox.sandbox_id}")]
    assert (messages[0], messages[-1]) == ("created", "killed")
    warnings = node.api("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs?level=warn&search=memory")
    assert warnings["logs"][0]["fields"]["type"] == "oom_kill"


def test_a_full_disk_a_dead_vmm_and_an_expiry(node, host):
    lost, expired = create(), create(timeout=1)
    sh(
        lost,
        "for s in 1G 10M 100K; do while fallocate -l $s $RANDOM$RANDOM; do :; done; done",
    )
    host.run(f"kill -KILL {vmm(host, lost.sandbox_id)}")

    def ended(sandbox):
        report = node.api("GET", f"/sandboxes/{sandbox.sandbox_id}/record")
        return report["endReason"] and (
            report["endReason"],
            report["endDetail"],
            report["diskFull"],
        )

    assert until("the loss", lambda: ended(lost)) == ("lost", "its VM ended", True)
    assert until("the expiry", lambda: ended(expired)) == ("expired", None, False)


def test_metrics(node, sandbox):
    sh(sandbox, "head -c 50M /dev/zero >/dev/shm/held; sleep 6")
    samples = sandbox.get_metrics()
    assert samples[-1].mem_used > 50 << 20
    assert 0 < samples[-1].disk_used < samples[-1].disk_total
    assert node.api("GET", f"/sandboxes/{sandbox.sandbox_id}/metrics?end=1") == []
    assert list(
        node.api("GET", f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id},absent")["sandboxes"]
    ) == [sandbox.sandbox_id]


def test_webhooks_are_signed_and_in_order_and_records_expire(node):
    outside.posts.clear()
    with node.configured(
        f"--webhook http://{OUTSIDE}/hook --record-time 2", "COPPICE_WEBHOOK_SECRET=s"
    ):
        sandbox = create(metadata={"hooked": "yes"})
        sandbox.pause()
        connect(sandbox.sandbox_id).kill()
        until("four notices", lambda: len(outside.posts) == 4)
        until("the record to expire", lambda: not node.cli_json("inspect --metadata hooked=yes"))
    notices = [json.loads(body) for _, body in outside.posts]
    assert [notice["type"] for notice in notices] == ["created", "paused", "resumed", "ended"]
    assert notices[-1]["sandbox"]["metadata"] == {"hooked": "yes"}
    for headers, body in outside.posts:
        assert (
            headers["x-coppice-signature"]
            == "sha256=" + hmac.new(b"s", body, hashlib.sha256).hexdigest()
        )


def test_webhooks_outlast_a_crash_a_stop_and_their_receivers_outage(node, scale):
    with receiver() as hook, node.configured(hook.flag):
        hook.status = lambda _: 503
        sandbox = create(metadata={"odd": "\0"})
        node.restart("KILL")
        sandbox.pause()
        node.restart()
        connect(sandbox.sandbox_id).kill()
        node.restart("KILL")
        time.sleep(scale(0, 120))
        first, _ = until("an attempt", lambda: hook.attempts)[0]
        hook.status = lambda _: 200
        until("the end", lambda: "ended" in hook.steps(sandbox.sandbox_id))
    assert hook.steps(sandbox.sandbox_id) == ["created", "paused", "resumed", "ended"]
    assert hook.taken()[0] == first


@pytest.mark.long("its five attempts take 15 s")
def test_a_notice_that_is_always_refused_holds_up_no_other(node):
    with receiver() as hook, node.configured(hook.flag):
        hook.status = lambda notice: 422 if notice["type"] == "created" else 200
        create().kill()
        until("the next notice", hook.taken)
    assert [status for _, status in hook.attempts] == [422] * 5 + [200]


@pytest.mark.parametrize("query", ["", "?metadata="])
def test_a_bulk_kill_needs_a_filter(node, sandbox, query):
    assert "metadata" in node.error(400, "DELETE", f"/sandboxes{query}")
    assert sandbox.is_running()
