"""Egress policy, against hosts that the lab makes."""

import pytest

from lab import outside
from lab.census import vmm
from lab.guest import connect, create, fork, sh
from lab.host import OUTSIDE
from lab.outside import ECHO_PORT, GKE_SERVICE, KUBERNETES_API, NAME, PRIVATE, SECOND, SERVICE
from lab.util import PATIENCE, until

ALL = "0.0.0.0/0"
GATEWAY = "169.254.0.1"
NEIGHBOUR = "neighbour.outside.test"


def greets(sandbox, *targets):
    """Those of the hosts, or HOST/PORTs, whose server the guest hears."""
    script = """for target; do
        case $target in */*) path=$target ;; *) path=$target/$PORT ;; esac
        (exec 3<>/dev/tcp/$path && read -r -t 20 -u 3 && echo $target) 2>/dev/null
    done; true"""
    return sh(
        sandbox, f"set -- {' '.join(targets)}; {script}", envs={"PORT": str(ECHO_PORT)}
    ).split()


def fetches(sandbox, *arguments):
    tries = (f"curl -skf -m 60 -o /dev/null {each} && echo yes || echo no" for each in arguments)
    return [answer == "yes" for answer in sh(sandbox, "; ".join(tries)).split()]


def test_no_internet_closes_dns_too(node):
    sandbox = create(allow_internet_access=False)
    assert greets(sandbox, OUTSIDE, "leak.wild.test") == []
    sh(sandbox, f"echo x >/dev/udp/{OUTSIDE}/53")
    assert "leak.wild.test" not in outside.queries
    assert sandbox.get_info().allow_internet_access is False
    expected = {f"tcp {OUTSIDE}:{ECHO_PORT}", f"udp {OUTSIDE}:53", "dns leak.wild.test"}
    path = f"/sandboxes/{sandbox.sandbox_id}/record"
    until("the refusals", lambda: expected <= node.api("GET", path)["refused"].keys())


def test_addresses_and_ranges(sandbox):
    sandbox.update_network({"deny_out": [SECOND]})
    assert greets(sandbox, OUTSIDE, SECOND, NAME) == [OUTSIDE, NAME]
    # Allowing a private range does not open it.
    sandbox.update_network({"deny_out": ["203.0.113.0/24"], "allow_out": [SECOND, "10.0.0.0/8"]})
    assert greets(sandbox, OUTSIDE, SECOND, PRIVATE[0]) == [SECOND]
    many = [f"198.51.{n // 100}.{n % 100 * 2}" for n in range(1000)]
    sandbox.update_network({"deny_out": [ALL], "allow_out": [*many, OUTSIDE]})
    assert greets(sandbox, OUTSIDE, SECOND) == [OUTSIDE]
    sandbox.update_network({})
    assert greets(sandbox, OUTSIDE, SECOND) == [OUTSIDE, SECOND]


def test_domains_open_names_and_not_their_addresses(sandbox):
    sandbox.update_network({"deny_out": [ALL], "allow_out": [NAME, "*.wild.test"]})
    assert (
        fetches(sandbox, f"http://{NAME}", f"https://{NAME}", "https://a.b.wild.test") == [True] * 3
    )
    shares_the_address = [
        f"--resolve {NEIGHBOUR}:{port}:{OUTSIDE} {scheme}://{NEIGHBOUR}"
        for scheme, port in (("http", 80), ("https", 443))
    ]
    assert not any(
        fetches(sandbox, *shares_the_address, f"http://{OUTSIDE}", "http://private.wild.test")
    )
    # Other protocols name no host, so they go by what the guest has looked up.
    assert greets(sandbox, "db.wild.test", NEIGHBOUR) == ["db.wild.test"]
    # But on those ports too, a name that is given counts.
    hidden = f"--resolve {NEIGHBOUR}:8000:{OUTSIDE} http://{NEIGHBOUR}:8000"
    assert fetches(sandbox, f"http://{NAME}:8000", hidden) == [True, False]
    assert NEIGHBOUR not in outside.queries


@pytest.mark.parametrize(
    "before", [{}, {"deny_out": [ALL], "allow_out": [NAME]}], ids=["direct", "gate"]
)
@pytest.mark.parametrize("stays_open", [False, True])
def test_a_new_policy_ends_the_connections_that_it_forbids(sandbox, before, stays_open):
    sandbox.update_network(before)
    script = f"""
        exec 3<>/dev/tcp/{NAME}/{ECHO_PORT}; head -n 1 <&3
        read -r; (echo x >&3; head -n 1 <&3) 2>&1; true
    """
    talk = sandbox.commands.run(script, background=True, stdin=True, timeout=PATIENCE)
    assert next(iter(talk))[0] == "hello\n"
    sandbox.update_network({"allow_internet_access": stays_open})
    sandbox.commands.send_stdin(talk.pid, "\n")
    assert ("\nx\n" in talk.wait().stdout) == stays_open


def test_the_policy_is_kept_over_pause_fork_and_restart(node):
    sandbox = create(network={"deny_out": [ALL], "allow_out": [NAME]})
    (child,) = fork(sandbox, 1)
    sandbox.pause()
    node.restart("KILL")
    for each in (connect(sandbox.sandbox_id), child):
        assert greets(each, SECOND, NAME, "x.wild.test") == [NAME]
        assert each.get_info().network["allow_out"] == [NAME]


def test_what_the_operator_opens(node, host):
    greeter = "-e /bin/echo hello"
    servers = [
        host.spawn(f"busybox nc -ll -p {port} {greeter}", "/dev/null")
        for port in (9001, 9002, 9003)
    ]
    always = [f"{PRIVATE[1]}:{ECHO_PORT}", f"{host.address}:9001", "127.0.0.1:9002"]
    kept = [PRIVATE[1], f"{host.address}/9001", f"{GATEWAY}/9002"]
    optional = [PRIVATE[0], f"{GATEWAY}/9003"]
    closed = [PRIVATE[2], f"{host.address}/9003"]
    flags = f"--open {PRIVATE[0]}/30,203.0.113.0/24,localhost:9003 --always-open {','.join(always)}"
    try:
        with node.configured(flags):
            sandbox = create()
            assert greets(sandbox, *kept, *optional, *closed) == kept + optional
            assert fetches(sandbox, f"http://{PRIVATE[1]}") == [False]
            sandbox.update_network({"allow_internet_access": False})
            assert greets(sandbox, *kept, *optional, *closed, OUTSIDE) == kept
        assert greets(sandbox, *kept) == []
    finally:
        host.run(f"kill {' '.join(map(str, servers))}")


def test_what_the_operator_closes_and_the_services_of_a_cluster(node, host, sandbox):
    sandbox.update_network({})
    public, private = [OUTSIDE, SECOND, KUBERNETES_API, SERVICE], PRIVATE[:2]
    assert host.run(f"wget -qO- http://{GKE_SERVICE}/") == host.address
    assert greets(sandbox, *public, GKE_SERVICE) == public
    flags = f"--open 10.0.0.0/8,172.16.0.0/12 --close {SECOND},10.77.0.0/16"
    with node.configured(flags, f"KUBERNETES_SERVICE_HOST={KUBERNETES_API}"):
        sandbox.update_network({"allow_out": [SECOND, SERVICE]})
        assert greets(sandbox, *public, *private) == [OUTSIDE, PRIVATE[1]]
        # The second name leads to SECOND, and the node would make the connection.
        sandbox.update_network({"deny_out": [ALL], "allow_out": [NAME, "*.wild.test"]})
        assert fetches(sandbox, f"http://{NAME}", "http://a.wild.test") == [True, False]


def test_a_bad_policy_changes_nothing(node, sandbox):
    sandbox.update_network({"deny_out": [SECOND]})
    path = f"/sandboxes/{sandbox.sandbox_id}/network"
    for field, value in (
        ("allowOut", ["https://a.test"]),
        ("allowOut", ["a.test"]),
        ("denyOut", ["a.test"]),
        ("denyOut", [SECOND] * 1025),
        ("egressProxy", {}),
    ):
        assert field in node.error(400, "PUT", path, {field: value})
    assert greets(sandbox, OUTSIDE, SECOND) == [OUTSIDE]


# Starts a flow to each of many ports of its argument.
FLOWS = """
import socket, sys
sender = socket.socket(type=socket.SOCK_DGRAM)
for port in range(20000, 28000):
    sender.sendto(b"", (sys.argv[1], port))
"""


def test_a_guest_cannot_fill_a_connection_table(node, host, sandbox):
    sandbox.update_network({})
    limit, guest = 4096, create()
    inside = f"nsenter -t {vmm(host, guest.sandbox_id)} -n"

    def flood(address, prefix):
        """By how much that makes the table of a namespace grow."""
        count = f"{prefix} cat /proc/sys/net/netfilter/nf_conntrack_count"
        before = int(host.run(count))
        sh(guest, f'python3 -S -c "$FLOWS" {address}', envs={"FLOWS": FLOWS})
        return int(host.run(count)) - before

    # Or a slow guest's first flows would expire before its last.
    host.run(f"{inside} sh -c 'echo 600 >/proc/sys/net/netfilter/nf_conntrack_udp_timeout'")
    assert limit / 2 < flood(OUTSIDE, inside) < limit + 100
    assert flood(GATEWAY, inside) < limit / 2
    assert sh(guest, f"getent hosts {NAME}").split()[0] == OUTSIDE
    assert sh(sandbox, f"curl -sS http://{OUTSIDE}/") == host.address
    refused = node.api("GET", f"/sandboxes/{guest.sandbox_id}/record")["refused"]
    assert any(target.startswith(f"udp {OUTSIDE}:2") for target in refused)

    # The host's limit holds without the namespace's.
    guest = create()
    host.run(f"nsenter -t {vmm(host, guest.sandbox_id)} -n nft flush chain ip coppice limits")
    assert flood(SECOND, "") < limit + 100
