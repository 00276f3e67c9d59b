"""Templates from images. Each template costs a boot, so there are few."""

import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import images
from lab.census import no_leaks
from lab.guest import MIB, create, sh
from lab.images import Layout, busybox_layer, layer
from lab.util import PATIENCE, call, until

SMALL = "--memory 256 --disk 512"


@pytest.fixture(scope="module")
def registry(host):
    with images.registry(host):
        yield


@pytest.fixture(scope="module")
def common():
    return busybox_layer({"common": random.randbytes(MIB)})


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "layout")


@pytest.fixture(autouse=True)
def only_base_is_left(node):
    yield
    node.clear()
    for name in node.templates() - {"base"}:
        node.cli(f"template rm {name}")


def logged_in(node, folder):
    secret = base64.b64encode(f"{images.USERNAME}:{images.PASSWORD}".encode()).decode()
    (folder / "config.json").write_text(json.dumps({"auths": {images.REGISTRY: {"auth": secret}}}))
    return {**node.cli_env(), "DOCKER_CONFIG": str(folder)}


@pytest.mark.usefixtures("registry")
def test_a_busybox_image_from_a_registry(node, host, layout, common, tmp_path):
    foreign = layout.image([layer({"wrong": b""})], architecture="s390x")
    source = layout.tag("both", layout.index(foreign, layout.image([common])))
    pull = f"pull {images.push(host, source, 'lab/busybox:1')} --name tiny {SMALL}"
    refused = node.try_cli(pull)
    assert refused.status == 1
    assert images.REGISTRY in refused.err

    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(node.try_cli, pull, env=logged_in(node, tmp_path))

        def offered():
            finished = pulling.done()
            response = node.request("GET", "/v2/templates/tiny")
            return finished or (response.is_success and response.json()["buildStatus"] == "ready")

        until("the template", offered, timeout=3 * PATIENCE)
        assert not pulling.done() or pulling.result().status == 0, pulling.result()
        # The moment that it is offered, it must work.
        sandbox = create("tiny")
    assert json.loads(pulling.result().out)["names"] == ["tiny"]
    assert sandbox.get_info().memory_mb == 256
    assert sh(sandbox, "echo $(id -un) $PWD ${BASH_VERSION:+bash}") == "user /home/user bash"
    assert (sandbox.files.exists("/common"), sandbox.files.exists("/wrong")) == (True, False)
    assert "tiny" in [template["names"][0] for template in node.cli_json("template ls")]


@pytest.mark.boots
def test_local_images_keep_their_settings_and_share_their_base(node, host, layout, tmp_path):
    marker = random.randbytes(16).hex()
    base = busybox_layer({"marker": marker.encode(), "removed": b""})
    top = layer(
        {
            ".wh.removed": b"",
            "etc/passwd": b"root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/srv:/bin/sh\n",
            "etc/group": b"root:x:0:\napp:x:1234:\n",
            # As Debian's does, this profile discards the PATH that a login shell is given.
            "etc/profile": b"export PATH=/bin\nfor f in /etc/profile.d/*.sh; do . $f; done\n",
            "opt/tools/greet": b'#!/bin/sh\necho "$GREETING"\n',
        }
    )
    env = ["PATH=/opt/tools:/bin", "GREETING=two words"]
    app = layout.image([base, top], Env=env, User="app", WorkingDir="/opt/work")
    before = node.layers()
    node.cli(f"pull {layout.tag('app', app)} --name app {SMALL}")
    sandbox = create("app")
    assert sh(sandbox, "echo $(greet) $(id -u) $PWD") == "two words 1234 /opt/work"
    assert not sandbox.files.exists("/removed")
    sandbox.kill()

    def copies_of_the_base():
        """Image layers are the small ones: a memory layer could hold the marker too."""
        small = [name for name, size in node.layers_since(before).items() if size < 12 * MIB]
        return host.run(f"cd {node.data}/layers; grep -l {marker} {' '.join(small)}").split()

    (shared,) = copies_of_the_base()
    archive = f"docker-archive:{tmp_path}/other.tar"
    images.skopeo_copy(layout.tag("other", layout.image([base, layer({"own": b"!"})])), archive)
    done = node.try_cli(f"run {archive} -- sh -c 'cat /marker /own; exit 4'")
    assert (done.status, done.out) == (4, f"{marker}!")
    assert node.states() == {}
    assert copies_of_the_base() == [shared]

    node.cli("template rm app")
    node.error(404, "POST", "/v2/sandboxes", {"templateID": "app"})


@pytest.mark.usefixtures("registry")
def test_a_bad_image_names_the_cause_and_leaves_nothing(node, layout, common, tmp_path):
    cut = layer({"file": random.randbytes(100_000)})
    damaged = layout.tag("damaged", layout.image([cut]))
    blob = layout.layer_blob(cut)
    content = bytearray(layout.path(blob).read_bytes())
    content[50_000] ^= 1
    layout.path(blob).write_bytes(content)
    good = layout.tag("good", layout.image([common]))
    causes = {
        f"{images.REGISTRY}/lab/absent:1": ["lab/absent"],
        "127.0.0.1:1/lab/image": ["127.0.0.1:1", "refused"],
        f"oci:{tmp_path}/absent": [f"{tmp_path}/absent"],
        f"oci:{layout.folder}:absent": ["absent"],
        damaged: [blob["digest"].removeprefix("sha256:")[:12]],
        layout.tag("escapes", layout.image([layer({"../outside": b"x"})])): ["../outside"],
        layout.tag("foreign", layout.image([common], architecture="s390x")): ["s390x"],
        f"{good} --memory 1": ["memory"],
        f"{good} --cpus 4096": ["cpu"],
        f"{good} --disk 99999999999999": ["disk"],
    }
    env = logged_in(node, tmp_path)
    with no_leaks(node):
        for arguments, words in causes.items():
            done = node.try_cli(f"pull {arguments} --name bad", env=env)
            assert done.status == 1, arguments
            assert all(word.lower() in done.err.lower() for word in words), (arguments, done.err)
        assert node.templates() == {"base"}


def test_a_request_cannot_name_a_path_on_the_server(node, host, layout, common):
    layout.tag("local", layout.image([common]))
    folder = f"{host.home}/layout"
    host.run(f"mkdir -p {folder} && tar -x -C {folder}", call("tar", "-cC", layout.folder, "."))
    response = node.request("POST", "/templates/pull", {"image": f"oci:{folder}", "name": "bad"})
    answer = json.loads(response.text.splitlines()[-1])
    assert answer.get("error", answer)["code"] == 400
    assert node.templates() == {"base"}
