"""Sandboxes that sleep while the API shows them as running."""

import http.client
import random
import time

import pytest
from e2b import Volume

from lab.census import no_leaks, vmms
from lab.guest import boot_id, connect, create, detach, fork, mark, marks, route, sh
from lab.memory import events, memory
from lab.util import PATIENCE, until


@pytest.fixture(scope="module", autouse=True)
def eager(node):
    with node.configured("--hibernate always --hibernate-after 1"):
        yield


def sleeps(node, sandbox):
    def is_asleep():
        steps = [kind for kind in events(node, sandbox) if kind in ("hibernated", "woken")]
        return steps[-1:] == ["hibernated"] and not vmms(node.host, sandbox.sandbox_id)

    until("the sandbox to hibernate", is_asleep)


def test_the_next_request_wakes_it_on_the_same_connection(node, host):
    sandbox = create()
    name, before, booted = sandbox.sandbox_id, mark(sandbox), boot_id(sandbox)
    client = http.client.HTTPConnection(host.address, node.port, timeout=PATIENCE)

    def health():
        client.request("GET", "/health", headers=route(name, 49983))
        with client.getresponse() as answer:
            return answer.status, client.sock.getsockname()

    first = health()
    sleeps(node, sandbox)
    sandbox.set_timeout(7200)
    sandbox.get_metrics()
    node.api("POST", f"/sandboxes/{name}/connect", {"timeout": 60}, status=200)
    assert (node.states(), vmms(host, name)) == ({name: "running"}, [])
    assert memory(node)["hibernated"] == 1
    assert health() == first

    sleeps(node, sandbox)
    node.restart("KILL")
    assert node.states() == {name: "running"}
    earliest = int(host.run("date +%s"))
    assert earliest - 2 <= int(sh(sandbox, "date +%s")) <= int(host.run("date +%s"))
    assert (marks(sandbox), boot_id(sandbox)) == (before, booted)


def test_nothing_that_could_be_waiting_hibernates(node):
    command, job, watched, idle = (create() for _ in range(4))
    detach(command, "sleep 3600")
    sh(job, "setsid sleep 3600 >/dev/null 2>&1 &")
    headers = {**route(watched.sandbox_id, 49983), "X-Access-Token": watched._envd_access_token}
    body = b'{"path": "/tmp"}'
    with node.http.stream(
        "POST",
        f"{node.url}/filesystem.Filesystem/WatchDir",
        headers={**headers, "Content-Type": "application/connect+json"},
        content=len(body).to_bytes(5) + body,
    ) as stream:
        seen = [events(node, each).count("hibernated") for each in (command, job, watched)]
        for _ in range(3):
            sh(idle, "true")
            sleeps(node, idle)
        assert [events(node, each).count("hibernated") for each in (command, job, watched)] == seen
        watched.files.write("/tmp/late", "")
        assert any(b"late" in chunk for chunk in stream.iter_bytes())
    sh(job, "pkill sleep")
    sleeps(node, job)


def test_every_operation_works_on_a_sleeper(node):
    with no_leaks(node):
        sandbox = create()
        name, before = sandbox.sandbox_id, mark(sandbox)
        sleeps(node, sandbox)
        assert marks(*fork(sandbox, 1)) == before
        sleeps(node, sandbox)
        sandbox.pause()
        assert node.states()[name] == "paused"
        assert marks(connect(name)) == before

        sleeps(node, sandbox)
        sandbox.set_timeout(1)
        until("it to expire in its sleep", lambda: name not in node.states())


def test_a_sleeping_writer_still_serves_its_volume(node):
    volume = Volume.create("sleepy")
    writer = create(volume_mounts={"/data": volume})
    sh(writer, "echo guest >/data/a", user="root")
    sleeps(node, writer)
    volume.write_file("/b", "api\n")
    assert sh(writer, "cat /data/b") == "api"
    sleeps(node, writer)
    writer.kill()
    assert volume.read_file("/a") == "guest\n"
    assert Volume.destroy(volume.volume_id)


def test_requests_that_race_with_hibernation_all_succeed(node, scale, pytestconfig):
    chance, sandbox = random.Random(pytestconfig.getoption("seed")), create()
    count = 0
    while events(node, sandbox).count("hibernated") < scale(2, 100):
        time.sleep(chance.uniform(0.8, 3.5))
        count += 1
        assert sh(sandbox, "echo >>/dev/shm/count; wc -l </dev/shm/count") == str(count)
