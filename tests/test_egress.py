"""The egress gateway with rules, secrets and a proxy, against servers that the lab makes."""

import json
import ssl

import pytest
from e2b import Secret, SecretNotFoundException

from lab import socks
from lab.guest import connect, create, curl, requests_of, sh
from lab.host import OUTSIDE
from lab.mirror import FILES, HOST, PLAIN_PORT, URL
from lab.outside import ECHO_PORT, MIRROR, NAME, PRIVATE
from lab.util import until

pytestmark = pytest.mark.usefixtures("mirror")

ALL = "0.0.0.0/0"
VALUE = "sk-a-value/that-no-guest-sees"
HEARS = "exec 3<>/dev/tcp/%s/%d && read -r -t 30 -u 3 && echo $REPLY || true"
WEBSOCKET = r"""
import socket, ssl
s = socket.create_connection(("mirror.test", 443))
s = ssl.create_default_context().wrap_socket(s, server_hostname="mirror.test")
s.sendall(b"GET /socket HTTP/1.1\r\nHost: mirror.test\r\n"
    b"Upgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n")
f = s.makefile("rb")
while f.readline().strip(): pass
s.sendall(b"\x81\x82\0\0\0\0hi")
print(f.read(f.read(2)[1]).decode())
"""


def headers(**values):
    return [{"transform": {"headers": values}}]


@pytest.fixture
def secret(mirror):
    made = Secret.create("Token", VALUE + "\n", metadata={"team": "a"})
    yield made
    Secret.destroy("token")


def test_secrets_are_kept_as_the_sdk_expects(node, secret):
    assert (secret.name, secret.version, secret.metadata) == ("token", 1, {"team": "a"})
    assert secret.placeholder == Secret.fill("token")
    other = Secret.create("another", "value", randomized_placeholder=True)
    assert other.placeholder.startswith("${e2b.secrets.v2.")
    pages = Secret.list(limit=1)
    assert [pages.next_items(), pages.next_items(), pages.has_next] == [[other], [secret], False]
    assert Secret.update(other.secret_id, "new").version == 2
    assert Secret.get_info("another", include_placeholder=False).placeholder is None
    assert [Secret.destroy(other.secret_id), Secret.destroy("another")] == [True, False]
    with pytest.raises(SecretNotFoundException):
        Secret.update("another", "value")
    assert "already" in node.error(409, "POST", "/secrets", {"name": "token", "value": "v"})
    for name, value in (("sec_a", "v"), ("a}", "v"), ("a", ""), ("a", "two\nlines")):
        node.error(400, "POST", "/secrets", {"name": name, "value": value})
    key = {"X-API-Key": node.cli_json("key create egress")["key"]}
    assert node.http.get(f"{node.url}/secrets", headers=key).json() == []
    node.cli("key revoke egress")
    for network, cause in (
        ({"rules": {HOST: headers(A="${e2b.secrets.absent}")}}, "`absent`"),
        ({"rules": {"*": []}}, "*.domain"),
        ({"egressProxy": {"address": f"{PRIVATE[1]}:1080"}}, "--open"),
        ({"egressProxy": {"address": f"{OUTSIDE}:1080", "password": "p"}}, "username"),
    ):
        body = {"templateID": "base", "network": network}
        assert cause in node.error(400, "POST", "/sandboxes", body)


def test_a_secret_reaches_its_host_over_tls_and_nothing_else(node, host, mirror, secret):
    rules = {HOST: headers(Authorization=f"Bearer {Secret.fill(secret)}", Plain="shown")}
    sandbox = create(network={"rules": rules})
    assert sandbox.get_info().network["rules"] == rules
    mirror.seen.clear()
    answers = curl(
        sandbox,
        f"--http2 -i --compressed -H 'Authorization: own' {URL}/app/echo",
        f"--http1.1 -d sent {URL}/app/echo",
        f"http://{HOST}/app/echo",
        f"-L '{URL}/app/redirect?to=https://{FILES}/app/echo'",
        f"-H 'Host: {HOST}' https://{FILES}/app/echo",
        f"https://{NAME}/",
    )
    assert [status for status, _ in answers] == [200, 200, 200, 200, 421, 502], answers
    assert sh(sandbox, f"curl -s {URL}/app/cut >/dev/null || echo broken") == "broken"
    sent = [seen.get("authorization") for seen in mirror.seen]
    assert sent[:5] == [f"Bearer {VALUE}"] * 2 + [None, f"Bearer {VALUE}", None]
    assert any(line == f"HTTP/2.0 {HOST} /app/echo" for line in mirror.log())
    echoed = json.loads(answers[1][1])
    masked = "Bearer " + "*" * len(VALUE)
    assert [echoed[name] for name in ("authorization", "plain", "body")] == [
        masked,
        "shown",
        "sent",
    ]
    assert "certificate" in answers[5][1]
    sandbox.files.write("socket_client.py", WEBSOCKET)
    assert sh(sandbox, "sudo python3 -S socket_client.py") == f"hi {masked}"
    assert sh(sandbox, HEARS % (NAME, ECHO_PORT)) == "hello"

    def listed():
        requests = requests_of(node, sandbox)
        return len(requests) == 10 and [
            (it["method"], it["status"], it["outcome"]) for it in requests
        ]

    assert until("all the requests", listed)[4:] == [
        ("GET", 200, "live"),
        ("GET", 421, "refused"),
        ("GET", 502, "failed"),
        ("GET", 200, "failed"),
        ("GET", 101, "live"),
        ("CONNECT", None, "live"),
    ]
    assert requests_of(node, sandbox)[1]["bytes"] == len(answers[1][1])

    sandbox.pause()
    assert VALUE not in str(answers) + node.cli("export") + node.cli("ls --json")
    places = f"{node.data}/catalog.db* {node.log} $(find {node.data}/layers -type f -mmin -5)"
    assert host.run(f"grep -lF {VALUE} {places} || true") == ""
    Secret.update("token", "a-second-value")
    connect(sandbox.sandbox_id)
    node.restart()
    assert curl(sandbox, f"{URL}/app/echo")[0][0] == 200
    assert mirror.seen[-1]["authorization"] == "Bearer a-second-value"
    Secret.destroy("token")
    assert "`token`" in curl(sandbox, f"{URL}/app/echo")[0][1]


def test_the_policy_and_the_rules_both_hold(node, mirror):
    sandbox = create()
    bundle = sh(sandbox, "cksum /etc/ssl/certs/ca-certificates.crt")
    random = Secret.create("random", VALUE, randomized_placeholder=True)
    reading = {"action": "allow", "methods": ["GET"], "paths": ["/app/*"]}
    rules = [{"action": "deny", "paths": ["/app/count"]}, reading, *headers(Key=random.placeholder)]
    policy = {"denyOut": [ALL], "allowOut": [HOST, "*.wild.test"], "rules": {HOST: rules}}
    node.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", policy, status=204)
    assert random.placeholder not in str(sandbox.get_info().network)
    mirror.seen.clear()
    expected = {
        f"-H 'Key: {random.placeholder}' {URL}/app/echo": 200,
        f"-H 'Key: a guess' {URL}/app/echo": 200,
        f"-d x {URL}/app/echo": 403,
        f"{URL}/app/%63ount": 403,
        f"--path-as-is {URL}/app/x/../count": 403,
        f"{URL}/npm/pebble": 403,
        f"-H 'Host: {FILES}' http://{HOST}/app/echo": 403,
        f"--resolve {FILES}:443:{MIRROR} https://{FILES}/app/echo": 403,
        f"-x http://{HOST}:80 http://{FILES}/app/echo": 403,
        "http://private.wild.test/": 403,
        f"http://{PRIVATE[0]}:{PLAIN_PORT}/app/echo": 403,
        # The name decides where it goes, and not the address that the guest chose.
        f"--resolve {HOST}:80:{PRIVATE[1]} http://{HOST}/app/echo": 200,
    }
    assert [status for status, _ in curl(sandbox, *expected)] == list(expected.values())
    assert [seen.get("key") for seen in mirror.seen] == [VALUE, None, None]
    slow_body = "for n in $(seq 10); do head -c 70000 /dev/zero; sleep 1; done"
    upload = f"{slow_body} | curl -sS --http2 -T - -o /dev/null -w %{{http_code}} {URL}/a"
    assert sh(sandbox, upload) == "403"
    assert (
        sh(sandbox, HEARS.replace("read", "echo 0: >&3; read") % ("db.wild.test", ECHO_PORT)) == ""
    )
    sandbox.update_network({})
    assert sh(sandbox, "cksum /etc/ssl/certs/ca-certificates.crt; echo $SSL_CERT_FILE") == bundle
    assert sh(sandbox, HEARS % ("db.wild.test", ECHO_PORT)) == "hello"
    Secret.destroy("random")


def test_only_a_few_connections_get_many_streams(mirror):
    sandbox = create(metadata={"coppice.rules": '{"other.test": []}'})
    script = f"""import socket, struct
def streams(peer):
    peer.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n")
    read = peer.makefile("rb").read
    settings = read(int.from_bytes(read(9)[:3], "big"))
    return dict(struct.iter_unpack("!HI", settings))[3]
peers = [socket.create_connection(("{OUTSIDE}", 80)) for _ in range(18)]
print(*map(streams, peers))"""
    sandbox.files.write("streams.py", script)
    assert sh(sandbox, "python3 streams.py").split() == ["100"] * 16 + ["4"] * 2


def test_a_proxy_carries_all_tcp_and_fails_closed(node, host, mirror):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(mirror.folder / "site.pem", mirror.folder / "site.key")
    login = {"username": socks.USERNAME, "password": socks.PASSWORD}
    with socks.proxy() as port, socks.proxy(tls) as tls_port:
        proxy = {"address": f"{OUTSIDE}:{port}", **login}
        sandbox = create(network={"egress_proxy": proxy})
        shown = {"address": proxy["address"], "username": socks.USERNAME}
        assert sandbox.get_info().network["egress_proxy"] == shown
        assert host.run(f"grep -l {socks.PASSWORD} {node.data}/catalog.db* || true") == ""
        assert curl(sandbox, f"-k https://{NAME}/")[0][0] == 200
        assert sh(sandbox, HEARS % (NAME, ECHO_PORT)) == "hello"
        assert socks.asked == [f"{OUTSIDE}:443", f"{OUTSIDE}:{ECHO_PORT}"]
        secure = {
            **login,
            "address": f"{HOST}:{tls_port}",
            "tls": {"ca_cert": mirror.ca.read_text()},
        }
        sandbox.update_network({"egress_proxy": secure, "deny_out": [ALL], "allow_out": [NAME]})
        answers = curl(sandbox, f"-k https://{NAME}/", f"http://{NAME}/", f"http://{OUTSIDE}/")
        assert [status for status, _ in answers] == [200, 200, 403]
        assert socks.asked[2:] == [f"{NAME}:443", f"{NAME}:80"]
    assert [status for status, _ in curl(sandbox, f"-k https://{NAME}/", f"http://{NAME}/")] == [
        0,
        502,
    ]
    assert "proxy" in requests_of(node, sandbox)[-1]["reason"]
