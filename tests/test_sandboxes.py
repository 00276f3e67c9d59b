"""Create, list, time limits and kill."""

import asyncio
import re
from datetime import datetime, timedelta

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    Sandbox,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from lab.census import vmms
from lab.guest import MIB, create, mounted_at, proxied, sh
from lab.util import PATIENCE, until


def lifetime(info):
    start, end = (datetime.fromisoformat(info[key][:19]) for key in ("startedAt", "endAt"))
    return (end - start).total_seconds()


@pytest.mark.parametrize(("prefix", "default_timeout"), [("/v2", 300), ("", 15)])
def test_create_and_connect_routes(node, prefix, default_timeout):
    made = node.api("POST", f"{prefix}/sandboxes", {"templateID": "base"}, status=201)
    path = f"/sandboxes/{made['sandboxID']}"
    info = node.api("GET", path)
    again = node.api("POST", f"{prefix}{path}/connect", {"timeout": 600})
    assert re.fullmatch("[a-z0-9]+", made["sandboxID"])
    assert (info["state"], info["alias"]) == ("running", "base")
    assert lifetime(info) == pytest.approx(default_timeout, abs=1)
    assert again["envdAccessToken"] == made["envdAccessToken"]
    assert proxied(node, made["sandboxID"], "/health", 49983).is_success


def test_default_size(host, sandbox):
    cpus = 1 if host.engine == "firecracker" else 2
    info = sandbox.get_info()
    assert (info.cpu_count, info.memory_mb) == (cpus, 1024)
    seen = sh(sandbox, "nproc; free -m | awk '/Mem/ {print $2}'; df -m --output=avail / | tail -1")
    seen_cpus, memory, free_disk = map(int, seen.split())
    assert seen_cpus == cpus
    assert 900 < memory <= 1024
    assert 19 * 1024 < free_disk < 22 * 1024


def test_the_disk_is_sparse(node):
    assert sum(node.layers().values()) < 4096 * MIB


def test_create_restores_and_never_boots(sandbox):
    other = create()
    assert mounted_at(other) == mounted_at(sandbox)
    other.files.write("mine", "x")
    assert not sandbox.files.exists("mine")


def test_list_filters_and_pages(node):
    made = [create(metadata={"run": "list", "a b": f"c&d={n}"}) for n in range(3)]
    ids = [each.sandbox_id for each in made]
    made[1].pause()

    def pages(limit=None, order=None, **query):
        query.setdefault("metadata", {"run": "list"})
        pager = Sandbox.list(SandboxQuery(**query), limit=limit, order=order)
        found = []
        while pager.has_next:
            found.append([ids.index(info.sandbox_id) for info in pager.next_items()])
        return found

    assert pages() == [[2, 1, 0]]
    assert pages(limit=2) == [[2, 1], [0]]
    assert pages(limit=1, order="asc") == [[0], [1], [2]]
    assert pages(state=[SandboxState.PAUSED]) == [[1]]
    assert pages(state=[SandboxState.RUNNING]) == [[2, 0]]
    assert pages(metadata={"run": "list", "a b": "c&d=2"}) == [[2]]
    assert pages(metadata={"run": "other"}) == [[]]
    assert pages(started_after=made[1].get_info().started_at) == [[2, 1]]
    assert pages(template="base") == [[2, 1, 0]]
    assert pages(template="absent") == [[]]


def test_timeout_sets_the_end_and_connect_only_extends_it():
    sandbox = create(timeout=3000)
    first = sandbox.get_info().end_at
    sandbox.connect(timeout=600)
    assert sandbox.get_info().end_at == first
    sandbox.connect(timeout=6000)
    assert sandbox.get_info().end_at >= first + timedelta(seconds=3000)
    sandbox.set_timeout(600)
    assert sandbox.get_info().end_at < first


def test_expiry(node, host):
    sandbox = create(timeout=2)
    until("expiry", lambda: sandbox.sandbox_id not in node.states())
    assert not sandbox.is_running()
    until("the VMM to end", lambda: not vmms(host, sandbox.sandbox_id))


def test_kill(node):
    sandbox = create()
    running = sandbox.commands.run("sleep 600", background=True, timeout=PATIENCE)
    assert sandbox.kill()
    assert sandbox.sandbox_id not in node.states()
    with pytest.raises(TimeoutException, match="killed or reached its end of life"):
        running.wait()
    assert not sandbox.kill()
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()
    assert proxied(node, sandbox.sandbox_id, "/").json() == {
        "code": 502,
        "message": "The sandbox was not found",
        "sandboxId": sandbox.sandbox_id,
    }


def test_async_sdk_with_concurrent_sandboxes():
    async def episode():
        sandbox = await AsyncSandbox.create(request_timeout=PATIENCE)
        events = asyncio.Queue()
        watch = await sandbox.files.watch_dir("/home/user", events.put_nowait, timeout=PATIENCE)
        result = await sandbox.commands.run("echo $E2B_SANDBOX_ID | tee id", timeout=PATIENCE)
        assert result.stdout.strip() == sandbox.sandbox_id
        assert (await asyncio.wait_for(events.get(), PATIENCE)).name == "id"
        await watch.stop()
        assert await sandbox.kill()

    async def episodes():
        await asyncio.gather(*(episode() for _ in range(3)))

    asyncio.run(episodes())


def test_the_api_needs_its_key(node):
    assert node.http.get(f"{node.url}/health").is_success
    for path in ("/v2/sandboxes", "/v2/templates", "/snapshots", "/node"):
        assert node.http.get(node.url + path).json()["code"] == 401
    assert node.http.post(f"{node.url}/node/drain").status_code == 401
    with pytest.raises(AuthenticationException):
        create(api_key="e2b_" + "0" * 40)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("network", {"egressProxy": {"address": "203.0.113.1"}}),
        ("network", {"rules": {"a.test": [{"transform": {"headers": {"Host": "b"}}}]}}),
        ("volumeMounts", [{"name": "data"}]),
        ("iam", {"tokens": {"a": {}}}),
        ("cpuCount", 0),
        ("memoryMB", 1_000_000_000),
        ("noSuchField", 1),
        ("timeout", -1),
        ("metadata", ["not", "a", "map"]),
        ("pausedRetentionSeconds", 1),
    ],
)
def test_a_bad_create_names_the_field(node, field, value):
    before = node.states()
    assert field in node.error(400, "POST", "/v2/sandboxes", {"templateID": "base", field: value})
    assert node.states() == before


def test_other_bad_requests(node, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert "absent" in node.error(404, "POST", "/v2/sandboxes", {"templateID": "absent"})
    assert "templateID" in node.error(400, "POST", "/v2/sandboxes", {})
    assert node.request("POST", "/v2/sandboxes", content="{not json").json()["code"] == 400
    assert "extra" in node.error(400, "POST", f"{path}/timeout", {"timeout": 5, "extra": 1})
    for query in ("state=asleep", "limit=x", "nextToken=x", "order=up", "startedAfter=noon"):
        node.error(400, "GET", f"/v2/sandboxes?{query}")
    node.error(404, "GET", "/no/such/route")
    node.error(404, "DELETE", "/sandboxes/nonexistingsandbox")
