"""One cluster serves the whole run. It grows out of a single node, whose work is moved into it."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from e2b import Volume

from lab.cluster import Cluster, Gateway, Member
from lab.guest import Marks, create, mark
from lab.host import ADDRESS, Host
from lab.machine import machine
from lab.node import Node
from lab.postgres import postgres
from lab.repository import AWS, await_uploads, s3
from lab.util import LOGS


@dataclass
class Heritage:
    """What the single node had."""

    key: str
    paused: str
    marks: Marks


def live_alone(host: Host) -> Heritage:
    node = Node(host)
    node.setup()
    # With a repository of its own, which the move must read.
    node.more = ("--cache-size 4G", "")
    node.start()
    sandbox = create(metadata={"from": 'a "single" node'})
    heritage = Heritage(node.cli_json("key create old")["key"], sandbox.sandbox_id, mark(sandbox))
    sandbox.create_snapshot(name="heirloom")
    Volume.create("heirloom")
    await_uploads(node)
    node.cli("drain")
    node.await_exit()
    return heritage


@pytest.fixture(scope="session")
def heritage(host: Host) -> Heritage:
    return live_alone(host)


@pytest.fixture(scope="session")
def cluster(host: Host, heritage: Heritage) -> Iterator[Cluster]:
    with ExitStack() as stack:

        def another(engine: str, number: int) -> Host:
            return stack.enter_context(machine(engine, address=f"{ADDRESS}{number}"))

        store, catalog = (
            stack.enter_context(s3(host.scratch / "s3")),
            stack.enter_context(postgres()),
        )
        nodes = [
            Member(host, "a", store),
            Member(another(host.engine, 1), "b", store),
            Member(another(host.engine, 2), "c.tls", store, uses_tls=True),
        ]
        gateways = [Gateway(another("qemu", number)) for number in (3, 4)]
        host.run(f"{AWS} {host.coppice} migrate --data-dir {nodes[0].data} {nodes[0].joining}")
        for node in nodes[1:]:
            node.empty()
        cluster = Cluster(nodes, gateways, catalog, store)
        try:
            cluster.mend()
            yield cluster
        finally:
            for each in (*nodes, *gateways):
                log = LOGS / f"{host.engine}-cluster-{each.host.number}.log"
                log.write_text(each.log_tail(100_000))


@pytest.fixture(autouse=True)
def tidy(cluster: Cluster, heritage: Heritage) -> Iterator[None]:
    yield
    cluster.mend()
    for sandbox in cluster.front.states().keys() - {heritage.paused}:
        cluster.front.request("DELETE", f"/sandboxes/{sandbox}")
