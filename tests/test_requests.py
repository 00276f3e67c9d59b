"""Requests that are sent again, that stall, or that are too large."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from lab.guest import create, route, sh
from lab.util import PATIENCE, until


def post(node, path, body, key="once", **options):
    headers = {"X-API-Key": node.key, "Idempotency-Key": key}
    return node.http.post(node.url + path, json=body, headers=headers, **options)


def test_a_fork_and_a_snapshot_are_made_once_for_a_key(node):
    source = create()
    fork, snapshot = (f"/sandboxes/{source.sandbox_id}/{end}" for end in ("fork", "snapshots"))
    before, wanted = node.states().keys(), {"count": 1, "timeout": 3600}
    assert post(node, fork, {"count": 0}).status_code == 400
    with ThreadPoolExecutor() as pool:
        forks = list(pool.map(lambda _: post(node, fork, wanted), range(3)))
    # A client that gives up gets the answer when it asks again.
    with suppress(httpx.ReadTimeout):
        post(node, snapshot, {}, timeout=httpx.Timeout(PATIENCE, read=0.01))
    made = post(node, snapshot, {}).json()
    node.restart("KILL")
    forks.append(post(node, fork, {"timeout": 3600, "count": 1}))
    assert [(it.status_code, it.json()) for it in forks] == [(201, forks[0].json())] * 4
    assert node.states().keys() - before == {forks[0].json()[0]["sandbox"]["sandboxID"]}
    assert (post(node, snapshot, {}).json(), node.snapshots()) == (made, {made["snapshotID"]})
    assert post(node, fork, {"count": 2}).json()["error_code"] == "idempotency_request_mismatch"
    assert "Idempotency-Key" in post(node, fork, wanted, "k" * 256).json()["message"]

    node.host.put(node.fault_file, b"crash checkpoint.record")
    with pytest.raises(httpx.TransportError):
        post(node, fork, wanted, "interrupted")
    node.host.run(f"rm {node.fault_file}")
    node.restart("KILL")
    again = post(node, fork, wanted, "interrupted")
    assert (again.status_code, again.json()["error_code"]) == (409, "idempotency_outcome_unknown")


def test_a_build_is_started_once_and_a_tag_is_moved_once(node, sandbox):
    reserved, again = (post(node, "/v3/templates", {"name": "once"}).json() for _ in range(2))
    assert reserved == again
    path = f"/templates/{reserved['templateID']}/builds/{reserved['buildID']}"
    start = {"fromTemplate": "absent"}
    assert [post(node, f"/v2{path}", start).status_code for _ in range(2)] == [202, 202]
    assert post(node, f"/v2{path}", start, "other").is_client_error
    until("the build's end", lambda: node.api("GET", f"{path}/status")["status"] == "error")

    sandbox.create_snapshot(name="tagged")
    tags = {"target": "tagged", "tags": ["v1"]}
    first = post(node, "/templates/tags", tags)
    node.api("DELETE", "/templates/tags", {"name": "tagged", "tags": ["v1"]}, status=204)
    assert (first.status_code, post(node, "/templates/tags", tags).json()) == (201, first.json())
    assert [it["tag"] for it in node.api("GET", "/templates/tagged/tags")] == ["default"]


def test_what_a_sandbox_keeps_in_the_server_is_limited(node):
    def pairs(count, size):
        return {f"K{number:04}": "v" * (size - 5) for number in range(count)}

    for body, words in [
        ({"metadata": {"a": "ż" * (16 << 10)}}, "metadata has 1 pairs of 32769 bytes"),
        ({"metadata": {"k" * (33 << 10): ""}}, "32768 bytes"),
        ({"metadata": pairs(257, 6)}, "256 pairs"),
        ({"envVars": pairs(5, 110 << 10)}, "524288 bytes"),
        ({"envVars": pairs(2049, 6)}, "2048 pairs"),
        ({"templateID": "", "image": "a" * 1025}, "limit is 1024"),
        ({"attachedDrives": [{"image": "a" * 1025, "mountPath": "/a"}]}, "limit is 1024"),
        ({"network": {"httpsPorts": [1] * 1025}}, "httpsPorts may have 1024"),
        ({"network": {"maskRequestHost": "a" * 301}}, "limit is 300"),
        ({"network": {"allowOut": ["a.test" + "." * 300]}}, "limit is 300"),
    ]:
        assert words in node.error(400, "POST", "/v2/sandboxes", {"templateID": "base", **body})
    largest = create(metadata=pairs(256, 128), envs=pairs(2048, 256))
    assert largest.get_info().metadata == pairs(256, 128)
    assert sh(largest, "env | grep -c ^K") == "2048"


@pytest.mark.long("it waits for a minute")
def test_a_body_that_stalls_is_given_up_and_a_slow_one_is_not(node, sandbox):
    def begin(line, rest="Content-Length: 12\r\n\r\n{", headers=()):
        connection = socket.create_connection((node.host.address, node.port), PATIENCE)
        fields = {"Host": "node", "X-API-Key": node.key, **dict(headers)}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        connection.sendall(f"{line} HTTP/1.1\r\n{head}{rest}".encode())
        return connection

    token = node.api("GET", f"/sandboxes/{sandbox.sandbox_id}")["envdAccessToken"]
    to_envd = {**route(sandbox.sandbox_id, 49983), "X-Access-Token": token}
    to_envd["Content-Type"] = "application/octet-stream"
    link = httpx.URL(node.api("GET", "/templates/x/files/stalls", status=201)["url"])
    stalled = [
        begin("POST /v2/sandboxes"),
        begin("POST /v2/sandboxes", "Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"),
        begin(f"PUT {link.path}"),
        begin("POST /files?path=stalls", headers=to_envd),
    ]
    with begin("POST /files?path=slow", headers=to_envd) as slow:
        for _ in range(11):
            time.sleep(6)
            slow.sendall(b".")
        assert slow.recv(12) == b"HTTP/1.1 200"
    for connection in stalled:
        with connection, connection.makefile("rb") as answer:
            assert json.loads(answer.read().partition(b"\r\n\r\n")[2])["code"] == 408
