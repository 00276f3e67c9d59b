"""The death of the server, the block daemon, a VMM, a guest kernel and the host."""

import time

import pytest
from e2b import CommandExitException

from lab import outside
from lab.census import block_daemon, matching, no_leaks, vmm, vmms
from lab.guest import DiskLoad, connect, create, detach, mark, marks, sh
from lab.util import PATIENCE, until


def await_loss(node, sandbox):
    name = sandbox.sandbox_id
    until("the loss to be noticed", lambda: name not in node.states())
    assert "lost" in node.error(404, "GET", f"/sandboxes/{name}")
    assert not sandbox.is_running()
    until("the VMM to end", lambda: not vmms(node.host, name))


def test_a_restarted_server_adopts_everything(node, host, scale):
    with no_leaks(node):
        sandboxes = [create(metadata={"n": str(n)}) for n in range(scale(3, 11))]
        written = [mark(each) for each in sandboxes]
        paused, *running = sandboxes
        paused.pause()

        def seen():
            return node.listing("/v2/sandboxes"), [vmm(host, each.sandbox_id) for each in running]

        before = seen()
        node.restart("KILL")
        assert seen() == before
        # An upgrade: the running processes keep a binary that no longer has a name.
        host.run(f"cp {host.coppice} {host.coppice}.new && mv {host.coppice}.new {host.coppice}")
        node.restart("TERM")
        assert seen() == before

        running[0].pause()
        for each, expected in zip(sandboxes, written, strict=True):
            connect(each.sandbox_id)
            assert marks(each) == expected
            assert sh(each, f"curl -sS http://{outside.NAME}/") == host.address


def test_what_happened_while_the_server_was_down(node, host):
    working, dying, expiring = create(), create(), create()
    command = "read -r; echo finished; exit 5"
    handle = working.commands.run(command, background=True, stdin=True, timeout=3 * PATIENCE)
    pid = vmm(host, dying.sandbox_id)
    expiring.set_timeout(3)
    node.stop("KILL")
    host.run(f"kill -KILL {pid}; sleep 3")
    node.start()

    await_loss(node, dying)
    until("the expiry", lambda: expiring.sandbox_id not in node.states())
    with pytest.raises(Exception) as cut:  # noqa: PT011 - the SDK passes on its transport's error
        handle.wait()
    assert not isinstance(cut.value, CommandExitException)
    working.commands.send_stdin(handle.pid, "\n")
    with pytest.raises(CommandExitException) as result:
        working.commands.connect(handle.pid, timeout=PATIENCE).wait()
    assert (result.value.exit_code, result.value.stdout) == (5, "finished\n")


def test_a_dead_vmm_and_a_guest_panic_are_reported(node, host):
    with no_leaks(node):
        killed, panicking, neighbour = create(), create(), create()
        host.run(f"kill -KILL {vmm(host, killed.sandbox_id)}")
        await_loss(node, killed)
        detach(panicking, "sleep 2; echo c >/proc/sysrq-trigger", user="root")
        await_loss(node, panicking)
        assert sh(neighbour, "echo unharmed") == "unharmed"


@pytest.mark.long("it waits out two limits of 45 s")
def test_a_guest_that_stopped_answering_can_be_booted_from_its_disk(node):
    sandbox = create()
    written = mark(sandbox)
    sh(sandbox, "sync")
    detach(sandbox, "sleep 1; /.coppice/bin/rmmod virtio_net", user="root")
    time.sleep(5)
    path = f"/sandboxes/{sandbox.sandbox_id}"
    children = node.api("POST", f"{path}/fork", {"count": 2}, status=201)
    assert [child["error"]["code"] for child in children] == [409, 409]
    sandbox.pause()
    assert "may lack files" in node.cli(f"logs {sandbox.sandbox_id}")
    refusal = node.api("POST", f"{path}/connect", {}, status=409)
    assert refusal["error_code"] == "sandbox_snapshot_guest_agent_unresponsive"
    node.api("POST", f"{path}/connect", {"memory": False}, status=201)
    assert marks(sandbox).disk == written.disk


def test_the_block_worker_dies_under_io(host, scale):
    sandbox = create()
    written = mark(sandbox)
    # After a resume the marks are in a memory view, and are first read through a later worker.
    sandbox.pause()
    connect(sandbox.sandbox_id)
    load = DiskLoad(sandbox)
    for _ in range(scale(2, 30)):
        _, worker = block_daemon(host)
        host.run(f"kill -KILL {worker}")
        load.await_progress()
    load.finish()
    assert marks(sandbox) == written
    sandbox.pause()
    connect(sandbox.sandbox_id)
    assert marks(sandbox) == written


def test_the_whole_block_daemon_dies(node, host):
    """Nothing touches the running sandbox, so the node has to notice by itself."""
    running, paused = create(), create()
    written = mark(paused)
    paused.pause()
    # Stopped first, or one could restart the other between the two signals.
    host.run("kill -STOP {0} {1}; kill -KILL {0} {1}".format(*block_daemon(host)))
    await_loss(node, running)
    assert marks(connect(paused.sandbox_id)) == written
    assert sh(create(), "echo new") == "new"


@pytest.mark.testhost("it cuts the host's power")
def test_a_power_cut_keeps_what_was_acknowledged(node, host, scale):
    for _ in range(scale(1, 10)):
        source, paused = create(), create()
        in_snapshot, in_pause = mark(source), mark(paused)
        snapshot = source.create_snapshot().snapshot_id
        paused.pause()
        node.power_cut()

        assert node.states() == {paused.sandbox_id: "paused"}
        assert "lost" in node.error(404, "GET", f"/sandboxes/{source.sandbox_id}")
        assert marks(connect(paused.sandbox_id)) == in_pause
        assert marks(create(snapshot)) == in_snapshot
        node.clear()


def test_the_spawner_is_killed(node, host):
    earlier = create()
    (spawner,) = matching(host, "coppice spawner")
    host.run(f"kill -KILL {spawner}")
    until("the spawner to end", lambda: not host.alive(spawner))
    # A create that takes a warm VM starts no VMM.
    while not matching(host, "coppice spawner"):
        assert sh(create(), "echo alive") == "alive"
    assert sh(earlier, "echo alive") == "alive"
    with node.stopped():
        assert not matching(host, "coppice spawner")
