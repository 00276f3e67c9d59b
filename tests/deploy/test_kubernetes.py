"""deploy/kubernetes under two real kubelets."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from lab.postgres import postgres
from lab.repository import AWS, s3
from lab.util import COPPICE, LOGS, PATIENCE, call, until

from .daemons import SETTINGS, succeeds
from .docker import IMAGE, STAND_INS, build_images, dockerd
from .kubernetes import HOSTS, kubectl, start_kubernetes
from .workload import API_KEY, Workload, cli, point_clients

WORKLOADS = "daemonset/coppice-node deployment/coppice-gateway"


def await_rollout() -> None:
    kubectl(f"rollout status {WORKLOADS} --timeout={2 * PATIENCE}s")


def pods(component: str) -> set[str]:
    selector = f"--selector=app.kubernetes.io/component={component}"
    return set(kubectl(f"get pods --output=name {selector}").split())


def holders(workload: Workload) -> set[str]:
    running = {it.sandbox_id for it in workload.running}
    return {it["nodeID"] for it in cli("ls") if it["sandboxID"] in running}


def deploy(folder: Path, catalog: str, store: str) -> None:
    """The steps of docs/deployment.md."""
    kubectl(f"apply --kustomize {SETTINGS}")
    settings = [f"COPPICE_API_KEY={API_KEY}", f"COPPICE_CATALOG={catalog}", *AWS.split()]
    settings += [f"COPPICE_STORE={store}", (SETTINGS / "node.env").read_text()]
    (folder / "coppice.env").write_text("\n".join(settings))
    kubectl(f"create secret generic coppice --from-env-file {folder}/coppice.env")
    address = kubectl("get service coppice --output=jsonpath={.spec.clusterIP}")
    request = f"""
        req -x509 -newkey rsa:2048 -nodes -subj /CN=Coppice -addext subjectAltName=IP:{address}
        -addext basicConstraints=CA:FALSE -keyout key.pem -out chain.pem
    """
    call("openssl", *request.split(), cwd=folder)
    kubectl(f"create secret tls coppice-tls --cert {folder}/chain.pem --key {folder}/key.pem")
    kubectl("label nodes --all coppice/node=true")
    point_clients(f"https://{address}", folder / "chain.pem")
    until("the nodes' pods", lambda: len(pods("node")) == len(HOSTS))
    await_rollout()
    until("the Service", lambda: succeeds(COPPICE, "nodes"))


@pytest.fixture(scope="module")
def workload() -> Iterator[Workload]:
    # Hosts read from it, and each has a /var/lib of its own.
    folder = Path(os.environ["CONTAINER_HOST_STATE"])
    # Before dockerd starts, which would otherwise drop what is forwarded.
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    with dockerd():
        build_images("pause")
        call("docker", "save", "--output", folder / "images.tar", IMAGE, STAND_INS["pause"])
    start_kubernetes(folder, folder / "images.tar")
    with s3(folder / "s3") as store, postgres() as catalog:
        try:
            deploy(folder, catalog.url, f"s3://lab?endpoint=http://{store.address}")
            yield Workload.start()
        finally:
            logs = "logs --selector=app.kubernetes.io/name --all-containers --prefix --tail=-1"
            report = map(kubectl, ("get pods", "get events", f"{logs} --ignore-errors"))
            (LOGS / "kubernetes.log").write_text("\n".join(report))


def test_sandboxes_are_created_forked_paused_and_resumed(workload: Workload):
    assert {it["nodeID"]: it["state"] for it in cli("nodes")} == dict.fromkeys(HOSTS, "ready")
    workload.check()


def test_a_rolling_restart_loses_no_sandbox(workload: Workload):
    old = pods("node") | pods("gateway")
    kubectl(f"rollout restart {WORKLOADS}")
    await_rollout()
    until("the old pods to end", lambda: old.isdisjoint(pods("node") | pods("gateway")))
    workload.check()


def test_a_host_that_loses_its_label_hands_its_sandboxes_over(workload: Workload):
    leaving = min(holders(workload))
    kubectl(f"label node {leaving} coppice/node-")
    until("its pod to end", lambda: len(pods("node")) == 1)
    workload.check()
    assert holders(workload) == HOSTS.keys() - {leaving}
