"""Real package managers behind the egress gateway: recorded, replayed, and as of a date."""

import shutil
import sysconfig
from pathlib import Path

import pytest

from lab import borrowed
from lab.guest import connect, create, requests_of, sh
from lab.mirror import URL
from lab.packages import DATE, GO_MODULE, NEW, OLD
from lab.util import PATIENCE, call, program

pytestmark = [pytest.mark.usefixtures("mirror"), pytest.mark.long("emulated clients are slow")]

# Each installs `pebble` and prints its version.
PIP = f"""pip install -q --disable-pip-version-check -i {URL}/simple -t got pebble
    python3 got/pebble.py"""
UV = f"/opt/uv pip install -q -i {URL}/simple --target got pebble; python3 got/pebble.py"
NPM = f"""{borrowed.RUN}; echo {{}} >package.json
    run node /opt/npm/bin/npm-cli.js install --registry {URL}/npm pebble >&2
    grep -o '[0-9.]\\{{5\\}}' node_modules/pebble/package.json"""
APT = f"""echo 'deb [trusted=yes] {URL}/debian ./' | sudo tee /etc/apt/sources.list >/dev/null
    sudo apt-get -qq update --error-on=any; sudo apt-get -qq install pebble >/dev/null
    dpkg-query -Wf '${{Version}}' pebble"""
# Cargo only asks the compiler what it is, as long as it builds nothing.
CARGO = f"""{borrowed.RUN}; mkdir -p app/src; cd app; touch src/lib.rs
    printf '#!/bin/sh\\ncat /tmp/rustc' >rustc; chmod +x rustc
    printf '[package]\\nname="app"\\n[dependencies]\\n' >Cargo.toml
    echo 'pebble={{version="*",registry="lab"}}' >>Cargo.toml
    export RUSTC=$PWD/rustc CARGO_REGISTRIES_LAB_INDEX=sparse+{URL}/cargo/
    run cargo -q vendor >/dev/null; grep -o '[0-9.]\\{{5\\}}' vendor/pebble/Cargo.toml"""
GO = f"""export GOROOT=/opt GOPROXY={URL}/go GOSUMDB=off GOTOOLCHAIN=local
    /opt/go mod download {GO_MODULE}@latest
    ls go/pkg/mod/mirror.test | sed 's/.*@v//; s/1.2/2.0/'"""

CONDA = f"""/opt/micromamba create -qy -p $PWD/got --override-channels -c {URL}/conda pebble >&2
    cat got/pebble"""
CLIENTS = {"pip": PIP, "uv": UV, "npm": NPM, "apt": APT, "cargo": CARGO, "go": GO}
CLIENTS["micromamba"] = CONDA


def copy(sandbox, path):
    """A program that needs no library which the guest lacks."""
    name = f"/opt/{Path(path).name}"
    sandbox.files.write(name, Path(path).read_bytes(), user="root", request_timeout=PATIENCE)
    sh(sandbox, f"chmod +x {name}", user="root")


def prepare(sandbox, client, monkeypatch):
    if client == "uv":
        copy(sandbox, Path(sysconfig.get_path("scripts")) / "uv")
    elif client == "npm":
        borrowed.install(sandbox, ["node"], [program("npm").resolve().parents[1]])
    elif client == "cargo":
        sysroot = call("rustc", "--print", "sysroot").decode().strip()
        sandbox.files.write("/tmp/rustc", call("rustc", "-vV"))
        monkeypatch.setenv("PATH", f"{sysroot}/bin", prepend=":")
        borrowed.install(sandbox, ["cargo"], [])
    elif client in ("go", "micromamba"):
        copy(sandbox, shutil.which(client) or pytest.skip(f"there is no `{client}` on PATH"))


@pytest.mark.parametrize("client", CLIENTS)
def test_it_installs_the_same_without_its_server(node, mirror, monkeypatch, client):
    parent = create()
    prepare(parent, client, monkeypatch)

    def installed(**settings):
        metadata = {f"coppice.{key.replace('_', '-')}": value for key, value in settings.items()}
        path = f"/sandboxes/{parent.sandbox_id}/fork"
        (forked,) = node.api("POST", path, {"metadata": metadata, "timeout": 3600}, status=201)
        sandbox = connect(forked["sandbox"]["sandboxID"])
        version = sh(sandbox, f"set -e; {CLIENTS[client]}", timeout=4 * PATIENCE)
        outcomes = {it["outcome"] for it in requests_of(node, sandbox) if it["status"] == 200}
        sandbox.kill()
        return version, outcomes

    assert installed(record=client) == (NEW, {"live"})
    assert installed(record=f"{client}-then", as_of=DATE)[0] == OLD
    with mirror.stopped():
        assert installed(replay=client) == (NEW, {"replayed"})
        assert installed(replay=f"{client}-then") == (OLD, {"replayed"})


def test_requests_and_a_renewed_bundle_trust_the_gateway(mirror):
    sandbox = create(metadata={"coppice.record": "trust"})
    libraries = Path(sysconfig.get_path("purelib"))
    names = ("requests", "certifi", "urllib3", "idna")
    borrowed.install(sandbox, ["true"], [libraries / name for name in names])
    get = f"import requests; print(requests.get('{URL}/app/echo').status_code)"
    assert sh(sandbox, f'PYTHONPATH=/opt python3 -W ignore -c "{get}"') == "200"
    sh(sandbox, "sudo update-ca-certificates", timeout=4 * PATIENCE)
    assert sh(sandbox, f"env -i curl -so /dev/null -w %{{http_code}} {URL}/app/echo") == "200"
