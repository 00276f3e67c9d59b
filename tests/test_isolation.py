"""What a guest may reach, and the jail around its VMM. Every address here is the lab's own."""

import re
import socket

import pytest

from lab import outside
from lab.census import status, vmm
from lab.guest import MIB, SERVER_PORT, create, sh, start_server
from lab.host import AGENT_PORT, OUTSIDE
from lab.util import PATIENCE, until

GUEST, GATEWAY = "169.254.0.2", "169.254.0.1"

# Prints those of its ADDRESS:PORT arguments that accept a connection.
PROBE = """
import socket, sys, time
attempts = {target: socket.socket() for target in sys.argv[1:]}
for target, attempt in attempts.items():
    attempt.setblocking(False)
    attempt.connect_ex((target.split(":")[0], int(target.split(":")[1])))
time.sleep(3)
for target, attempt in attempts.items():
    try:
        attempt.getpeername()
        print(target)
    except OSError:
        pass
"""


def reachable(sandbox, addresses, ports):
    """Also tries the one allowed host, to show that the probe works."""
    allowed = f"{OUTSIDE}:80"
    targets = " ".join(f"{address}:{port}" for address in addresses for port in ports)
    probe = f'python3 -S -c "$PROBE" {allowed} {targets}'
    first, *others = sh(sandbox, probe, envs={"PROBE": PROBE}).split()
    assert first == allowed
    return others


def addresses(host, prefix=""):
    listed = re.findall(r"inet ([\d.]+)", host.run(f"{prefix} ip -o -4 address"))
    return set(listed) - {"127.0.0.1"}


def test_dns_and_nat(host, sandbox):
    assert sh(sandbox, f"curl -sS http://{outside.NAME}/") == host.address
    assert sh(sandbox, "getent hosts absent.outside.test || echo unknown") == "unknown"
    assert f"nameserver {GATEWAY}" in sandbox.files.read("/etc/resolv.conf")


def test_udp(sandbox):
    echo = f"exec 3<>/dev/udp/{OUTSIDE}/{outside.ECHO_PORT}; echo ping >&3; head -c 5 <&3"
    assert sh(sandbox, echo) == "ping"


def test_private_ranges_are_blocked(host, sandbox):
    for address in outside.PRIVATE:
        assert host.run(f"wget -qO- http://{address}/") == host.address
    assert reachable(sandbox, outside.PRIVATE, [80]) == []


def test_the_firewall_comes_back_after_a_flush(host, sandbox):
    host.run("nft flush ruleset")
    until("the firewall", lambda: "coppice" in host.run("nft list tables"))
    assert reachable(sandbox, outside.PRIVATE, [80]) == []


@pytest.mark.parametrize("tool", ["nft", "iptables"])
def test_egress_survives_a_firewall_that_is_turned_on_later(host, sandbox, tool):
    if host.attempt(f"{tool} --version").status:
        pytest.skip(f"this host has no {tool}")
    chain = "chain inet site passing '{ type filter hook forward priority 0; policy drop; }'"
    turn_on, listing, turn_off = {
        "nft": (
            f"nft add table inet site; nft add {chain}",
            "nft list table inet site",
            "nft delete table inet site",
        ),
        "iptables": (
            "iptables -P FORWARD DROP",
            "iptables -S FORWARD",
            "iptables -P FORWARD ACCEPT; iptables -F FORWARD; nft delete table ip filter || true",
        ),
    }[tool]
    host.run(f"echo 0 >/proc/sys/net/ipv4/ip_forward; {turn_on}")
    try:
        until("the node's rules", lambda: len(re.findall(r"cop[*+]", host.run(listing))) == 2)
        assert reachable(sandbox, outside.PRIVATE, [80]) == []
        assert len(re.findall(r"cop[*+]", host.run(listing))) == 2
    finally:
        host.run(turn_off)


def test_links_take_no_room_in_the_arp_table(host, sandbox):
    sh(sandbox, f"curl -sS http://{OUTSIDE}/")
    inside = f"nsenter -t {vmm(host, sandbox.sandbox_id)} -n"
    for prefix, devices in (("", r"cop\d+"), (inside, "uplink|tap0")):
        entries = [line.split() for line in host.run(f"{prefix} cat /proc/net/arp").splitlines()]
        # The flags of a permanent entry.
        assert {it[2] for it in entries if re.fullmatch(devices, it[-1])} == {"0x6"}
    # 3 says that the MAC was given, so udev leaves it.
    kinds = "mount -t sysfs sys /mnt && cat /mnt/class/net/cop*/addr_assign_type"
    assert set(host.run(f"unshare -m sh -c '{kinds}'").split()) == {"3"}


def test_a_forged_source_gets_nowhere(host):
    forger = create()
    script = f"""
        ip address add 169.254.9.9/32 dev eth0
        /.coppice/bin/arping -qc1 -w2 -I eth0 -s 169.254.9.9 169.254.0.1 || echo unanswered
        curl -sm 3 --interface 169.254.9.9 {OUTSIDE} || echo dropped
        curl -sm 60 {OUTSIDE}
    """
    assert sh(forger, script, user="root").split() == ["unanswered", "dropped", host.address]
    for table in ("arp", "nf_conntrack"):
        held = host.attempt(f"cat /proc/{vmm(host, forger.sandbox_id)}/net/{table}").out
        assert "169.254.9.9" not in held


def test_segments_fit_a_link_with_a_small_mtu(host, sandbox):
    fetch = f"""import socket
server = socket.create_connection(("{OUTSIDE}", 8077), 60)
print(server.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG), len(server.makefile().read()))"""
    with socket.create_server((OUTSIDE, 8077)) as listener:
        listener.settimeout(PATIENCE)
        host.run("ip link set eth0 mtu 1300")
        try:
            client = sandbox.commands.run('python3 -S -c "$F"', background=True, envs={"F": fetch})
            with listener.accept()[0] as guest:
                assert guest.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) <= 1260
                guest.sendall(b"x" * 100_000)
            segment, received = map(int, client.wait().stdout.split())
        finally:
            host.run("ip link set eth0 mtu 1500")
    assert (segment <= 1260, received) == (True, 100_000)


def test_the_ports_of_the_node_are_blocked(node, host, sandbox):
    assert host.attempt(f"wget -qO- http://{host.address}:{node.port}/health").status == 0
    assert reachable(sandbox, {GATEWAY, *addresses(host)}, [node.port, AGENT_PORT]) == []


def test_other_sandboxes_are_blocked(node, host, sandbox):
    neighbour = create()
    start_server(node, neighbour)
    theirs = addresses(host, f"nsenter -t {vmm(host, neighbour.sandbox_id)} -n")
    assert theirs - {GATEWAY}
    assert reachable(sandbox, theirs, [SERVER_PORT, 49983, 983]) == []
    assert reachable(sandbox, [GUEST], [SERVER_PORT]) == []


def test_guest_code_cannot_use_the_control_port(sandbox):
    urls = " ".join(f"http://{address}:983/v1/sync" for address in ("127.0.0.1", GUEST))
    codes = sh(sandbox, f"curl -s -m 10 -X POST -w '\\n%{{http_code}}\\n' {urls} || true")
    assert len(re.findall(r"^(000|4\d\d)$", codes, re.MULTILINE)) == 2, codes


def test_the_jail(node, host, sandbox):
    pids = [vmm(host, each.sandbox_id) for each in (sandbox, create())]
    users = set()
    for pid in pids:
        facts = status(host, pid)
        (uid,) = set(facts["Uid"].split())
        users.add(uid)
        assert "0" not in [uid, *facts["Gid"].split(), *facts["Groups"].split()]
        assert {int(facts[kind], 16) for kind in ("CapPrm", "CapEff", "CapAmb")} == {0}
        assert (facts["NoNewPrivs"], facts["Seccomp"]) == ("1", "2")
        assert host.run(f"awk '$2 == \"/\" {{print $3}}' /proc/{pid}/mounts") == "tmpfs"
        assert host.attempt(f"test -e /proc/{pid}/root{node.data}/api-key").status == 1
    assert len(users) == 2
    for kind in ("mnt", "net"):
        assert len({host.run(f"readlink /proc/{p}/ns/{kind}") for p in [node.pid, *pids]}) == 3


def test_sandboxes_share_the_memory_of_their_template(node, host):
    def memory_files(pid):
        sizes = {}
        for line in host.run(f"cat /proc/{pid}/maps").splitlines():
            span, access, _, device, inode, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            if access == "rw-p" and inode != "0":
                sizes[device, inode] = sizes.get((device, inode), 0) + end - start
        # Firecracker unmaps the pages that a guest reports as free.
        return {file for file, size in sizes.items() if size >= 200 * MIB}

    # A restart empties the pool. A warm VM has run two shells, and so has written more pages.
    node.restart()
    first, second = (vmm(host, create().sandbox_id) for _ in range(2))
    assert memory_files(first) == memory_files(second) != set()
    private_kib = int(status(host, second, "smaps_rollup")["Anonymous"].split()[0])
    assert private_kib <= {"qemu": 64, "firecracker": 16}[host.engine] * 1024
