"""Networks between the sandboxes of one key, through the node's own API."""

import copy

import pytest

from lab.census import no_leaks
from lab.guest import SERVER_PORT, connect, create, sh, start_server
from lab.host import OUTSIDE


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
