"""Setting up, configuring, inspecting and stopping a node."""

import json

import pytest

from lab.census import census, no_leaks
from lab.guest import connect, create, mark, marks, sh
from lab.node import NO_DOWNLOAD
from lab.util import PATIENCE, until

NOTHING_LEFT = ["processes", "interfaces", "firewall lines", "ublk devices", "mounts"]


def await_empty_host(node):
    until("the host to be empty", lambda: not any(map(census(node).get, NOTHING_LEFT)))


def test_it_runs_on_what_was_asked_for(node, host):
    info = node.api("GET", "/node")
    assert (info["engine"], info["block"]) == (host.engine, host.block)
    create()
    assert (census(node)["ublk devices"] > 0) == (host.block == "ublk")


def test_the_key_is_private(node, host):
    assert host.run(f"stat -c %a {node.data}/api-key") == "600"


def test_doctor(node, host):
    report = json.loads(host.run(f"{host.coppice} doctor {node.flags}"))
    assert (report["engine"], report["block"]) == (host.engine, host.block)
    checks = {check["name"]: check for check in report["checks"]}
    assert checks["file system"]["ok"]
    few = json.loads(host.run(f"ulimit -n 1000 && {host.coppice} doctor {node.flags}"))
    (files,) = (check for check in few["checks"] if check["name"] == "open files")
    assert (few["ready"], files["ok"], "is 1000," in files["detail"]) == (True, False, True)


@pytest.mark.testhost("only there is it known what the host offers")
def test_auto_prefers_firecracker_and_ublk(node, host):
    report = json.loads(host.run(f"{host.coppice} doctor --data-dir {node.data}"))
    assert (report["engine"], report["block"]) == ("firecracker", "ublk")


@pytest.mark.testhost("it needs KVM")
def test_auto_stops_where_kvm_works_and_firecracker_does_not(node, host):
    folder = f"{host.home}/lacking"
    host.run(f"mkdir -p {folder}/bin && cp -al {node.data}/assets {folder}")
    stored = json.loads(host.run(f"cat {folder}/assets/installed.json"))["firecracker"]
    host.run(f"rm -f {folder}/assets/sha256/{stored}")
    coppice = f"{NO_DOWNLOAD} COPPICE_DATA_DIR={folder} PATH={folder}/bin:/bin {host.coppice}"
    try:
        for cause in ("not installed", f"{folder}/bin/firecracker"):
            for command in ("setup", "serve --listen 127.0.0.1:0", "bench", "doctor"):
                done = host.attempt(f"{coppice} {command}")
                said = (done.out + done.err).partition("KVM works here, but")[2]
                assert (done.status, cause in said) == (1, True), done
            host.put(f"{folder}/bin/firecracker", b"#!/bin/sh\nexit 1\n", 0o755)
    finally:
        host.run(f"rm -r {folder}")


@pytest.mark.ublk
def test_ublk_is_not_tried_again_on_a_kernel_that_it_crashed(node, host):
    marker = f"{node.data}/ublk-trial"
    assert host.run(f"cat {marker}") == host.run("echo $(uname -r) passed")
    assert host.run("ls /dev | grep '^ublkc' | grep -v '^ublkc7.....$' || true") == ""
    host.run(f"sed -i s/passed/started/ {marker}")
    try:
        report = json.loads(host.run(f"{host.coppice} doctor --data-dir {node.data}"))
        assert (report["block"], marker in report["block_reason"]) == ("fuse", True)
    finally:
        host.run(f"sed -i s/started/passed/ {marker}")


def test_env_points_the_sdk_at_the_node(node, host):
    listed = host.run(f'eval "$({host.coppice} env --data-dir {node.data})"; env | grep ^E2B_')
    env = dict(line.split("=", 1) for line in listed.splitlines())
    url = env["E2B_API_URL"]
    assert url.endswith(f":{node.port}")
    assert (env["E2B_SANDBOX_URL"], env["E2B_VOLUME_API_URL"]) == (url, url)
    assert env["E2B_API_KEY"] == node.key
    assert "e2b" not in env["E2B_DOMAIN"]


def test_flags_outrank_variables_which_outrank_the_file(node, host):
    file, port, key = f"{host.home}/node.toml", node.port, "e2b_" + "ab" * 20
    settings = {"data_dir": node.data, "engine": host.engine, "block": host.block}
    settings["listen"] = "0.0.0.0:8101"
    host.put(file, "".join(f'{name} = "{value}"\n' for name, value in settings.items()).encode())
    variables = f"COPPICE_LISTEN=0.0.0.0:8102 COPPICE_API_KEY={key}"
    with node.stopped():
        try:
            for expected_port, flags, env in (
                (8101, "", ""),
                (8102, "", variables),
                (8103, "--listen 0.0.0.0:8103", variables),
            ):
                node.port = expected_port
                node.start(f"--config {file} {flags}", env)
                answer = node.http.get(f"{node.url}/node", headers={"X-API-Key": key})
                assert answer.status_code == (200 if env else 401)
                node.stop()
        finally:
            node.port = port


def test_a_bad_start_names_the_cause_and_spares_the_running_node(node, host):
    sandbox = create()
    host.put(f"{host.home}/bad.toml", b'lsiten = "127.0.0.1:8104"\n')
    for flags, cause in (
        (f"{node.flags} --config {host.home}/bad.toml", "lsiten"),
        (f"{node.flags} --config {host.home}/absent.toml", "absent.toml"),
        (f"--data-dir {node.data} --engine steam", "steam"),
        (f"{node.flags} --listen 127.0.0.1:8104", node.data),
    ):
        done = host.attempt(f"timeout 60 {host.coppice} serve {flags}")
        assert done.status in (1, 2), done
        assert cause in done.err
    assert sh(sandbox, "echo unharmed") == "unharmed"


def test_a_stopped_node_leaves_nothing_and_setup_can_be_repeated(node):
    create().kill()
    before = node.key, node.api("GET", "/v2/templates/base")["templateID"]
    with node.stopped():
        await_empty_host(node)
        node.setup()
        await_empty_host(node)
    assert (node.key, node.api("GET", "/v2/templates/base")["templateID"]) == before


def test_drain(node):
    written = {sandbox.sandbox_id: mark(sandbox) for sandbox in (create(), create(), create())}
    drained = node.cli_json("drain")
    assert (set(drained["paused"]), drained["failed"]) == (set(written), {})
    node.await_exit()
    await_empty_host(node)
    node.start()
    assert node.states() == dict.fromkeys(written, "paused")
    assert {name: marks(connect(name)) for name in written} == written


def numbers(value):
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from numbers(each)
    elif type(value) in (int, float):
        yield value


@pytest.mark.long("it runs for a minute")
def test_bench_reports_beside_the_bare_engine(node, host):
    with no_leaks(node):
        flags = f"--rounds 1 --only create {node.flags} {node.size}"
        out = host.run(f"{host.coppice} bench --json {flags}", timeout=3 * PATIENCE)
    report = json.loads(out)
    assert (report["engine"], report["block"]) == (host.engine, host.block)
    assert all(word in out.lower() for word in ("create", "first", "next", "bare"))
    assert len([number for number in numbers(report) if number > 0]) >= 6
    assert node.states() == {}


@pytest.mark.long("it runs for a minute")
def test_bench_measures_the_nodes_own_cost(node, host):
    with no_leaks(node):
        flags = f"--rounds 1 --only own --alive 40 {node.flags} {node.size}"
        report = json.loads(host.run(f"{host.coppice} bench --json {flags}", timeout=5 * PATIENCE))
    assert "stand-in" in report["engine_version"]
    assert all(it["name"].startswith(("stand-in", "floor")) for it in report["measures"])
    assert all(it["coppice"]["median"] > 0 for it in report["measures"])
