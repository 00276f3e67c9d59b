"""Images that are converted ahead of time, published, and read from their registry by range."""

import json
import random
import ssl

import pytest

from lab import images
from lab.guest import MIB, connect, sh
from lab.host import OUTSIDE
from lab.repository import Relay, empty_node
from lab.util import call

pytestmark = pytest.mark.usefixtures("building", "registry")
SMALL = {"cpuCount": 1, "memoryMB": 256, "diskSizeMB": 300}
LARGE = random.Random(1).randbytes(48 * MIB)


def cold(node, image, status=201):
    answer = node.api("POST", "/sandboxes-cold", {"image": image, **SMALL}, status=status)
    return connect(answer["sandboxID"]) if status == 201 else answer["message"]


@pytest.fixture(scope="module")
def base():
    return images.busybox_layer({})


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
def test_a_pushed_disk_starts_without_a_download(node, host, base):
    plain = images.publish(host, "plain", base, images.layer({"large": LARGE}), Env=["KIND=lazy"])
    source = cold(node, plain)
    sh(source, "echo written >/note; sync", user="root")
    snapshot = source.create_snapshot().snapshot_id
    for what, name in ((plain, "converted"), (snapshot, "saved")):
        assert "@sha256:" in node.cli_json(f"image push {what} {images.REGISTRY}/{name}")["image"]
    with empty_node(node, "lazy", 8201, "") as lazy:
        lazy.start()
        assert sh(cold(lazy, f"{images.REGISTRY}/converted"), "echo $KIND") == "lazy"
        storage = lazy.cli_json("df")
        assert storage["cache"]["fetchedBytes"] < storage["registries"]["bytes"] / 4
        saved = cold(lazy, f"{images.REGISTRY}/saved")
        assert sh(saved, "cat /note") == "written"
        assert saved.files.read("/large", format="bytes") == LARGE
        # The two images share their lower layers, and so one cache of them.
        assert lazy.cli_json("df")["cache"]["bytes"] < 1.25 * len(LARGE)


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
