"""Images that are converted ahead of time, published, and read from their registry by range."""

import hashlib
import json
import random
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from lab import images
from lab.guest import MIB, connect, sh
from lab.host import OUTSIDE
from lab.repository import Relay, empty_node
from lab.util import call, until

pytestmark = pytest.mark.usefixtures("building", "registry")
SMALL = {"cpuCount": 1, "memoryMB": 256, "diskSizeMB": 300}
LARGE = random.Random(1).randbytes(48 * MIB)


def cold(node, image, status=201):
    answer = node.api("POST", "/sandboxes-cold", {"image": image, **SMALL}, status=status)
    return connect(answer["sandboxID"]) if status == 201 else answer["message"]


def on_drive(node, image, command, **fields):
    """The output of a command in a sandbox that has the image at /mnt. That takes no boot."""
    drives = [{"image": image, "mountPath": "/mnt", **fields}]
    request = {"templateID": "base", "attachedDrives": drives}
    sandbox = connect(node.api("POST", "/v2/sandboxes", request, status=201)["sandboxID"])
    output = sh(sandbox, command, user="root", cwd="/mnt")
    sandbox.kill()
    return output


def refusal(node, status, image, **fields):
    drives = [{"image": image, "mountPath": "/mnt", **fields}]
    request = {"templateID": "base", "attachedDrives": drives}
    return node.error(status, "POST", "/v2/sandboxes", request)


def fetch(host, path):
    url = f"http://{host.address}:{images.REGISTRY_PORT}/v2/{path}"
    accept = {"Accept": f"{images.MEDIA}.manifest.v1+json"}
    return httpx.get(url, headers=accept, trust_env=False).raise_for_status()


def layers_of(host, name):
    return [each["digest"] for each in fetch(host, f"{name}/manifests/latest").json()["layers"]]


def blobs_of(host, name):
    return b"".join(fetch(host, f"{name}/blobs/{each}").content for each in layers_of(host, name))


@pytest.fixture(scope="module")
def base():
    return images.busybox_layer({})


def test_creates_follow_a_tag(node, host, pytestconfig):
    def publish(version):
        return images.publish(host, "moving", images.layer({"version": version.encode()}))

    def requests(method):
        log = host.run(f"cat {host.home}/registry-{images.REGISTRY_PORT}/log")
        lines = [line for line in log.splitlines() if '"coppice/' in line]
        return sum(f'"{method} /v2/moving/manifests/' in line for line in lines)

    image = publish("one")
    with ThreadPoolExecutor() as pool:
        burst = list(pool.map(lambda _: on_drive(node, image, "cat version"), range(3)))
    assert (burst, requests("HEAD"), requests("GET")) == (["one"] * 3, 1, 1)
    node.cli(f"image convert --refresh {image}")
    assert (requests("HEAD"), requests("GET")) == (2, 1)

    publish("two")
    node.cli(f"image convert --refresh {image}:latest")
    assert on_drive(node, image, "cat version") == "two"
    if pytestconfig.getoption("long"):
        publish("three")
        time.sleep(60)
        assert on_drive(node, image, "cat version") == "three"


@pytest.mark.boots
def test_run_and_pull_follow_a_tag(node, host, base):
    def publish(version):
        image = images.publish(host, "task", base, Env=[f"VERSION={version}"])
        return image, images.digest(fetch(host, "task/manifests/latest").content)

    def run():
        return node.cli(f"run {image} -- sh -c 'echo $VERSION'").strip()

    image, _ = publish("one")
    size = "--cpus 1 --memory 256 --disk 300"
    node.cli(f"pull {image} {size}")
    assert run() == "one"
    _, digest = publish("two")
    node.cli(f"image convert --refresh {image}")
    assert (run(), run()) == ("two", "two")
    (template,) = (each for each in node.cli_json("template ls") if each.get("image") == image)
    assert (template["buildCount"], template["memoryMB"]) == (2, 256)
    sandbox = node.cli_json(f"start {image}")["sandboxID"]
    assert node.api("GET", f"/sandboxes/{sandbox}")["imageDigest"] == digest


def test_an_outage_gives_no_image_that_is_known_to_be_old(node, host):
    login = {"username": images.USERNAME, "password": images.PASSWORD}
    with images.registry(host, port=5002):
        steady, moved = (
            images.publish(host, name, images.layer({"version": b"one"}), port=5002)
            for name in ("steady", "moved")
        )
        for image in (steady, moved):
            node.api("POST", "/images/convert", {"image": image, "credentials": login})
        assert on_drive(node, moved, "cat version", credentials=login) == "one"
        assert "needs credentials" in refusal(node, 400, moved)

        lost = images.layer({"version": b"two"})
        images.publish(host, "moved", lost, port=5002)
        host.run(f"rm -r {host.home}/registry-5002/storage/docker/*/v2/repositories/moved/_layers")
        refresh = {"image": moved, "credentials": login, "refresh": True}
        assert "has no blob" in node.error(404, "POST", "/images/convert", refresh)
        assert "has no blob" in refusal(node, 404, moved, credentials=login)
    with ThreadPoolExecutor() as pool:
        old = pool.submit(refusal, node, 424, moved, credentials=login)
        assert on_drive(node, steady, "cat version", credentials=login) == "one"
        forced = node.error(424, "POST", "/images/convert", {**refresh, "image": steady})
    assert "127.0.0.1:5002" in forced
    assert "127.0.0.1:5002" in old.result()


def test_a_list_is_converted_once_and_resumes(node, host, base, tmp_path):
    names = [images.publish(host, f"n{n}", base, images.layer({"n": b"%d" % n})) for n in range(4)]
    listing = tmp_path / "images.txt"
    listing.write_text("\n".join([*names[:3], f"{images.REGISTRY}/late # not yet there"]))
    flags = f"--store {host.home}/folder --cache-size 1G"
    with empty_node(node, "converter", 8200, flags) as converter:
        converter.start()
        first = converter.try_cli(f"image convert -f {listing}")
        assert (first.status, "1 of 4 images failed" in first.err) == (1, True)
        assert converter.cli_json("df")["repository"]["layers"] == 4
        images.publish(host, "late", base, images.layer({"late": b""}))
        second = converter.cli_json(f"image convert -f {listing} {names[3]}")
        assert sorted(each["wasKnown"] for each in second) == [False] * 2 + [True] * 3
        assert host.run(f"find {host.home}/folder/layers -type f | wc -l") == "6"
        assert converter.cli_json("gc --unused-for 0")["objects"] == 6
        assert not converter.layers()
    host.run(f"rm -r {host.home}/folder")


@pytest.mark.boots
@pytest.mark.long("it pushes a whole disk")
def test_a_pushed_disk_starts_without_a_download(node, host, base):
    top = images.layer({"large": LARGE, "marked": b""}, xattrs={"user.mark": "kept"})
    plain = images.publish(host, "plain", base, top, Env=["KIND=lazy"])
    source = cold(node, plain)
    # Random bytes do not compress, so a blob that holds them has them as they are.
    kept, deleted = random.randbytes(64 << 10), random.randbytes(64 << 10)
    for path, content in (("/kept", kept), ("/deleted", deleted)):
        source.files.write(path, content, user="root")
    swap = "mkdir /root-disk; mount --bind / /root-disk; cp /deleted /root-disk/.coppice/swap.0"
    odd = "ln /kept /link; touch /.wh.large '/-a b'; mkfifo /fifo; truncate -s 99M /sparse"
    sh(source, f"echo written >/note; {odd}; chown 7:8 /kept; {swap}; sync", user="root")
    # The file is now in a layer below the one that deletes it.
    source.create_snapshot()
    sh(source, "rm /deleted; sync", user="root")
    snapshot = source.create_snapshot().snapshot_id
    sh(source, "rm /large; sync", user="root")
    smaller = source.create_snapshot().snapshot_id
    for what, name in ((plain, "converted"), (snapshot, "saved"), (smaller, "smaller")):
        assert "@sha256:" in node.cli_json(f"image push {what} {images.REGISTRY}/{name}")["image"]
    assert layers_of(host, "saved")[:2] == layers_of(host, "converted")[:2]
    for name, has_large in (("saved", True), ("smaller", False)):
        blobs = blobs_of(host, name)
        found = [content[9000:9064] in blobs for content in (kept, deleted, LARGE)]
        assert found == [True, False, has_large]
        facts = """
            stat -c '%h %u:%g' link; stat -c %s sparse; stat -c %F .wh.large './-a b' fifo bin/sh
            python3 -SEc 'import os; print(os.getxattr("marked", "user.mark").decode())'
        """
        assert on_drive(node, f"{images.REGISTRY}/{name}", facts).splitlines() == [
            *("2 7:8", str(99 * MIB), "regular empty file", "regular empty file"),
            *("fifo", "symbolic link", "kept"),
        ]

    with empty_node(node, "lazy", 8201, "") as lazy:
        lazy.start()
        first = cold(lazy, f"{images.REGISTRY}/converted")
        assert sh(first, "echo $KIND") == "lazy"
        first.kill()
        storage = lazy.cli_json("df")
        assert storage["cache"]["fetchedBytes"] < storage["registries"]["bytes"] / 4
        saved = cold(lazy, f"{images.REGISTRY}/saved")
        assert sh(saved, "cat /note") == "written"
        assert saved.files.read("/large", format="bytes") == LARGE
        # The two images share their lower layers, and so one cache of them.
        assert lazy.cli_json("df")["cache"]["bytes"] < 1.25 * len(LARGE)

        # A paused sandbox is safe only once it needs the registry no more.
        saved.pause()
        info = f"/sandboxes/{saved.sandbox_id}"
        assert lazy.api("GET", info)["inRepository"] is False
        lazy.more = (f"--store {lazy.data}/folder", "")
        lazy.restart()
        until("the copy", lambda: lazy.api("GET", info)["inRepository"])
        storage = f"{host.home}/registry-{images.REGISTRY_PORT}/storage/docker/registry/v2"
        host.run(f"cd {storage}/repositories; rm -r saved converted")
        with lazy.stopped():
            host.run(f"find {lazy.data}/layers -size +40000k -exec rm {{}} +")
        drop = "echo 3 >/proc/sys/vm/drop_caches; tail -c 9437184 /large | md5sum"
        expected = hashlib.md5(LARGE[-9 * MIB :]).hexdigest()
        assert sh(connect(saved.sandbox_id), drop, user="root").split()[0] == expected


@pytest.mark.boots
def test_a_private_ca_a_helper_a_mirror_and_an_outage(node, host, base, tmp_path):
    ca, certificate, key = (tmp_path / name for name in ("ca.pem", "leaf.pem", "key.pem"))
    new = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-keyout"]
    call(*new, tmp_path / "ca.key", "-subj", "/CN=lab", "-out", ca)
    leaf = ["-addext", f"subjectAltName=IP:{OUTSIDE}", "-addext", "basicConstraints=CA:FALSE"]
    signer = ["-CA", ca, "-CAkey", tmp_path / "ca.key"]
    call(*new, key, "-subj", "/CN=registry", "-out", certificate, *leaf, *signer)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    front, folder = Relay((host.address, 5001), tls), f"{host.home}/docker"
    login = json.dumps({"Username": images.USERNAME, "Secret": images.PASSWORD})
    host.put(f"{folder}/docker-credential-lab", f"#!/bin/sh\necho '{login}'".encode(), 0o755)
    host.put(f"{folder}/config.json", json.dumps({"credHelpers": {front.address: "lab"}}).encode())
    host.put(f"{folder}/ca.pem", ca.read_bytes())

    mirrors = f"--registry-mirror team.test=127.0.0.1:1,team.test={front.address}"
    flags, env = (
        f"{mirrors} --only-registry team.test",
        f"DOCKER_CONFIG={folder} PATH={folder}:$PATH",
    )
    with images.registry(host, port=5001), empty_node(node, "strict", 8202, flags, env) as strict:
        images.publish(host, "app", base, port=5001)
        strict.start()
        assert "--only-registry" in cold(strict, f"{images.REGISTRY}/plain", 400)
        assert "certificate" in cold(strict, "team.test/app", 424)
        strict.more = (f"{flags} --registry-ca {folder}/ca.pem", env)
        strict.restart()
        strict.cli("image convert team.test/app")
        with front.outage():
            assert sh(cold(strict, "team.test/app"), "echo known") == "known"
            assert front.address in cold(strict, "team.test/other", 424)
