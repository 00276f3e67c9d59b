"""Work is done once, and told at least once, whichever node fails."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import SandboxException

from lab.guest import create
from lab.util import until
from lab.webhooks import receiver


def test_a_create_that_its_node_broke_off_is_not_sent_again(cluster):
    b, scraper = cluster.nodes[1], copy.copy(cluster.front)
    scraper.key = cluster.front.cli("key metrics").strip()
    scraper.error(403, "GET", "/v2/sandboxes")
    before = scraper.scrape()
    b.host.put(b.fault_file, b"crash record.begin")
    try:
        with pytest.raises(SandboxException, match="may have been carried out"):
            create(api_headers={"X-Coppice-Node": b.name})
    finally:
        b.host.run(f"rm {b.fault_file}")
    added = scraper.scrape() - before
    failed = {it[2]: n for it, n in added.items() if it[0].endswith("_count") and it[2] >= "500"}
    assert failed == {"500": 1}


def test_a_fork_is_made_once_through_any_front(cluster):
    front, source = cluster.front, cluster.nodes[0].create()
    before = front.states().keys()

    def ask(each):
        headers = {"X-API-Key": front.key, "Idempotency-Key": "fork"}
        url = f"{each.url}/sandboxes/{source.sandbox_id}/fork"
        return front.http.post(url, json={"timeout": 3600}, headers=headers).json()

    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(ask, (*cluster.gateways, *cluster.nodes)))
    source.kill()
    assert answers == [ask(cluster.nodes[2])] * 5
    assert front.states().keys() - before == {answers[0][0]["sandbox"]["sandboxID"]}


def test_another_node_delivers_the_webhooks_of_one_that_died(cluster):
    a, b, _ = cluster.nodes
    usual = [(node, node.more) for node in (a, b)]
    with receiver() as hook:
        hook.status = lambda _: 503
        try:
            for node, (flags, env) in usual:
                node.more = (f"{flags} {hook.flag}", env)
                node.restart()
            cluster.mend()
            sandbox = b.create(metadata={"odd": "\0"})
            sandbox.pause()
            a.resume(sandbox)
            b.stop("KILL")
            sandbox.kill()
            hook.status = lambda _: 200
            until("the end", lambda: "ended" in hook.steps(sandbox.sandbox_id))
        finally:
            for node, more in usual:
                node.stop()
                node.more = more
    assert hook.steps(sandbox.sandbox_id) == ["created", "paused", "resumed", "ended"]
    assert hook.taken()[0] == hook.attempts[0][0]
