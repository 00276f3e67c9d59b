"""The reverse proxy, to a server that listens only on the guest's loopback."""

import http.client
import random

import pytest
from websockets.sync.client import connect

from lab import guest
from lab.guest import MIB, SERVER_PORT, create, detach, proxied, route, sh, start_server
from lab.util import PATIENCE, until


@pytest.fixture(scope="module")
def headers(node, sandbox):
    start_server(node, sandbox, "127.0.0.1")
    return route(sandbox.sandbox_id, SERVER_PORT)


def test_a_request_arrives_as_sent(node, headers):
    response = node.http.put(f"{node.url}/v2/sandboxes?a=%20b", headers={**headers, "X-Mine": "1"})
    first, *rest = response.text.splitlines()
    assert first == "PUT /v2/sandboxes?a=%20b HTTP/1.1"
    assert "x-mine: 1" in map(str.lower, rest)


def test_bodies_stream_both_ways(node, host, headers):
    connection = http.client.HTTPConnection(host.address, node.port, timeout=PATIENCE)
    chunked = {**headers, "Transfer-Encoding": "chunked"}
    connection.request("POST", "/chunks", b"5\r\nfirst\r\n", chunked)
    upstream = connection.sock.dup()
    response = connection.getresponse()
    assert response.read(5) == b"first"
    # Each piece is sent only once the last has come back, so any buffering would deadlock.
    for _ in range(32):
        piece = random.randbytes(MIB // 32)
        upstream.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
        assert response.read(len(piece)) == piece
    upstream.sendall(b"0\r\n\r\n")
    assert response.read() == b""
    upstream.close()


def test_a_connection_to_the_guest_is_kept_until_the_guest_closes_it(node, sandbox, headers):
    def peer(path):
        return int(proxied(node, sandbox.sandbox_id, path).raise_for_status().text)

    # It may come back for the next request a moment after its answer has ended.
    until("a kept connection", lambda: peer("/kept") == peer("/kept"))
    closed = peer("/kept?leave")
    sh(sandbox, "sleep 1")
    assert peer("/kept") != closed


def test_an_upload_is_finished_after_an_early_answer(node, sandbox, headers):
    response = node.http.post(f"{node.url}/kept", headers=headers, content=bytes(8 * MIB))
    assert response.headers["Cache-Control"] == "no-store"
    # On another connection, so that nothing but the upload moves that one.
    ask = f"curl -s 127.0.0.1:{SERVER_PORT}/read"
    until("the whole upload", lambda: int(sh(sandbox, ask)) == 8 * MIB)


def test_websocket(node, headers):
    url = node.url.replace("http", "ws") + "/socket"
    with connect(url, additional_headers=headers, open_timeout=PATIENCE, proxy=None) as socket:
        for message in ("text", b"\x00\xff"):
            socket.send(message)
            assert socket.recv(PATIENCE) == message


def test_a_closed_port(node, sandbox):
    assert proxied(node, sandbox.sandbox_id, "/", 9999).json() == {
        "code": 502,
        "message": "The sandbox is running but port is not open",
        "sandboxId": sandbox.sandbox_id,
        "port": 9999,
    }


def test_the_control_port_is_closed(node, sandbox):
    token = node.api("GET", f"/sandboxes/{sandbox.sandbox_id}")["envdAccessToken"]
    for port in (983, 49983):
        headers = {**route(sandbox.sandbox_id, port), "X-Access-Token": token}
        assert node.http.post(f"{node.url}/v1/sync", headers=headers).is_error


def test_bad_routing_headers(node, sandbox):
    for headers in (
        {"E2b-Sandbox-Id": sandbox.sandbox_id},
        {"E2b-Sandbox-Port": "80"},
        route(sandbox.sandbox_id, 65536),
    ):
        assert node.http.get(node.url, headers=headers).json()["code"] == 400


def test_a_kill_resets_the_connection_of_an_answer_in_progress(node):
    sandbox = create()
    answer = r"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na"
    sandbox.files.write("half", f"#!/bin/sh\nread line; printf '{answer}'; sleep 600")
    detach(sandbox, "chmod +x half; exec /.coppice/bin/nc -ll -p 8080 -e ./half")

    def begin():
        connection = http.client.HTTPConnection(node.url.removeprefix("http://"), timeout=PATIENCE)
        connection.request("GET", "/", headers=route(sandbox.sandbox_id, 8080))
        response = connection.getresponse()
        return response.status == 200 and response

    response = until("the server", begin)
    assert response.read(1) == b"a"
    sandbox.kill()
    with pytest.raises(ConnectionResetError):
        response.read(1)


def test_the_routes_and_headers_of_agentenv(node):
    made = node.request("POST", "/v2/sandboxes", {"templateID": "base", "timeout": 3600})
    name = made.headers["x-agentenv-sandbox-id"]
    assert name == made.json()["sandboxID"]
    sandbox = guest.connect(name)
    start_server(node, sandbox)
    theirs = {"x-agentenv-sandbox-id": name, "x-agentenv-target-port": str(SERVER_PORT)}
    for path, headers in [("/proxy", theirs), ("", theirs), ("/proxy", route(name, SERVER_PORT))]:
        answer = node.http.get(f"{node.url}{path}/head?a=b", headers=headers)
        assert answer.text.startswith("GET /head?a=b "), path
    assert node.http.get(f"{node.url}/proxy/head").status_code == 400

    snapshot = sandbox.create_snapshot(name="named").snapshot_id
    assert node.api("GET", "/snapshots/named")["snapshotID"] == snapshot
    node.error(404, "GET", "/snapshots/absent")
    (only,) = node.api("GET", "/nodes")
    assert node.api("GET", f"/nodes/{only['nodeID']}")["nodeID"] == only["nodeID"]
