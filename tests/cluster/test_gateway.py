"""Secrets and recordings of the egress gateway, from one node to another."""

from e2b import Secret

from lab.guest import connect, curl, requests_of
from lab.mirror import HOST, URL

VALUE = "a-secret-of-the-cluster"


def test_a_replay_and_a_secret_work_on_any_node(cluster, site):
    front, (a, b, c) = cluster.front, cluster.nodes
    site.put("clustered", "x" * 100_000)
    asked = [f"http://{HOST}/clustered", *[f"http://{HOST}/app/count"] * 2]
    recorder = a.create(metadata={"coppice.record": "shared"})
    live = curl(recorder, *asked)
    recorder.kill()
    with site.stopped():
        sandbox = b.create(metadata={"coppice.replay": "shared"})
        assert curl(sandbox, *asked[:2]) == live[:2]
        sandbox.pause()
        c.resume(sandbox)
        assert cluster.holder(sandbox) == c.name
        assert curl(connect(sandbox.sandbox_id), asked[2], asked[0]) == [live[2], live[0]]
        assert [it["outcome"] for it in requests_of(front, sandbox)][-1] == "replayed"
    sandbox.kill()
    front.cli("recording rm shared")

    a.api("POST", "/secrets", {"name": "shared", "value": VALUE}, status=201)
    ca = f"{b.host.home}/mirror.pem"
    b.host.put(ca, site.ca.read_bytes())
    usual = b.more
    b.more = (f"{usual[0]} --egress-ca {ca}", usual[1])
    try:
        b.restart()
        cluster.mend()
        rules = {HOST: [{"transform": {"headers": {"Key": Secret.fill("shared")}}}]}
        sandbox = b.create(network={"rules": rules})
        assert curl(sandbox, f"{URL}/app/echo")[0][0] == 200
        assert site.seen[-1]["key"] == VALUE
        sandbox.kill()
    finally:
        b.more = usual
    assert Secret.destroy("shared")
