"""What a cluster takes from its repository, and what it leaves there."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.guest import connect, mark, marks, sh
from lab.util import until


def fetched_by_a_cold_start(cluster, nodes):
    for node in cluster.nodes:
        cluster.front.cli(f"drain {node.name}")
        node.await_exit()
        node.empty()
    cluster.postgres.sql("TRUNCATE traces, readers")
    cluster.mend()

    def start(node):
        sandbox = node.create()
        sh(sandbox, "python3 -c 'import json'")
        sandbox.kill()

    before = cluster.store.answered_bytes
    with ThreadPoolExecutor() as pool:
        list(pool.map(start, nodes))
    return cluster.store.answered_bytes - before


@pytest.mark.slow
def test_three_nodes_fetch_little_more_than_one(cluster):
    one = fetched_by_a_cold_start(cluster, cluster.nodes[:1])
    three = fetched_by_a_cold_start(cluster, cluster.nodes)
    print(f"one node fetched {one} bytes, and three {three}: {three / one:.2f}x")
    assert one > 1 << 20
    assert three <= 1.3 * one


def test_an_object_goes_only_when_it_has_long_been_unused(cluster):
    front, (a, b, _), sql = cluster.front, cluster.nodes, cluster.postgres.sql

    def objects():
        return {path.name for path in (a.host.scratch / "s3/lab/cluster/layers").glob("*/*")}

    def collect_an_hour_later():
        front.cli("gc")
        sql("UPDATE unused SET since = since - interval '61 minutes'")
        front.cli("gc")

    source = a.create()
    made, before = mark(source), objects()
    snapshot = source.create_snapshot().snapshot_id
    new, user = objects() - before, b.create(snapshot)
    source.kill()
    front.api("DELETE", f"/templates/{snapshot}", status=204)
    collect_an_hour_later()
    assert new
    assert new <= objects()
    assert marks(user) == made
    user.kill()
    front.cli("gc")
    assert new <= objects()
    until("them to go", lambda: collect_an_hour_later() or not new & objects())
    assert sh(b.create(), "echo base stays") == "base stays"


def test_a_sweep_spares_a_layer_that_is_not_yet_pinned(cluster):
    a = cluster.nodes[0]
    sandbox = a.create()
    made = mark(sandbox)
    with ThreadPoolExecutor() as pool:
        with a.fault("hold capture.unpinned") as reached:
            pause = pool.submit(sandbox.pause)
            until("the capture to write its layer", reached)
            a.api("POST", "/node/gc", {})
        assert pause.result()
    assert marks(connect(sandbox.sandbox_id)) == made
