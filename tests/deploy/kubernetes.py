"""A control plane on the lab's bridge, and hosts that each have containerd and a kubelet."""

import json
import os
import secrets
import subprocess
from pathlib import Path

from lab.host import OUTSIDE
from lab.util import LOGS, PATIENCE, REPO, SEED, call, until

from .daemons import SETTINGS, spawn, succeeds

HOSTS = {"host-1": 1, "host-2": 2}
SERVICES = "10.96.0.0/24"


def kubectl(line: str) -> str:
    flags = ["--namespace=coppice", "--cache-dir=/run/kubectl"]
    return call("kubectl", *flags, *line.split()).decode()


def start_control_plane(folder: Path) -> None:
    token, key = secrets.token_hex(), folder / "accounts.key"
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    call("openssl", "genrsa", "-out", key, "2048")
    server = {"server": f"https://{OUTSIDE}:6443", "certificate-authority": "apiserver.crt"}
    config = {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    os.environ["KUBECONFIG"] = str(folder / "kubeconfig")
    api = f"""
        --etcd-servers=http://127.0.0.1:2379 --cert-dir={folder} --advertise-address={OUTSIDE}
        --service-cluster-ip-range={SERVICES} --allow-privileged --token-auth-file={folder}/tokens
        --authorization-mode=RBAC --kubelet-preferred-address-types=InternalIP
        --service-account-issuer=https://localhost --service-account-key-file={key}
        --service-account-signing-key-file={key}
    """
    spawn("etcd", "--data-dir=/run/etcd")
    spawn("kube-apiserver", *api.split())
    until("the API server", lambda: succeeds("kubectl", "get", "--raw=/readyz"))
    flags = [f"--kubeconfig={folder}/kubeconfig", "--secure-port=0", "--leader-elect=false"]
    spawn("kube-scheduler", *flags)
    plugins = "--flex-volume-plugin-dir=/run/volume-plugins"
    spawn("kube-controller-manager", *flags, plugins)


def start_host(number: int, images: Path) -> None:
    """Its address is the bridge's, with `number` as a further digit."""
    script: list[str | Path] = [SETTINGS / "host.sh", str(number), OUTSIDE, images, SEED / "assets"]
    with open("/proc/self/ns/net") as lab, (LOGS / f"host-{number}.log").open("wb") as log:
        subprocess.Popen(
            [REPO / "scripts/container-host", *script], stdin=lab, stdout=log, stderr=log
        )
    call("ip", "route", "add", f"10.244.{number}.0/24", "via", f"{OUTSIDE}{number}")


def start_kubernetes(folder: Path, images: Path) -> None:
    """Starts a cluster whose pods and Services can be reached from here."""
    start_control_plane(folder)
    for number in HOSTS.values():
        start_host(number, images)
    call("ip", "route", "add", SERVICES, "via", f"{OUTSIDE}1")
    until("the kubelets", lambda: len(kubectl("get nodes --output=name").split()) == len(HOSTS))
    kubectl(f"wait nodes --all --for=condition=Ready --timeout={PATIENCE}s")
