"""Snapshots, forks and rollbacks."""

from uuid import UUID

import pytest
from e2b import Sandbox, Template

from lab.guest import (
    Marks,
    boot_id,
    create,
    detach,
    fork,
    mark,
    marks,
    proxied,
    sh,
    start_server,
)
from lab.util import PATIENCE


def listed(pager):
    return [snapshot.snapshot_id for snapshot in pager.next_items()]


def test_a_snapshot_is_a_template_that_outlives_its_source(node):
    source = create()
    first_marks, end = mark(source), source.get_info().end_at
    first = source.create_snapshot("checkpoint")
    second_marks = mark(source)
    second = source.create_snapshot()
    assert source.get_info().end_at == end
    assert any("checkpoint" in name for name in first.names)
    assert set(listed(source.list_snapshots())) == {first.snapshot_id, second.snapshot_id}
    assert listed(Sandbox.list_snapshots(name="checkpoint")) == [first.snapshot_id]
    assert listed(Sandbox.list_snapshots(name="absent")) == []
    source.kill()

    one, other = create("checkpoint"), create(first.snapshot_id)
    assert marks(one) == first_marks
    mark(one)
    assert marks(other) == first_marks
    one.kill()
    other.kill()

    assert Sandbox.delete_snapshot(first.snapshot_id)
    assert not Sandbox.delete_snapshot(first.snapshot_id)
    node.error(404, "POST", "/v2/sandboxes", {"templateID": first.snapshot_id})
    assert marks(create(second.snapshot_id)) == second_marks


@pytest.mark.long("test_guest_root.py boots such a snapshot too")
def test_a_disk_only_snapshot():
    source = create()
    written = mark(source)
    clone = create(source.create_snapshot(mode="filesystem").snapshot_id)
    assert marks(clone) == Marks(memory="", disk=written.disk)
    assert boot_id(clone) != boot_id(source)
    assert marks(source) == written


def test_fork_leaves_the_source_and_its_streams_alone(node):
    source = create()
    start_server(node, source)
    written = mark(source)
    cat = source.commands.run("exec cat", background=True, stdin=True, timeout=3 * PATIENCE)
    cat.send_stdin("before ")

    child, sibling = fork(source, 2)
    child.commands.send_stdin(cat.pid, "the child's ")
    cat.send_stdin("after")
    cat.close_stdin()
    assert cat.wait().stdout == "before after"
    assert cat.pid in [process.pid for process in sibling.commands.list()]

    assert marks(child) == written
    rewritten = mark(child)
    (grandchild,) = fork(child, 1)
    assert marks(source) == written
    source.kill()
    child.kill()
    assert (marks(sibling), marks(grandchild)) == (written, rewritten)
    for each, parent in ((sibling, source), (grandchild, child)):
        name = each.sandbox_id
        assert node.api("GET", f"/sandboxes/{name}")["parentSandboxID"] == parent.sandbox_id
        assert proxied(node, name, "/name").text == name


def test_each_child_has_its_own_identity_clock_and_randomness(node, host, scale):
    source = create()
    first_boot_id = boot_id(source)
    family = [source, create(), *fork(source, scale(2, 16))]
    tokens, randoms = set(), set()
    for each in family:
        randoms.add(each.files.read("/proc/sys/kernel/random/uuid"))
        assert each.files.read("/etc/hostname") == f"{each.sandbox_id}\n"
        tokens.add(node.api("GET", f"/sandboxes/{each.sandbox_id}")["envdAccessToken"])
        earliest = int(host.run("date +%s"))
        *names, now = sh(each, "echo $E2B_SANDBOX_ID $HOSTNAME $EPOCHSECONDS").split()
        assert names == [each.sandbox_id] * 2
        assert earliest - 1 <= int(now) <= int(host.run("date +%s")) + 1
    assert len(tokens) == len(randoms) == len(family)
    assert len({UUID(boot_id(each).strip()) for each in family}) == len(family)
    assert len({each.files.watch_dir("/tmp")._watcher_id for each in family}) == len(family)
    assert boot_id(source) == first_boot_id


# It draws once as it starts, and again whenever the pipe `ask` is opened.
DRAW = """
import os, ssl
ssl.RAND_bytes(16)
os.mkfifo("/tmp/ask")
while True:
    with open("/tmp/ask") , open("/tmp/answer", "w") as answer:
        answer.write(ssl.RAND_bytes(16).hex())
"""


@pytest.mark.boots
@pytest.mark.usefixtures("building")
def test_a_captured_openssl_draws_other_bytes_in_each_clone():
    def draw(sandbox):
        return bytes.fromhex(sh(sandbox, ": >/tmp/ask; cat /tmp/answer"))

    start = f"mkfifo /tmp/answer && exec python3 -Sc '{DRAW}'"
    template = Template().from_template("base").set_start_cmd(start, "test -p /tmp/ask")
    Template.build(template, "drawing", cpu_count=1, memory_mb=256)
    first, second = create("drawing"), create("drawing")
    assert draw(first) != draw(second)
    assert len({draw(each) for each in (first, *fork(first, 2))}) == 3


def test_rollback(node):
    sandbox = create()
    path = f"/sandboxes/{sandbox.sandbox_id}/rollback"
    written, early = mark(sandbox), detach(sandbox, "exec sleep 3600")
    snapshot = {"snapshotID": sandbox.create_snapshot().snapshot_id}
    randoms = set()
    for _ in range(2):
        mark(sandbox)
        sandbox.commands.kill(early)
        detach(sandbox, "exec sleep 3600")
        assert node.api("POST", path, snapshot)["sandboxID"] == sandbox.sandbox_id
        randoms.add(sandbox.files.read("/proc/sys/kernel/random/uuid"))
        assert marks(sandbox) == written
        assert [process.pid for process in sandbox.commands.list()] == [early]
    assert len(randoms) == 2


def test_a_refused_request_leaves_the_sandbox_running(node):
    sandbox = create()
    path = f"/sandboxes/{sandbox.sandbox_id}"
    written = mark(sandbox)
    for count in (0, 257):
        assert "count" in node.error(400, "POST", f"{path}/fork", {"count": count})
    assert "absent" in node.error(404, "POST", f"{path}/rollback", {"snapshotID": "absent"})
    assert "name" in node.error(400, "POST", f"{path}/snapshots", {"name": "not a name!"})
    assert node.states() == {sandbox.sandbox_id: "running"}
    assert marks(sandbox) == written
    sandbox.kill()
    node.error(404, "POST", f"{path}/fork", {})
