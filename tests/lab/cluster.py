"""Three nodes and two gateways, each on a host of its own, with PostgreSQL and S3."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from e2b import Sandbox

from .guest import connect, create
from .host import AGENT_PORT, OUTSIDE, Host
from .node import Node
from .postgres import Postgres
from .repository import AWS, Relay
from .util import until

TLS_PORT = 8443


class Gateway(Node):
    def start(self, flags: str | None = None, env: str = "") -> None:
        assert (flags, env, *self.more) == (None, "", "", ""), "a gateway takes no settings here"
        listen = f"--catalog {Postgres.url} --listen 0.0.0.0:{self.port}"
        self.pid = self.host.spawn(f"{self.host.coppice} gateway {listen}", self.log)
        until("the gateway to answer", self.healthy)


class Member(Node):
    def __init__(self, host: Host, name: str, store: Relay, uses_tls: bool = False) -> None:
        super().__init__(host)
        self.name = name
        # The test host is slow.
        lease = 8 if host.engine == "qemu" else 30
        self.joining = (
            f"--catalog {Postgres.url} --node-name {name} --lease-time {lease} --lost-time {lease}"
            f" --store 's3://lab/cluster?endpoint=http://{store.address}'"
        )
        flags = f"{self.joining} --advertise {self.url}"
        if uses_tls:
            flags = f"{self.joining} --advertise https://{host.address}:{TLS_PORT}"
            flags += f" --tls-listen 0.0.0.0:{TLS_PORT}"
        self.more = (flags, AWS)

    def point_sdk(self) -> None:
        """The SDK stays with its gateway."""

    def empty(self) -> None:
        """Leaves the folder of a stopped node with nothing but its assets."""
        self.host.run(f"cd {self.data} && rm -rf layers catalog.db* cluster.json")

    def create(self, template: str = "base", **options: Any) -> Sandbox:
        """The header goes with the create alone."""
        made = create(template, api_headers={"X-Coppice-Node": self.name}, **options)
        return connect(made.sandbox_id)

    def resume(self, sandbox: Sandbox) -> None:
        connect(sandbox.sandbox_id, api_headers={"X-Coppice-Node": self.name})

    @contextmanager
    def cut_off(self, *reachable: Node) -> Iterator[None]:
        """Drops all its traffic, but for the test's own and what comes from `reachable`."""
        clients = ", ".join([OUTSIDE, *(node.host.address for node in reachable)])
        ports = f"{{ {AGENT_PORT}, {self.port}, {TLS_PORT} }}"
        rules = f"""
            table ip cut {{
                chain in {{
                    type filter hook input priority 0
                    ip saddr {{ {clients} }} tcp dport {ports} accept
                    iifname eth0 drop
                }}
                chain out {{
                    type filter hook output priority 0
                    ip daddr {{ {clients} }} tcp sport {ports} accept
                    oifname eth0 drop
                }}
            }}
        """
        self.host.put(f"{self.host.home}/cut.nft", rules.encode())
        self.host.run(f"nft -f {self.host.home}/cut.nft")
        try:
            yield
        finally:
            self.host.run("nft delete table ip cut")


@dataclass
class Cluster:
    nodes: list[Member]
    gateways: list[Gateway]
    postgres: Postgres
    store: Relay

    @property
    def front(self) -> Gateway:
        """The gateway that the SDK uses."""
        return self.gateways[0]

    def states(self) -> dict[str, str]:
        return {node["nodeID"]: node["state"] for node in self.front.api("GET", "/nodes")}

    def info(self, sandbox: Sandbox) -> dict[str, Any]:
        """From the listing, which asks no node about it."""
        listed = self.front.listing("/v2/sandboxes")
        return next((it for it in listed if it["sandboxID"] == sandbox.sandbox_id), {})

    def holder(self, sandbox: Sandbox) -> str | None:
        return self.info(sandbox).get("nodeID")

    def mend(self) -> None:
        """Starts all that is down, and waits until every gateway can reach every node."""
        if not self.postgres.server:
            self.postgres.start()
        for each in (*self.nodes, *self.gateways):
            if not each.healthy():
                each.stop("KILL")
                each.start()
        for gateway in self.gateways:
            gateway.key = self.nodes[0].key
            for node in self.nodes:
                url, headers = f"{gateway.url}/ready", {"X-Coppice-Node": node.name}

                def ready(url: str = url, headers: dict[str, str] = headers) -> bool:
                    return self.front.http.get(url, headers=headers).is_success

                until(f"the node {node.name}", ready)
        self.front.point_sdk()
