"""A machine for a node to run on, driven through a BusyBox shell on a TCP port."""

import os
import shlex
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .util import COPPICE, PATIENCE, SEED, call, program, until

AGENT = Path(__file__).with_name("agent.sh")
AGENT_PORT = 7000
BRIDGE = "lab"
OUTSIDE = "203.0.113.1"
ADDRESS = "203.0.113.2"


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str


def connect_lab() -> None:
    """Makes the link that hosts plug into."""
    if os.environ.get("COPPICE_LAB") != "1":
        raise RuntimeError("this changes the network: run it under scripts/isolated, or by make")
    call("ip", "link", "add", BRIDGE, "address", "02:00:00:00:00:01", "type", "bridge")
    call("ip", "address", "add", f"{OUTSIDE}/24", "dev", BRIDGE)
    call("ip", "link", "set", BRIDGE, "up")


def copy_seed(to: Path) -> None:
    """A data folder in which `coppice setup` needs no network, and at most boots `base` again."""
    to.mkdir(parents=True)
    for part in (SEED / "assets", SEED / "layers"):
        if part.exists():
            call("cp", "-al", part, to)
    for part in SEED.glob("catalog.db*"):
        call("cp", part, to)


class Host(ABC):
    """It has processes, mounts and a network of its own, so a census of it counts only the node.

    `scratch` is a folder on this machine. `home` is a folder on the host, with the seed in `seed`.
    """

    engine: str
    block: str
    home: str
    coppice: str

    def __init__(self, scratch: Path, address: str) -> None:
        self.scratch, self.address = scratch, address
        self.number = int(address.rpartition(".")[2])
        # Its port on the bridge.
        self.link, self.mac = f"host{self.number}", f"02:00:00:00:00:{self.number:02x}"
        self.console = scratch / "console.log"
        # Its nodes' cgroups go under this one.
        self.cgroup = f"coppice-{scratch.name}"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def log(self) -> str:
        """The file to which all its nodes log."""
        return f"{self.home}/node.log"

    @abstractmethod
    def boot(self) -> None: ...

    def _launch(self, *argv: str | Path) -> int:
        env = {k: v for k, v in os.environ.items() if not k.startswith(("COPPICE_", "E2B_"))}
        env["COPPICE_CGROUP"] = self.cgroup
        with self.console.open("ab") as log:
            self._process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            )
        return self._process.pid

    def _await_agent(self) -> None:
        def answers() -> bool:
            if self._process is None or self._process.poll() is not None:
                raise RuntimeError(f"the host stopped:\n{self.console.read_text()[-4000:]}")
            with socket.socket() as probe:
                probe.settimeout(0.5)
                return probe.connect_ex((self.address, AGENT_PORT)) == 0

        until(f"the host to boot (see {self.console})", answers)

    def power_off(self) -> None:
        """Ends everything on the host at once, with no shutdown."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def attempt(self, script: str, stdin: bytes = b"", timeout: float = PATIENCE) -> Result:
        with socket.create_connection((self.address, AGENT_PORT), timeout) as channel:
            channel.sendall(script.encode() + b"\0" + stdin)
            channel.shutdown(socket.SHUT_WR)
            with channel.makefile("rb") as reply:
                status, *sizes = map(int, reply.readline().split())
                out, err = (reply.read(size).decode(errors="replace") for size in sizes)
        return Result(status, out, err)

    def run(self, script: str, stdin: bytes = b"", timeout: float = PATIENCE) -> str:
        """Runs a shell script that must succeed, and returns its output."""
        done = self.attempt(script, stdin, timeout)
        if done.status:
            raise RuntimeError(f"`{script}` exited with {done.status}: {done.out}{done.err}")
        return done.out.strip()

    def spawn(self, command: str, log: str) -> int:
        """Starts a program in a session of its own, and returns its PID."""
        return int(self.run(f"setsid {command} </dev/null >>{log} 2>&1 & echo $!"))

    def alive(self, pid: int) -> bool:
        return self.attempt(f"grep -q '^State:.[^Z]' /proc/{pid}/task/*/status").status == 0

    def put(self, path: str, content: bytes, mode: int = 0o644) -> None:
        path = shlex.quote(path)
        self.run(f'mkdir -p "$(dirname {path})" && cat >{path} && chmod {mode:o} {path}', content)

    @contextmanager
    def fillable(self, folder: str) -> Iterator[None]:
        """Puts an unused folder on a file system that a test may fill."""
        spare = f"{self.home}/small"
        size = int(self.run(f"du -sm {folder}").split()[0]) + 1024
        self.run(
            f"mkdir -p {spare} && mount -t tmpfs -o size={size}m small {spare}"
            f" && cp -a {folder}/. {spare} && mount -o move {spare} {folder}"
        )
        try:
            yield
        finally:
            self.run(f"umount -l {folder}")


class NamespaceHost(Host):
    """Namespaces on this machine, behind a veth. Its node runs QEMU and FUSE."""

    engine = "qemu"
    block = "fuse"

    def __init__(self, scratch: Path, address: str = ADDRESS) -> None:
        super().__init__(scratch, address)
        self.home = str(scratch)
        self.coppice = str(scratch / "coppice")
        call("cp", COPPICE, self.coppice)
        copy_seed(scratch / "seed")

    def boot(self) -> None:
        busybox = program("busybox")
        init = f"""
            export AGENT_DIR={self.home}/agent
            mkdir -p $AGENT_DIR
            until ip link set eth0 up 2>/dev/null; do sleep 0.05; done
            ip link set lo up
            ip address add {self.address}/24 dev eth0
            ip route add default via {OUTSIDE}
            nc -ll -p {AGENT_PORT} -e {busybox} sh {AGENT} &
            wait
        """
        namespaces = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        pid = self._launch("unshare", *namespaces, busybox, "sh", "-c", init)
        ours = Path("/proc/self/ns/net").readlink()
        until("the namespaces", lambda: Path(f"/proc/{pid}/ns/net").readlink() != ours)
        until(
            "the last boot's link to go",
            lambda: self.link not in dict(socket.if_nameindex()).values(),
        )
        call(
            "ip",
            "link",
            "add",
            self.link,
            "type",
            "veth",
            "peer",
            "eth0",
            "address",
            self.mac,
            "netns",
            str(pid),
        )
        call("ip", "link", "set", self.link, "master", BRIDGE, "up")
        self._await_agent()

    def power_off(self) -> None:
        """Cgroups are the one thing that no namespace takes with it."""
        super().power_off()

        def removed() -> bool:
            tops = list(Path("/sys/fs/cgroup").rglob(self.cgroup))
            for folder, _, _ in (entry for top in tops for entry in os.walk(top, topdown=False)):
                with suppress(OSError):
                    Path(folder).rmdir()
            return not tops

        until("the host's cgroups to empty", removed)
