"""Warm VMs."""

from contextlib import suppress

import pytest

from lab import images
from lab.census import processes, vmms
from lab.guest import connect, create, detach, fork, mark, marks, requests_of, sh
from lab.host import OUTSIDE
from lab.memory import limited, memory
from lab.util import until


@pytest.fixture(scope="module", autouse=True)
def pool(node):
    """With one warm VM and no spare, a test knows which VMM waits and which a create gets."""
    with node.configured("--pool 1 --spares 0"):
        yield


def warm_vmm(node, template="base"):
    """Puts a template in demand, and returns the PID and command line of the waiting VMM."""
    if not memory(node)["warm"]:
        for _ in range(4):
            create(template).kill()
        until("a warm VM", lambda: memory(node)["warm"])
    lines = {pid: " ".join(argv) for pid, argv in processes(node.host).items()}
    others = ["coppice serve", "coppice blockd", "coppice spawner", *node.states()]
    (waiting,) = (it for it in lines.items() if not any(other in it[1] for other in others))
    return waiting


def take(node, template="base", **options):
    _, line = warm_vmm(node, template)
    sandbox = create(template, **options)
    assert sandbox.sandbox_id in line
    # This saves the next caller four creates, unless the host is slow and the demand has lapsed.
    with suppress(TimeoutError):
        until("the next warm VM", lambda: memory(node)["warm"], timeout=10)
    return sandbox


def test_a_warm_sandbox_is_like_any_other(node, host):
    reach = f"curl -sm 60 {OUTSIDE} || echo refused"
    first = take(node, envs={"WHO": "first"})
    closed = take(node, envs={"WHO": "second"}, allow_internet_access=False)
    assert sh(first, f"echo $WHO $E2B_SANDBOX_ID; {reach}").split() == [
        "first",
        first.sandbox_id,
        host.address,
    ]
    assert sh(closed, f"echo $WHO; {reach}").split() == ["second", "refused"]
    random = "head -c 16 /dev/urandom | cksum"
    assert sh(first, random) != sh(closed, random)
    assert abs(int(sh(first, "date +%s")) - int(host.run("date +%s"))) < 60
    # Nothing of the warming shows.
    record = node.api("GET", f"/sandboxes/{closed.sandbox_id}/record")
    assert "$WHO" in record["commands"][0]["command"]
    assert set(node.states()) == {first.sandbox_id, closed.sandbox_id}

    written = mark(first)
    assert marks(*fork(first, 1)) == written
    first.pause()
    assert marks(connect(first.sandbox_id)) == written


def test_warm_vms_that_trust_the_gateway_serve_only_sandboxes_that_pass_it(node):
    node.restart()
    for _ in range(4):
        create(metadata={"coppice.record": "warming"}).kill()
    until("a warm VM", lambda: memory(node)["warm"])
    _, line = warm_vmm(node)
    plain, recorder = create(), create(metadata={"coppice.record": "warm"})
    assert recorder.sandbox_id in line
    has_ca = "ls /usr/local/share/ca-certificates"
    assert [sh(it, has_ca) for it in (plain, recorder)] == ["", "coppice-egress.crt"]
    sh(recorder, f"curl -sf {OUTSIDE}")
    assert [it["outcome"] for it in requests_of(node, recorder)] == ["live"]
    recorder.kill()
    assert [OUTSIDE in node.cli(f"recording inspect {it}") for it in ("warming", "warm")] == [
        False,
        True,
    ]
    node.cli("recording rm warming warm")
    node.restart()


def test_a_warm_vm_that_has_died_costs_no_create(node, host):
    pid, _ = warm_vmm(node)
    host.run(f"kill -KILL {pid}")
    assert sh(create(), "echo alive") == "alive"


def test_a_restart_keeps_sandboxes_and_no_warm_vm(node, host):
    sandbox = take(node)
    written = mark(sandbox)
    pid, _ = warm_vmm(node)
    node.restart("KILL")
    until("the warm VM to end", lambda: not host.alive(pid))
    assert list(node.states()) == [sandbox.sandbox_id]
    assert marks(connect(sandbox.sandbox_id)) == written
    pid, _ = warm_vmm(node)
    with node.stopped():
        assert not host.alive(pid)
        assert vmms(host, sandbox.sandbox_id)


def test_the_pool_gives_way_to_the_governor(node, host):
    sandbox = take(node)
    pid, _ = warm_vmm(node)
    with limited(node, sandbox, 170):
        until("the warm VM to end", lambda: not host.alive(pid))
        assert memory(node)["warm"] == 0
    until("the pool to fill again", lambda: memory(node)["warm"])


def test_a_snapshot_gets_warm_vms_unless_it_has_processes(node):
    node.restart()
    source = create()
    written = mark(source)
    sh(source, "echo 'echo read >>~/profiles' >>~/.profile")
    resting = source.create_snapshot().snapshot_id
    detach(source, "sleep 1000")
    working = source.create_snapshot().snapshot_id
    source.kill()
    for _ in range(4):
        create(working).kill()
    refused = f"grep 'its snapshot has processes' {node.log}"
    until("the pool to give up", lambda: node.host.attempt(refused).out)
    assert not memory(node)["warm"]

    sandbox = take(node, resting)
    # Warming it has read no profile.
    assert sh(sandbox, "cat profiles") == "read"
    assert marks(sandbox) == written
    sandbox.pause()
    assert marks(connect(sandbox.sandbox_id)) == written


@pytest.mark.usefixtures("building", "registry")
def test_one_warm_vm_serves_any_image(node, host):
    def start(image, mib):
        fields = {"image": image, "diskSizeMB": mib}
        return connect(node.api("POST", "/sandboxes-cold", fields, status=201)["sandboxID"])

    node.restart()
    common, rare = (
        images.publish(host, name, images.busybox_layer({"name": name.encode()}))
        for name in ("common", "rare")
    )
    for _ in range(4):
        start(common, 5000).kill()
    until("a warm VM", lambda: memory(node)["warm"])
    _, line = warm_vmm(node)
    sandbox = start(rare, 300)
    assert sandbox.sandbox_id in line
    # Its device is larger than its disk, and must still hold no more.
    script = """
        cat /name; echo; df -m / | awk 'END { print int($4 / 300) }'
        echo | dd of=/dev/vda bs=1M seek=1000 conv=sync oflag=direct 2>/dev/null || echo refused
    """
    assert sh(sandbox, script, user="root").split() == ["rare", "1", "refused"]
    sandbox.files.write("own", "kept")
    for keep_memory in (True, False):
        sandbox.pause(keep_memory=keep_memory)
        assert sh(connect(sandbox.sandbox_id), "cat own /name") == "keptrare"


@pytest.mark.boots
@pytest.mark.usefixtures("building")
def test_a_removed_template_takes_its_warm_vms_along(node, tmp_path):
    node.restart()
    (tmp_path / "Dockerfile").write_text("FROM base\nENV BUILT=yes\n")
    node.cli(f"build {tmp_path} --name pooled")
    assert sh(take(node, "pooled"), "echo $BUILT") == "yes"
    pid, _ = warm_vmm(node, "pooled")
    node.clear()
    node.api("DELETE", "/templates/pooled", status=204)
    until("the warm VM to end", lambda: not node.host.alive(pid))
