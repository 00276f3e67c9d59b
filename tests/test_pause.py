"""Pause and resume."""

import time
from datetime import datetime, timezone

import pytest

from lab.census import vmms
from lab.guest import (
    DiskLoad,
    Marks,
    boot_id,
    connect,
    create,
    detach,
    mark,
    marks,
    proxied,
    sh,
    start_server,
)
from lab.host import OUTSIDE
from lab.util import PATIENCE, until


def await_pause(node, sandbox):
    sandbox.set_timeout(1)
    until("the pause at expiry", lambda: node.states()[sandbox.sandbox_id] == "paused")


def test_resume_brings_everything_back(node, host):
    sandbox = create(envs={"KEPT": "yes"})
    name, path = sandbox.sandbox_id, f"/sandboxes/{sandbox.sandbox_id}"
    server, cat = start_server(node, sandbox), detach(sandbox, "exec cat", stdin=True)
    before = mark(sandbox), boot_id(sandbox)

    assert sandbox.pause()
    assert not sandbox.is_running()
    assert node.states()[name] == "paused"
    assert proxied(node, name, "/name").status_code == 502
    until("the VMM to end", lambda: not vmms(host, name))
    assert not sandbox.pause()
    node.error(409, "POST", f"{path}/fork", {})
    time.sleep(4)

    node.api("POST", f"/v2{path}/connect", {}, status=201)
    earliest = int(host.run("date +%s"))
    assert earliest - 1 <= int(sh(sandbox, "date +%s")) <= int(host.run("date +%s")) + 1
    assert (marks(sandbox), boot_id(sandbox)) == before
    assert {process.pid for process in sandbox.commands.list()} == {server, cat}
    assert proxied(node, name, "/name").text == name
    assert sh(sandbox, f"echo $KEPT; curl -sS http://{OUTSIDE}/").split() == ["yes", host.address]
    attached = sandbox.commands.connect(cat, timeout=PATIENCE)
    attached.send_stdin("still here")
    attached.close_stdin()
    assert attached.wait().stdout == "still here"


@pytest.mark.parametrize(
    "how",
    [
        pytest.param("pause", marks=pytest.mark.long("test_cold.py boots from such a pause too")),
        "expiry",
        "resume",
    ],
)
def test_keeping_only_the_disk(node, how):
    on_timeout = {"action": "pause", "mode": "filesystem"}
    sandbox = create(envs={"KEPT": "yes"}, lifecycle={"on_timeout": on_timeout})
    written, first_boot = mark(sandbox), boot_id(sandbox)
    if how == "pause":
        sandbox.pause(mode="filesystem")
    elif how == "expiry":
        await_pause(node, sandbox)
    else:
        sandbox.pause()
    mode = node.api("GET", f"/sandboxes/{sandbox.sandbox_id}")["pauseMode"]
    assert mode == ("full" if how == "resume" else "filesystem")

    connect(sandbox.sandbox_id, on_resume="reboot" if how == "resume" else "restore")
    assert marks(sandbox) == Marks(memory="", disk=written.disk)
    assert boot_id(sandbox) != first_boot
    assert sh(sandbox, "echo $KEPT") == "yes"


def test_pause_at_expiry_and_resume_on_a_request(node):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    name = sandbox.sandbox_id
    start_server(node, sandbox)
    written = mark(sandbox)
    await_pause(node, sandbox)

    assert proxied(node, name, "/files?path=mark", 49983).status_code in (401, 403)
    assert node.states()[name] == "paused", "a request without the token woke it"
    assert marks(sandbox) == written
    sandbox.pause()
    assert proxied(node, name, "/name").text == name
    assert node.states()[name] == "running"


def test_auto_resume_needs_the_memory(node):
    body = {"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}}
    assert "autoResume" in node.error(400, "POST", "/v2/sandboxes", {"templateID": "base", **body})


def test_retention_settings(node):
    sandbox = create(lifecycle={"on_timeout": "pause", "paused_retention": 3600})
    path = f"/sandboxes/{sandbox.sandbox_id}"

    def hours_left():
        left = sandbox.get_info().paused_expires_at - datetime.now(timezone.utc)
        return round(left.total_seconds() / 3600)

    sandbox.pause()
    assert hours_left() == 1
    sandbox.set_paused_retention(5 * 3600)
    assert hours_left() == 5
    node.error(400, "PUT", f"{path}/paused-retention", {"pausedRetentionSeconds": 1})
    sandbox.set_paused_retention(None)
    assert node.api("GET", path)["expiresAt"] is None
    assert sandbox.kill()
    assert node.states() == {}


@pytest.mark.testhost("it sets the host's clock")
def test_retention_runs_out(node, host):
    brief, kept = create(), create()
    brief.set_paused_retention(3600)
    brief.pause()
    kept.pause()
    node.stop()
    host.run(f"date -s @{int(time.time()) + 2 * 3600}")
    try:
        node.start()
        until("the deletion", lambda: node.states() == {kept.sandbox_id: "paused"})
    finally:
        host.run(f"date -s @{int(time.time())}")


def test_pauses_under_direct_io(scale):
    sandbox = create()
    load = DiskLoad(sandbox)
    for _ in range(scale(2, 100)):
        sandbox.pause()
        connect(sandbox.sandbox_id)
        load.await_progress()
    load.finish()
