"""Networks between the sandboxes of one key, through the node's own API."""

import copy
import time

import pytest

from lab.census import no_leaks
from lab.guest import SERVER_PORT, connect, create, detach, sh, start_server
from lab.host import OUTSIDE
from lab.outside import PRIVATE


@pytest.fixture
def networks(node):
    # The same subnet, so that only their being apart keeps them apart.
    for name in ("red", "blue"):
        node.api("POST", "/networks", {"name": name, "subnet": "10.9.0.0/24"}, status=201)
    yield
    node.clear()
    for name in ("red", "blue"):
        node.api("DELETE", f"/networks/{name}", status=204)


def member(joins, **options):
    return create(metadata={"coppice.networks": joins}, **options)


def reaches(sandbox, *targets):
    """Those of the HOST:PORTs at which the guest can connect."""
    tries = (f"timeout 8 bash -c '</dev/tcp/{it.replace(':', '/')}' && echo {it}" for it in targets)
    return sh(sandbox, " & ".join(f"({it})" for it in tries) + "; wait").split()


@pytest.mark.usefixtures("networks")
def test_members_reach_each_other_and_nothing_more(node):
    with no_leaks(node):
        server, client = member("red:db"), member("red", allow_internet_access=False)
        start_server(node, server)
        (place,) = node.api("GET", f"/sandboxes/{server.sandbox_id}")["networks"]
        by_name, by_address = f"db:{SERVER_PORT}", f"{place['address'][:-3]}:{SERVER_PORT}"
        assert sorted(reaches(client, by_name, by_address)) == [by_address, by_name]
        assert reaches(client, f"{OUTSIDE}:80", "www.outside.test:80", "10.9.0.1:8000") == []
        assert reaches(server, "www.outside.test:80") == ["www.outside.test:80"]
        assert "active endpoints" in node.error(409, "DELETE", "/networks/red")

        server.pause()
        node.restart("KILL")
        connect(server.sandbox_id)
        assert reaches(client, by_name) == [by_name]
        move = {"networks": [{"name": "blue", "address": "10.9.0.77"}]}
        node.api("PUT", f"/sandboxes/{client.sandbox_id}/networks", move, status=204)
        assert reaches(client, by_name, by_address) == []


@pytest.mark.usefixtures("networks")
def test_members_can_trade_addresses(node):
    server, client = member("red"), member("red")
    start_server(node, server)
    for sandbox, address in [(client, "10.9.0.50"), (server, "10.9.0.3"), (server, None)]:
        move = {"networks": [{"name": "red", "address": address}]}
        node.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/networks", move, status=204)
    assert reaches(client, f"10.9.0.3:{SERVER_PORT}") == [f"10.9.0.3:{SERVER_PORT}"]


def test_a_subnet_leads_nowhere_while_the_server_is_down(node, host):
    """Its packets would otherwise take the default route, past the member's policy."""
    node.api("POST", "/networks", {"name": "wide", "subnet": "10.0.0.0/8"}, status=201)
    sandbox = member("wide", allow_internet_access=False)
    detach(sandbox, f"while sleep 0.1; do echo x >/dev/udp/{PRIVATE[0]}/7; done")
    rules = f"""table ip seen {{ chain in {{
        type filter hook prerouting priority -400; ip daddr {PRIVATE[0]} counter; }}
    }}"""
    host.run("nft -f /dev/stdin", rules.encode())
    with node.stopped():
        time.sleep(3)
    assert "packets 0 " in host.run("nft list table ip seen; nft delete table ip seen")
    sandbox.kill()
    node.api("DELETE", "/networks/wide", status=204)


@pytest.mark.usefixtures("networks")
def test_bad_requests_and_other_keys(node):
    assert "already exists" in node.error(409, "POST", "/networks", {"name": "red"})
    public = {"name": "x", "subnet": "203.0.113.0/24"}
    assert "not a private" in node.error(400, "POST", "/networks", public)
    both = {"templateID": "base", "networks": [{"name": "red"}, {"name": "blue"}]}
    assert "overlap" in node.error(409, "POST", "/v2/sandboxes", both)
    other = copy.copy(node)
    other.key = node.cli_json("key create team")["key"]
    assert other.api("GET", "/networks") == []
    both["networks"] = [{"name": node.api("GET", "/networks/red")["networkID"]}]
    assert "not found" in other.error(404, "POST", "/v2/sandboxes", both)
    node.cli("key revoke team")
    assert node.states() == {}
