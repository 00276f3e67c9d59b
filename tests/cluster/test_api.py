"""The API of a cluster is that of one node, through any of its nodes and gateways."""

import copy
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import RateLimitException, SandboxException, Template, Volume
from websockets.sync.client import connect as websocket

from lab.guest import MIB, SERVER_PORT, connect, create, fork, mark, marks, route, sh, start_server
from lab.repository import AWS
from lab.util import PATIENCE, until

BASE = {"templateID": "base", "timeout": 3600}


def test_what_a_single_node_had_is_in_the_cluster(cluster, heritage):
    front, (a, b, _) = cluster.front, cluster.nodes
    assert front.states() == {heritage.paused: "paused"}
    sandbox = connect(heritage.paused, api_headers={"X-Coppice-Node": b.name})
    assert (cluster.holder(sandbox), marks(sandbox)) == ("b", heritage.marks)
    sandbox.kill()
    assert marks(create("heirloom")) == heritage.marks
    assert [volume.name for volume in Volume.list()] == ["heirloom"]
    (record,) = front.api("GET", '/records?metadata=from%3Da%20"single"%20node')
    assert record["sandboxID"] == heritage.paused
    old = copy.copy(front)
    old.key = heritage.key
    assert old.states() == {}

    def refusal(command):
        return a.host.attempt(f"{AWS} {a.host.coppice} {command}").err

    a.stop()
    assert "belongs to a cluster" in refusal(f"serve {a.flags}")
    assert "no single node's" in refusal(f"migrate --data-dir {a.data} {a.joining}")
    assert "needs --advertise" in refusal(f"serve {a.flags} {a.joining}")
    renamed = a.more[0].replace("--node-name a", "--node-name other")
    assert "keep that name" in refusal(f"serve {a.flags} {renamed} --listen 0.0.0.0:8000")
    b.stop()
    b.host.run(f"mv {b.data}/cluster.json {b.data}/aside")
    error = b.host.attempt(
        f"{b.host.coppice} serve {b.flags} {b.more[0]} --listen 0.0.0.0:8000"
    ).err
    b.host.run(f"mv {b.data}/aside {b.data}/cluster.json")
    assert "coppice migrate" in error


def test_any_front_answers_for_any_sandbox(cluster):
    front, (a, b, c) = cluster.front, cluster.nodes
    sandbox, data = c.create(metadata={"odd": "\0"}), random.randbytes(20 * MIB)
    assert sh(sandbox, "echo hello") == "hello"
    sandbox.files.write("data", data)
    assert sandbox.files.read("data", format="bytes") == data
    start_server(front, sandbox)
    headers = route(sandbox.sandbox_id, SERVER_PORT)
    for each in (*cluster.gateways, *cluster.nodes):
        assert each.api("GET", f"/sandboxes/{sandbox.sandbox_id}")["nodeID"] == c.name
        assert each.states()[sandbox.sandbox_id] == "running"
        url = each.url.replace("http", "ws") + "/socket"
        with websocket(
            url, additional_headers=headers, open_timeout=PATIENCE, proxy=None
        ) as socket:
            socket.send(b"\x00\xff")
            assert socket.recv(PATIENCE) == b"\x00\xff"
        echo = each.http.put(f"{each.url}/x", headers=headers)
        assert (echo.headers["X-Coppice-Node"], "coppice-" in echo.text.lower()) == (c.name, False)
        signed = sandbox.download_url("server.py").replace(front.url, each.url)
        assert "A web server" in each.http.get(signed).text
        assert "not found" in each.error(404, "GET", "/sandboxes/nothing")
        each.error(404, "GET", "/v2/templates/a%00b")
    metrics = a.api("GET", f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id},x")
    assert list(metrics["sandboxes"]) == [sandbox.sandbox_id]
    until("its record", lambda: b.api("GET", "/records?metadata=odd%3D%2500"))

    counted, everyone = (
        ("coppice_request_seconds_count", "GET /sandboxes/{id}", "200"),
        (front, a, c),
    )
    before = [each.scrape()[counted] for each in everyone]
    for each in (front, a):
        each.api("GET", f"/sandboxes/{sandbox.sandbox_id}")
    after = [each.scrape()[counted] for each in everyone]
    assert after == [before[0] + 1, before[1], before[2] + 2]

    forged = {
        "X-Coppice-Secret": "guess",
        "X-Coppice-Errand": '{"to": "a", "task": {"probe": null}}',
    }
    assert a.http.get(f"{a.url}/anything", headers=forged).status_code == 401
    assert front.http.get(f"{front.url}/anything", headers=forged).status_code == 404
    assert front.http.get(f"{front.url}/nodes").status_code == 401
    assert [node["nodeID"] for node in front.cli_json("nodes")] == ["a", "b", c.name]
    until("its count", lambda: front.api("GET", f"/nodes/{c.name}")["running"] == 1)
    front.error(404, "GET", "/nodes/nothing")
    front.error(404, "POST", "/nodes/nothing/drain")
    assert "name the node" in front.error(400, "POST", "/node/drain")


def test_a_pause_resumes_on_every_node_and_a_large_fork_spreads(cluster):
    sandbox = cluster.nodes[0].create()
    for node in reversed(cluster.nodes):
        made = mark(sandbox)
        sandbox.pause()
        node.resume(sandbox)
        assert (cluster.holder(sandbox), marks(sandbox)) == (node.name, made)
    cores = cluster.front.api("GET", "/nodes/a")["cpuCount"]
    if cores > 8:
        pytest.skip("a fork that leaves so large a node needs too much memory")
    children = fork(sandbox, 4 * cores + 1)
    one_of_each = {cluster.holder(child): child for child in children}
    found = {name: marks(child) for name, child in one_of_each.items()}
    assert found == {node.name: made for node in cluster.nodes}


def test_placement_prefers_a_warm_node_and_passes_over_a_full_one(cluster):
    a, b, _ = cluster.nodes
    source = a.create()

    def warm_on_b():
        # A create that comes too soon warms another node for good, so each try takes a snapshot.
        snapshot = source.create_snapshot().snapshot_id
        b.create(snapshot)
        time.sleep(3)
        return cluster.holder(create(snapshot)) == "b" and snapshot

    snapshot = until("a gateway to hear of it", warm_on_b)
    usual = b.more
    b.stop()
    b.more = (f"{usual[0]} --memory-limit 384 --hibernate never --queue-time 0", usual[1])
    try:
        b.start()
        cluster.mend()
        body, headers = {"templateID": snapshot}, {"X-API-Key": b.key, "X-Coppice-Node": "b"}
        filler = b.create(snapshot)
        sh(filler, "head -c 210M <(yes) >/dev/shm/fill")

        def is_refused():
            url = f"{cluster.front.url}/v2/sandboxes"
            return b.http.post(url, json=body, headers=headers).status_code == 429

        until("the node to fill", is_refused)
        assert cluster.holder(create(snapshot)) != "b"
    finally:
        b.more = usual
        b.stop()


def test_keys_quotas_and_idempotency_hold_across_nodes(cluster):
    front, (a, b, c) = cluster.front, cluster.nodes
    key = a.cli_json("key create team --max-sandboxes 2")["key"]

    def attempt(node):
        try:
            return create(api_key=key, api_headers={"X-Coppice-Node": node.name}, retries=0)
        except RateLimitException:
            return None

    def repeat(node):
        headers = {"X-API-Key": front.key, "Idempotency-Key": "once", "X-Coppice-Node": node.name}
        body = {**BASE, "metadata": {"group": "1"}}
        return front.http.post(f"{front.url}/v2/sandboxes", json=body, headers=headers).json()

    with ThreadPoolExecutor(3) as pool:
        theirs = [made for made in pool.map(attempt, cluster.nodes) if made]
        (once,) = {answer["sandboxID"] for answer in pool.map(repeat, cluster.nodes)}
    assert len(theirs) == 2
    front.error(404, "DELETE", f"/sandboxes/{theirs[0].sandbox_id}")
    assert [sandbox.kill() for sandbox in theirs] == [True, True]
    group = {once, *(node.create(metadata={"group": "1"}).sandbox_id for node in (b, c))}
    assert set(front.api("DELETE", "/sandboxes?metadata=group%3D1")["killed"]) == group
    b.cli("key revoke team")
    revoked = {"X-API-Key": key}
    until(
        "all to refuse it",
        lambda: c.http.get(f"{c.url}/snapshots", headers=revoked).status_code == 401,
    )


def test_a_volume_has_one_writer_in_the_cluster(cluster):
    a, b, c = cluster.nodes
    volume = Volume.create("shared")
    volume.write_file("/note", "api\n", mode=0o666)
    writer = b.create(volume_mounts={"/data": volume})
    sh(writer, "echo writer >>/data/note")
    with pytest.raises(SandboxException, match="read-only"):
        c.create(volume_mounts={"/data": volume})
    url, token = f"/volumecontent/{volume.volume_id}/file?path=/note", f"Bearer {volume.token}"
    assert a.http.get(a.url + url, headers={"Authorization": token}).text == "api\nwriter\n"
    writer.kill()
    assert sh(c.create(volume_mounts={"/data": volume}), "cat /data/note") == "api\nwriter"


@pytest.mark.boots
@pytest.mark.slow
def test_a_build_through_a_gateway_starts_on_every_node(cluster, tmp_path):
    (tmp_path / "file").write_text("copied")
    template = Template(file_context_path=tmp_path).from_template("base").copy("file", "/tmp/file")
    Template.build(template, "built", cpu_count=1, memory_mb=256)
    for node in cluster.nodes:
        assert node.create("built").files.read("/tmp/file") == "copied"
    until("the count", lambda: cluster.front.api("GET", "/v2/templates/built")["spawnCount"] == 3)

    # The last step shows that the CLI's files came, and its failure saves the template's boot.
    (tmp_path / "Dockerfile").write_text("FROM base\nCOPY file /sent\nRUN cat /sent; exit 3\n")
    failed = cluster.front.try_cli(f"build {tmp_path} --name sent --cpus 1 --memory 256")
    assert "copied" in failed.err.splitlines()


@pytest.mark.boots
@pytest.mark.long("it restarts nodes, which boot their templates again")
def test_guests_see_a_baseline_and_take_it_along(cluster):
    _, b, c = cluster.nodes
    usual = b.more
    b.stop()
    b.more = (f"{usual[0]} --cpu-baseline x86-64-v2", usual[1])
    try:
        cluster.mend()
        held, free = b.create(), c.create()
    finally:
        b.more = usual
    held.pause()
    c.resume(held)
    b.stop()
    flags = [set(sh(each, "grep -m1 ^flags /proc/cpuinfo").split()) for each in (held, free)]
    assert {"sse4_2", "aes"} <= flags[0]
    assert {"bmi2", "movbe"} <= flags[1] - flags[0]
