"""Several API keys: what each can see, its quota and its images. Also idempotent creates."""

import copy
import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import RateLimitException

from lab import images, outside
from lab.guest import create, sh
from lab.images import Layout
from lab.util import REPO

BASE = {"templateID": "base", "timeout": 3600}


@pytest.fixture
def other(node):
    """The node, as the holder of a key that may run two sandboxes sees it."""
    view = copy.copy(node)
    view.key = node.cli_json("key create team --max-sandboxes 2")["key"]
    yield view
    view.clear()
    node.cli("key revoke team")
    view.error(401, "GET", "/v2/sandboxes")


def test_a_key_sees_only_its_own(node, host, other, sandbox):
    assert re.fullmatch("e2b_[0-9a-f]{40}", other.key)
    node.restart()
    assert [key["name"] for key in node.cli_json("key ls")] == ["team"]
    assert host.attempt(f"grep -l {other.key} {node.data}/catalog.db*").out == ""
    theirs = create(api_key=other.key, metadata={"a": "b"})
    assert sh(theirs, "echo shared base") == "shared base"
    theirs.create_snapshot(name="work")
    link = other.api("GET", "/templates/x/files/mine", status=201)
    assert node.http.put(link["url"], content=b"").is_success
    volume = other.api("POST", "/volumes", {"name": "v"}, status=201)["volumeID"]

    assert list(other.states()) == [theirs.sandbox_id]
    assert [
        each.api("GET", "/templates/x/files/mine", status=201)["present"] for each in (other, node)
    ] == [True, False]
    assert node.api("DELETE", "/sandboxes?metadata=a%3Db")["killed"] == []
    for end in ("", "/record", "/metrics", "/logs"):
        other.error(404, "GET", f"/sandboxes/{sandbox.sandbox_id}{end}")
    other.error(404, "DELETE", f"/sandboxes/{sandbox.sandbox_id}")
    other.error(404, "DELETE", "/templates/base")
    node.error(404, "GET", f"/volumes/{volume}")
    for name in ("work", "team/work"):
        node.error(404, "POST", "/v2/sandboxes", {"templateID": name})
    for method, path in (("GET", "/keys"), ("POST", "/keys"), ("POST", "/node/drain")):
        other.error(403, method, path, {"name": "more"})
    other.api("DELETE", f"/volumes/{volume}", status=204)


def test_a_server_refuses_a_teams_key_as_its_own(node, other):
    with node.stopped(), pytest.raises(RuntimeError, match="holds the key `team`"):
        node.start(env=f"COPPICE_API_KEY={other.key}")


def test_the_quota_counts_running_sandboxes(node, other):
    first = create(api_key=other.key)
    path = f"/sandboxes/{first.sandbox_id}"
    children = other.api("POST", f"{path}/fork", {"count": 2}, status=201)
    assert sorted(next(iter(child)) for child in children) == ["error", "sandbox"]
    node.restart("KILL")
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        create(api_key=other.key)
    first.pause()
    other.api("POST", "/v2/sandboxes", BASE, status=201)
    other.error(429, "POST", f"{path}/connect", {})
    assert "another size" in other.error(400, "POST", f"{path}/connect", {"memoryMB": 640})


@pytest.mark.usefixtures("building")
def test_private_images_and_private_addresses(node, host, other, tmp_path):
    def drive(image):
        return {**BASE, "attachedDrives": [{"image": image, "mountPath": "/mnt"}]}

    assert "private address" in node.error(
        400, "POST", "/v2/sandboxes", drive(f"{outside.PRIVATE[0]}/a")
    )
    assert "private address" in other.error(
        400, "POST", "/v2/sandboxes", drive(f"{images.REGISTRY}/a")
    )
    auths = {"auths": {images.REGISTRY: {"username": images.USERNAME, "password": images.PASSWORD}}}
    host.put(f"{host.home}/docker/config.json", json.dumps(auths).encode())
    secret = images.layer({"secret": b"private"})
    with (
        images.registry(host),
        images.registry(host, is_private=False, port=5001),
        node.configured("--allow-registry 127.0.0.1", f"DOCKER_CONFIG={host.home}/docker"),
    ):
        private = images.publish(host, "private", secret)
        node.api("POST", "/v2/sandboxes", drive(private), status=201)
        assert "needs credentials" in other.error(400, "POST", "/v2/sandboxes", drive(private))
        # Knowing the digest of a stored layer is not enough to get it.
        layout = Layout(tmp_path / "layout")
        forged = layout.image([images.layer({"other": b""})], diff_ids=[images.digest(secret)])
        reference = images.push(host, layout.tag("forged", forged), "forged", 5001)
        assert "damaged" in other.error(400, "POST", "/v2/sandboxes", drive(reference))


def test_an_idempotency_key_makes_one_sandbox(node):
    def ask(body):
        headers = {"X-API-Key": node.key, "Idempotency-Key": "once"}
        return node.http.post(f"{node.url}/v2/sandboxes", json=body, headers=headers).json()

    before = len(node.states())
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(ask, [BASE] * 3))
    node.restart("KILL")
    assert answers == [ask(BASE)] * 3
    assert len(node.states()) == before + 1
    assert ask({**BASE, "timeout": 5})["error_code"] == "idempotency_request_mismatch"


def test_the_metrics_key_reads_metrics_and_nothing_else(node, other):
    scraper = copy.copy(node)
    scraper.key = node.cli("key metrics").strip()
    assert scraper.key == hashlib.sha256(f"metrics:{node.key}".encode()).hexdigest()
    assert scraper.scrape()["coppice_ready",] == 1
    for path in ("/metrics", "/node/metrics-key"):
        other.error(403, "GET", path)
    for template, methods in node.api("GET", "/openapi.json")["paths"].items():
        for method, operation in methods.items():
            if "security" not in operation and template != "/metrics":
                assert "only read" in scraper.error(403, method, re.sub(r"{\w+}", "1", template))


def test_every_documented_route_exists_and_is_guarded(node):
    document = node.http.get(f"{node.url}/openapi.json").json()
    pages = "".join((REPO / f"docs/{name}.md").read_text() for name in ("api", "compatibility"))
    for template, methods in document["paths"].items():
        assert template in pages
        for method, operation in methods.items():
            answer = node.http.request(method, node.url + re.sub(r"{\w+}", "1", template))
            assert "not a route" not in answer.text
            assert (answer.status_code == 401) == ("security" not in operation), (method, template)
    for name in re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document)):
        assert name in document["components"]["schemas"]
