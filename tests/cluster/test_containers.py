"""Docker's clients through a gateway."""

import pytest

from frameworks.docker_runs import check_mini_swe_agent
from lab import images
from lab.docker import front_end, needs_clients
from lab.util import until

pytestmark = [needs_clients, pytest.mark.boots]


@pytest.mark.long("each node boots a guest for containers")
def test_the_members_of_a_network_share_a_node(cluster, tmp_path):
    (tmp_path / "root.tar").write_bytes(images.busybox_layer({"www/index.html": b"served"}))
    (tmp_path / "Dockerfile").write_text("FROM scratch\nADD root.tar /")
    with front_end(cluster.front) as docker:
        docker(f"build -t small {tmp_path}")
        docker("network create task")
        first = docker("run -d --name web --network task small httpd -f -h /www")
        second = docker("run -d --name main --network task small sleep infinity")
        until("an answer", lambda: docker.attempt("exec main wget -qO- web").out == "served")
        nodes = {it["sandboxID"]: it.get("nodeID") for it in cluster.front.listing("/v2/sandboxes")}
        assert nodes[first] == nodes[second]
        assert "already in use" in docker.refusal("create --name web small true")
        docker("exec main touch /kept")
        docker("stop main")
        until("its VM to end", lambda: cluster.front.states()[second] == "paused")
        with front_end(cluster.gateways[1]) as other:
            other("start main")
            assert other("exec main sh -c 'ls /kept; wget -qO- web'").split() == ["/kept", "served"]
        docker("rm -f web main")
        docker("network rm task")
        docker("rmi small")


@pytest.mark.frameworks
def test_mini_swe_agent_submits_through_a_gateway(cluster, tmp_path):
    (tmp_path / "root.tar").write_bytes(images.debian_layer())
    (tmp_path / "Dockerfile").write_text("FROM scratch\nADD root.tar /")
    with front_end(cluster.front) as docker:
        docker(f"build -t task {tmp_path}")
        check_mini_swe_agent(cluster.front, tmp_path, "task")
        docker("rmi -f task")
