"""Panics of the server's own code, and races that an injected fault holds open."""

from concurrent.futures import ThreadPoolExecutor

from lab.guest import connect, create, mark, marks
from lab.util import until


def test_a_background_loop_that_panics_is_counted_and_started_again(node):
    with node.configured("--record-time 2"):
        with node.fault("panic expiry.begin"):
            until("the panic", lambda: node.scrape()["coppice_panics_total",])
        sandbox = create()
        sandbox.kill()
        path = f"/sandboxes/{sandbox.sandbox_id}/record"
        until("the record to expire", lambda: node.request("GET", path).status_code == 404)


def test_a_sandbox_outlives_a_panic_in_its_task(node):
    sandbox = create()
    written = mark(sandbox)
    with node.fault("panic pause.record"):
        assert "bug" in node.error(500, "POST", f"/sandboxes/{sandbox.sandbox_id}/pause")
    assert marks(sandbox) == written
    node.restart("KILL")
    assert node.states() == {sandbox.sandbox_id: "running"}
    assert sandbox.pause()
    assert marks(connect(sandbox.sandbox_id)) == written


def test_a_sandbox_that_is_rolled_back_counts_once_in_its_quota(node):
    key = node.cli_json("key create pair --max-sandboxes 2")["key"]
    headers = {"X-API-Key": key}

    def post(path, body):
        return node.http.post(node.url + path, json=body, headers=headers).status_code

    first, second = create(api_key=key), create(api_key=key)
    snapshot = first.create_snapshot().snapshot_id
    second.kill()
    with ThreadPoolExecutor() as pool:
        with node.fault("hold start.envd") as reached:
            path = f"/sandboxes/{first.sandbox_id}/rollback"
            rollback = pool.submit(post, path, {"snapshotID": snapshot})
            until("the rollback to be under way", lambda: reached() == 1)
            another = pool.submit(post, "/v2/sandboxes", {"templateID": "base"})
            until("the create to be under way", lambda: reached() == 2 or another.done())
        assert (rollback.result(), another.result()) == (200, 201)
    assert post("/v2/sandboxes", {"templateID": "base"}) == 429
    for sandbox in node.http.get(f"{node.url}/v2/sandboxes", headers=headers).json():
        node.http.delete(f"{node.url}/sandboxes/{sandbox['sandboxID']}", headers=headers)
    assert first.delete_snapshot(snapshot, api_key=key)
    node.cli("key revoke pair")
