"""A Coppice node on a host: its life, its API, its CLI and its files."""

import json
import os
import shlex
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from .host import OUTSIDE, Host, Result
from .util import COPPICE, LOGS, PATIENCE, until

# Nothing listens here, so `coppice setup` downloads no Firecracker.
NO_DOWNLOAD = "COPPICE_FIRECRACKER_URL=http://127.0.0.1:1/firecracker.tgz"
# Only a probe tells a waiting request that the host lost its power.
KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
]


class Node:
    def __init__(self, host: Host, folder: str = "seed") -> None:
        self.host = host
        self.data = f"{host.home}/{folder}"
        self.log = host.log
        # See `Steps` in the orchestrator.
        self.fault_file = f"{host.home}/fault"
        self.port = 8000
        self.pid: int | None = None
        self.key = ""
        # More flags and variables for `serve`.
        self.more = ("", "")
        self.flags = f"--data-dir {self.data} --engine {host.engine} --block {host.block}"
        # The test host has one CPU. Elsewhere the defaults are under test.
        self.size = "--cpus 1" if host.engine == "firecracker" else ""
        unpooled = httpx.Limits(max_keepalive_connections=0)
        transport = httpx.HTTPTransport(limits=unpooled, socket_options=KEEPALIVE)
        self.http = httpx.Client(timeout=PATIENCE, trust_env=False, transport=transport)

    @property
    def url(self) -> str:
        return f"http://{self.host.address}:{self.port}"

    def setup(self) -> None:
        command = f"{NO_DOWNLOAD} {self.host.coppice} setup {self.flags} {self.size}"
        self.host.run(command, timeout=3 * PATIENCE)

    def start(self, flags: str | None = None, env: str = "") -> None:
        """Starts the server, and points the SDK at it. `flags` replaces the usual ones."""
        if flags is None:
            flags = f"{self.flags} {self.size} --listen 0.0.0.0:{self.port} --dns {OUTSIDE}"
            flags += f" --fault-file {self.fault_file} {self.more[0]}"
        env = f"COPPICE_LOG={os.environ.get('LAB_LOG', 'info')} {env} {self.more[1]}"
        pid = self.pid = self.host.spawn(f"env {env} {self.host.coppice} serve {flags}", self.log)

        def up() -> bool:
            if not self.host.alive(pid):
                raise RuntimeError(f"the server exited:\n{self.log_tail()}")
            return self.healthy()

        until("the server to answer", up)
        self.key = self.host.run(f"cat {self.data}/api-key")
        self.point_sdk()

    def point_sdk(self) -> None:
        os.environ.pop("E2B_DEBUG", None)
        os.environ.update(
            E2B_API_KEY=self.key,
            E2B_API_URL=self.url,
            E2B_SANDBOX_URL=self.url,
            E2B_VOLUME_API_URL=self.url,
            E2B_DOMAIN="localhost",
        )

    def healthy(self) -> bool:
        try:
            return self.http.get(f"{self.url}/health").is_success
        except httpx.TransportError:
            return False

    def stop(self, signal: str = "TERM") -> None:
        if self.pid is not None:
            self.host.attempt(f"kill -{signal} {self.pid}")
        self.await_exit()

    def await_exit(self) -> None:
        if (pid := self.pid) is not None:
            until("the server to exit", lambda: not self.host.alive(pid))
        self.pid = None

    def restart(self, signal: str = "TERM") -> None:
        self.stop(signal)
        self.start()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.restart()

    @contextmanager
    def configured(self, flags: str, env: str = "") -> Iterator[None]:
        self.more = (flags, env)
        try:
            self.restart()
            yield
        finally:
            self.more = ("", "")
            self.restart()

    @contextmanager
    def fault(self, fault: str) -> Iterator[Callable[[], int]]:
        """Injects a fault, such as `fail pause.sync`. What it yields counts how often that hit."""

        def hits() -> int:
            return int(self.host.attempt(f"grep -c 'fault: {fault}' {self.log}").out)

        before = hits()
        self.host.put(self.fault_file, fault.encode())
        try:
            yield lambda: hits() - before
        finally:
            self.host.run(f"rm {self.fault_file}")

    def forget_builds(self) -> None:
        """Removes every template but `base`, and empties the cache."""
        self.clear()
        for name in self.templates() - {"base"}:
            self.api("DELETE", f"/templates/{name}", status=204)
        with self.configured("--cache-time 0"):
            time.sleep(3)

    def power_cut(self) -> None:
        """Cuts the host's power, then brings it and the node back."""
        self.host.power_off()
        self.host.boot()
        # The SDK pools its connections, and nothing told it that they are gone.
        self.port += 1
        self.start()

    def log_tail(self, lines: int = 60) -> str:
        return self.host.attempt(f"tail -n {lines} {self.log}").out

    def request(self, method: str, path: str, body: Any = None, **options: Any) -> httpx.Response:
        headers = {"X-API-Key": self.key, "Content-Type": "application/json"}
        return self.http.request(method, self.url + path, json=body, headers=headers, **options)

    def api(self, method: str, path: str, body: Any = None, *, status: int = 200) -> Any:
        """The JSON answer to a request that must get `status`."""
        response = self.request(method, path, body)
        assert response.status_code == status, f"{method} {path}: {response} {response.text}"
        return response.json() if response.content else None

    def error(self, status: int, method: str, path: str, body: Any = None) -> str:
        """The message of a request that must be refused with `status`."""
        answer = self.api(method, path, body, status=status)
        assert answer["code"] == status
        return str(answer["message"])

    def listing(self, path: str) -> list[Any]:
        """Every page of a list."""
        entries: list[Any] = []
        query: dict[str, str] = {}
        while True:
            page = self.request("GET", path, params=query).raise_for_status()
            entries += page.json()
            if "X-Next-Token" not in page.headers:
                return entries
            query = {"nextToken": page.headers["X-Next-Token"]}

    def scrape(self) -> Counter[tuple[str, ...]]:
        """Prometheus metrics, by their name and the values of their labels."""
        page = self.http.get(f"{self.url}/metrics", headers={"Authorization": f"Bearer {self.key}"})
        families = text_string_to_metric_families(page.raise_for_status().text)  # type: ignore[no-untyped-call]
        samples = (sample for family in families for sample in family.samples)
        return Counter({(it.name, *it.labels.values()): it.value for it in samples})

    def states(self) -> dict[str, str]:
        return {entry["sandboxID"]: entry["state"] for entry in self.listing("/v2/sandboxes")}

    def snapshots(self) -> set[str]:
        return {entry["snapshotID"] for entry in self.listing("/snapshots")}

    def templates(self) -> set[str]:
        return {name for entry in self.listing("/v2/templates") for name in entry["names"]}

    def clear(self, keep: frozenset[str] = frozenset()) -> None:
        """Removes every sandbox and snapshot, but for the sandboxes in `keep`."""
        for sandbox in self.states().keys() - keep:
            self.request("DELETE", f"/sandboxes/{sandbox}")
        for snapshot in self.snapshots():
            self.api("DELETE", f"/templates/{snapshot.replace('/', '%2F')}", status=204)

    def layers(self) -> dict[str, int]:
        """The bytes on disk of each sealed layer, by file name."""
        listed = self.host.attempt(f"cd {self.data}/layers && stat -c '%n %b' *").out
        return {name: int(blocks) * 512 for name, blocks in map(str.split, listed.splitlines())}

    def layers_since(self, before: dict[str, int]) -> dict[str, int]:
        return {name: size for name, size in self.layers().items() if name not in before}

    def cli_env(self) -> dict[str, str]:
        """An environment in which the CLI finds this node, and nobody's real settings."""
        home = self.host.scratch / "client"
        home.mkdir(exist_ok=True)
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "COPPICE_URL": self.url,
            "COPPICE_API_KEY": self.key,
        }

    def try_cli(self, line: str, stdin: str = "", env: dict[str, str] | None = None) -> Result:
        """Runs the CLI on this machine, as a client of the node."""
        done = subprocess.run(
            [COPPICE, *shlex.split(line)],
            input=stdin,
            env=self.cli_env() if env is None else env,
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE,
            check=False,
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def cli(self, line: str, stdin: str = "") -> str:
        done = self.try_cli(line, stdin)
        assert done.status == 0, f"coppice {line}: {done}"
        return done.out

    def cli_json(self, line: str) -> Any:
        return json.loads(self.cli(line))


@contextmanager
def running_node(host: Host, size: str = "") -> Iterator[Node]:
    """A node that is set up and serving. Its log is kept."""
    node = Node(host)
    node.size += f" {size}"
    node.setup()
    try:
        node.start()
        yield node
        node.clear()
        node.stop()
    finally:
        (LOGS / f"{host.engine}-node.log").write_text(node.log_tail(100_000))
