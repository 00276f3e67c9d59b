"""What a node holds on its host, as seen from outside it."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

from .host import Host
from .node import Node
from .util import until

# The programs of the host itself.
FIXTURES = {"busybox", "sh", "nc", "tail", "cat", "rm", "docker-registry"}


def processes(host: Host) -> dict[int, list[str]]:
    """The command line of every live process but the host's own."""
    listed = host.attempt("tail -v -n +1 /proc/[0-9]*/cmdline").out
    _, *parts = re.split(r"\n?==> /proc/(\d+)/cmdline <==\n", listed)
    lines = {int(pid): line.split("\0") for pid, line in zip(parts[::2], parts[1::2], strict=True)}
    return {
        pid: argv
        for pid, argv in lines.items()
        if argv[0] and PurePath(argv[0]).name not in FIXTURES
    }


def status(host: Host, pid: int, file: str = "status") -> dict[str, str]:
    lines = host.run(f"cat /proc/{pid}/{file}").splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def spares_taken(host: Host, sandbox_id: str) -> list[str]:
    """The names of the spares on which a sandbox has started, oldest first."""
    lines = host.attempt(f"grep 'takes a spare' {host.log} | grep -F -e {sandbox_id}").out
    # A line may begin with the request's own sandbox, which in a fork is the parent.
    return re.findall(rf"takes a spare.*{re.escape(sandbox_id)}.*?(spare-\w+)", lines)


def vm_names(host: Host, sandbox_id: str) -> list[str]:
    """How the names of a sandbox's VMMs and cgroups begin. A spare keeps its name when taken."""
    return [sandbox_id, *spares_taken(host, sandbox_id)]


def matching(host: Host, *words: str) -> list[int]:
    """The processes that have any of `words` in their command line."""
    lines = {pid: " ".join(argv) for pid, argv in processes(host).items()}
    return [pid for pid, line in lines.items() if any(word in line for word in words)]


def all_vmms(host: Host) -> list[int]:
    """Those of warm VMs, spares and builds too."""
    return matching(host, "-no-user-config" if host.engine == "qemu" else "--api-sock")


def vmms(host: Host, sandbox_id: str) -> list[int]:
    return matching(host, *vm_names(host, sandbox_id))


def vmm(host: Host, sandbox_id: str) -> int:
    (pid,) = vmms(host, sandbox_id)
    return pid


def cgroups(host: Host, sandbox_id: str) -> list[str]:
    """The folders of a sandbox's cgroup: one in version 2, and one for each controller in 1."""
    names = " -o ".join(f"-name '{name}*'" for name in vm_names(host, sandbox_id))
    find = f"find /sys/fs/cgroup -type d -path '*/{host.cgroup}/*' \\( {names} \\)"
    # The search fails if any cgroup of the machine is removed meanwhile.
    return host.attempt(find).out.split()


def await_one_vmm_each(node: Node) -> None:
    """Waits until the VMMs are exactly those of the running sandboxes and of the node's pools."""
    host = node.host

    def match() -> bool:
        pools = node.api("GET", "/node/memory")
        # QEMU cannot start before its VM is known, so its spares have no process.
        pooled = pools["warm"] + (pools["spares"] if host.engine == "firecracker" else 0)
        others = [argv for pid, argv in processes(host).items() if pid != node.pid]
        lines = [" ".join(argv) for argv in others if argv[1:2] not in (["blockd"], ["spawner"])]
        running = [name for name, state in node.states().items() if state == "running"]
        return len(lines) == len(running) + pooled and all(
            any(name in "".join(lines) for name in vm_names(host, each)) for each in running
        )

    until("one VMM for each running sandbox, warm VM and spare", match)


def block_daemon(host: Host) -> tuple[int, int]:
    """The keeper and its worker."""

    def both() -> tuple[int, int] | None:
        pids = [pid for pid, argv in processes(host).items() if "blockd" in argv[1:2]]
        parents = {pid: int(status(host, pid)["PPid"]) for pid in pids}
        return next(((parent, pid) for pid, parent in parents.items() if parent in pids), None)

    return until("the block daemon", both)


def census(node: Node) -> Counter[str]:
    host = node.host
    running = processes(host)
    daemons = " ".join(f"/proc/{pid}/fd" for pid in running)
    probes = {
        "zombies": "cat /proc/[0-9]*/stat | grep ') Z '",
        "interfaces": "ip -o link | grep ' cop[0-9]'",
        # Without the elements of sets, which are counters that the kernel drops by itself.
        "firewall lines": "nft --terse list ruleset",
        "ublk devices": "ls /dev | grep '^ublk[bc]'" if host.block == "ublk" else "true",
        "cgroups": f"find /sys/fs/cgroup -type d -path '*/{host.cgroup}/*'",
        "mounts": f"grep {node.data}/ /proc/mounts",
        "files": f"find {node.data} ! -name 'catalog.db*'",
        "descriptors": f"find {daemons} -type l" if daemons else "true",
        # Idle connections from the tests' own clients are not the node's to close.
        "clients": f"awk '$2 ~ /:{node.port:04X}$/ && $4 == \"01\"' /proc/net/tcp",
    }
    lines = host.run("\n".join(f"{probe} | wc -l" for probe in probes.values())).split()
    counts = Counter(dict(zip(probes, map(int, lines), strict=True)))
    counts["descriptors"] -= counts.pop("clients")
    counts["processes"] = len(running)
    return counts


def settled_census(node: Node) -> Counter[str]:
    """A node frees things in the background, so wait until nothing changes."""
    seen: list[Counter[str]] = []

    def steady() -> bool:
        time.sleep(0.5)
        seen.append(census(node))
        return seen[-3:] == [seen[-1]] * 3

    until("the census to settle", steady)
    return seen[-1]


@contextmanager
def short_of_memory(host: Host) -> Iterator[None]:
    """Shows the host's nodes the first sign of memory pressure, on which they empty their pools."""
    fake = f"{host.home}/meminfo"
    host.put(fake, f"MemTotal: {1280 << 10} kB\nMemAvailable: {300 << 10} kB\n".encode())
    host.run(f"mount -o bind {fake} /proc/meminfo")
    try:
        yield
    finally:
        host.run("umount -l /proc/meminfo")


@contextmanager
def no_leaks(node: Node) -> Iterator[None]:
    """Once its sandboxes and snapshots are removed, the node holds no more than it did before.

    The pools work as usual meanwhile, and are empty at both counts. At the second the server has
    emptied them itself, since a restart would also clean up after a warm VM or spare that leaked.
    """
    node.restart()
    # The first start and capture open files that stay open. Two starts are too few to fill a pool.
    first = node.api("POST", "/v2/sandboxes", {"templateID": "base"}, status=201)
    node.api("POST", f"/sandboxes/{first['sandboxID']}/fork", {"count": 1}, status=201)
    node.clear()
    before = settled_census(node)
    yield
    node.clear()
    with short_of_memory(node.host):
        with suppress(TimeoutError):
            until("the node to free everything", lambda: not census(node) - before, timeout=60)
            return
        raise AssertionError(f"leaked {dict(census(node) - before)}, on top of {dict(before)}")
