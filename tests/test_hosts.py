"""The proxy by host name and over TLS, traffic tokens, and raw TCP."""

import socket
import ssl
import subprocess
import time

import httpx
import pytest
from websockets.sync.client import connect as websocket

from lab.guest import SERVER_PORT, create, detach, fork, proxied, route, start_server
from lab.outside import DOMAIN, self_signed
from lab.util import COPPICE, PATIENCE, until

TLS_PORT = 8443
TOKEN = "E2B-Traffic-Access-Token"


@pytest.fixture(scope="module")
def trust(node, host):
    with node.configured(f"--tls-listen 0.0.0.0:{TLS_PORT} --domain {DOMAIN}"):
        # A second start keeps the CA.
        authority = host.run(f"cat {node.data}/ca.pem")
        node.restart()
        yield lambda: ssl.create_default_context(cadata=authority)


@pytest.fixture(scope="module")
def name(node, trust, sandbox):
    start_server(node, sandbox, "127.0.0.1")
    assert (
        sandbox.get_host(SERVER_PORT) == f"{SERVER_PORT}-{sandbox.sandbox_id}.{DOMAIN}:{TLS_PORT}"
    )
    return sandbox.get_host(SERVER_PORT)


def aimed(host, name, path, **headers):
    """The arguments of a request for https://NAME, with no DNS."""
    return {
        "url": f"https://{host.address}:{TLS_PORT}{path}",
        "headers": {"Host": name, **headers},
        "extensions": {"sni_hostname": name.split(":")[0]},
    }


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
def test_a_host_name_reaches_its_port(node, host, trust, name, version):
    with httpx.Client(verify=trust(), http2=version == "HTTP/2", timeout=PATIENCE) as client:
        # The headers cannot lead a sandbox's own origin elsewhere.
        answer = client.get(**aimed(host, name, "/head", **route("other", 1)))
        assert (answer.http_version, answer.status_code) == (version, 200)
        assert f"host: {name}" in answer.text.lower().splitlines()
        assert "content-security-policy" not in answer.headers
        assert client.get(**aimed(host, f"80-{'a' * 21}.{DOMAIN}", "/")).status_code == 502
        api = aimed(host, f"api.{DOMAIN}", "/templates/base/files/abc", **{"X-API-Key": node.key})
        assert client.get(**api).json()["url"].startswith(f"https://api.{DOMAIN}/uploads/")


def test_websocket_over_tls(host, trust, name):
    stream = socket.create_connection((host.address, TLS_PORT))
    with websocket(f"wss://{name}/socket", sock=stream, ssl=trust(), open_timeout=PATIENCE) as peer:
        peer.send("text")
        assert peer.recv(PATIENCE) == "text"


@pytest.mark.parametrize("http2", [False, True])
def test_a_slow_reader_holds_the_guest_back_and_its_leaving_is_passed_on(
    node, host, trust, name, sandbox, http2
):
    def sent():
        time.sleep(1.5)
        return proxied(node, sandbox.sandbox_id, "/sent").json()

    with (
        httpx.Client(verify=trust(), http2=http2, timeout=PATIENCE) as client,
        client.stream("GET", **aimed(host, name, "/events")) as events,
    ):
        lines = events.iter_lines()
        assert next(lines).startswith("data: x")
        until("the guest to be held back", lambda: sent() == sent())
        count, has_left = sent()
        assert (count < 1024, has_left) == (True, 0)
    until("the guest to notice", lambda: sent()[1])


def test_given_certificates(node, host, trust, tmp_path):
    certificate, key = self_signed(tmp_path, "given.test")
    for file in (certificate, key):
        host.put(f"{host.home}/{file.name}", file.read_bytes())
    before = node.more
    node.more = (
        f"{before[0]} --tls-cert {host.home}/{certificate.name} --tls-key {host.home}/{key.name}",
        "",
    )
    try:
        node.restart()
        with httpx.Client(verify=ssl.create_default_context(cafile=certificate)) as client:
            assert client.get(**aimed(host, "given.test", "/health")).is_success
    finally:
        node.more = before
        node.restart()


def test_traffic_tokens_masks_and_hidden_loopback(node):
    network = {
        "allow_public_traffic": False,
        "mask_request_host": "inner.test:${PORT}",
        "expose_localhost_ports": False,
    }
    sandbox = create(network=network)
    serve = "exec /.coppice/bin/httpd -f -h /etc -p"
    detach(sandbox, f"{serve} 127.0.0.1:8081")
    sandbox.files.write("head", "#!/bin/sh\necho HTTP/1.0 200 OK; echo; grep -m 1 ^Host:")
    detach(sandbox, "chmod +x head; exec /.coppice/bin/nc -ll -p 8080 -e ./head")

    def get(target, port, token):
        return node.http.get(node.url, headers={**route(target.sandbox_id, port), TOKEN: token})

    own = sandbox.traffic_access_token
    until("the server", lambda: get(sandbox, 8080, own).is_success)
    assert get(sandbox, 8080, own).text.lower().split() == ["host:", "inner.test:8080"]
    assert get(sandbox, 8081, own).status_code == 502
    assert proxied(node, sandbox.sandbox_id, "/").status_code == 403
    (child,) = fork(sandbox, 1)
    assert get(child, 8080, own).status_code == 403
    assert get(child, 8080, child.traffic_access_token).is_success


def test_a_guest_port_that_speaks_tls(node, tmp_path):
    sandbox = create(network={"https_ports": [SERVER_PORT]})
    for file in self_signed(tmp_path, "guest"):
        sandbox.files.write(file.name, file.read_bytes())
    detach(
        sandbox, f"exec openssl s_server -www -accept {SERVER_PORT} -cert guest.pem -key guest.key"
    )
    until("an answer", lambda: "TLSv1.3" in proxied(node, sandbox.sandbox_id, "/").text)


def test_port_forward_carries_raw_tcp(node, sandbox):
    detach(sandbox, "exec /.coppice/bin/nc -ll -p 7001 -e tac")
    argv = [COPPICE, "port-forward", sandbox.sandbox_id, "0:7001"]
    with subprocess.Popen(argv, env=node.cli_env(), stdout=subprocess.PIPE, text=True) as forward:
        try:
            address, port = forward.stdout.readline().split()[1].split(":")

            def reversed_lines():
                with socket.create_connection((address, int(port)), PATIENCE) as stream:
                    stream.sendall(b"\x00a\n\xffb\n")
                    stream.shutdown(socket.SHUT_WR)
                    try:
                        return stream.makefile("rb").read()
                    except ConnectionResetError:
                        return b""

            assert until("the guest's server", reversed_lines) == b"\xffb\n\x00a\n"
        finally:
            forward.terminate()
