"""What a guest may reach, and the jail around its VMM. Every address here is the lab's own."""

import re

from lab import outside
from lab.census import status, vmm
from lab.guest import MIB, SERVER_PORT, create, sh, start_server
from lab.host import AGENT_PORT, OUTSIDE
from lab.util import until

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


def test_sandboxes_share_the_memory_of_their_template(host):
    def memory_files(pid):
        sizes = {}
        for line in host.run(f"cat /proc/{pid}/maps").splitlines():
            span, access, _, device, inode, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            if access == "rw-p" and inode != "0":
                sizes[device, inode] = sizes.get((device, inode), 0) + end - start
        # Firecracker unmaps the pages that a guest reports as free.
        return {file for file, size in sizes.items() if size >= 200 * MIB}

    first, second = (vmm(host, create().sandbox_id) for _ in range(2))
    assert memory_files(first) == memory_files(second) != set()
    private_kib = int(status(host, second, "smaps_rollup")["Anonymous"].split()[0])
    assert private_kib <= {"qemu": 64, "firecracker": 16}[host.engine] * 1024
