"""The operator's hooks."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lab.guest import connect, create
from lab.host import OUTSIDE
from lab.util import until


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        name = self.path.removeprefix("/base/sandbox-hook/")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((name, body))
        status, answer = self.server.answers.get(name, (200, {}))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@pytest.fixture(scope="module")
def server(node):
    with ThreadingHTTPServer((OUTSIDE, 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with node.configured(f"--hooks http://{OUTSIDE}:{server.server_address[1]}/base"):
            yield server
        server.shutdown()


@pytest.fixture
def hooks(server):
    server.calls, server.answers = [], {}
    return server


def test_each_start_and_stop_is_told_with_the_parameters(node, host, hooks):
    new = {"templateID": "base", "timeout": 3600, "customExtensionParams": {"a": 1, "b": 2}}
    name = node.api("POST", "/v2/sandboxes", new, status=201)["sandboxID"]
    ((_, first),) = hooks.calls
    assert (first["sandboxId"], first["customExtensionParams"]) == (name, {"a": 1, "b": 2})
    assert "tap" in host.run(f"nsenter -n{first['networkNamespacePath']} ip link")
    assert host.attempt(f"ip route get {first['hostInteractionIp']} | grep cop").status == 0

    route, patched = f"/sandboxes/{name}/custom-extension-params", {"b": 2, "c": 3}
    assert node.api("PATCH", route, {"a": None, "c": 3}) == patched
    snapshot = connect(name).create_snapshot().snapshot_id
    connect(name).pause()
    connect(name).kill()
    steps = ["start-resume", "patch-params", "stop", "start-resume", "stop"]
    until("every hook", lambda: [hook for hook, _ in hooks.calls] == steps)
    one, _, same, other, _ = (body["sandboxInstanceId"] for _, body in hooks.calls)
    assert one == same != other
    child = create(snapshot).sandbox_id
    assert node.api("GET", route.replace(name, child)) == patched


def test_a_failed_hook_fails_the_operation_unless_it_is_stop(node, hooks):
    sandbox = create()
    route = f"/sandboxes/{sandbox.sandbox_id}/custom-extension-params"
    hooks.answers = dict.fromkeys(["start-resume", "patch-params", "stop"], (500, "no luck"))
    assert "no luck" in node.error(424, "POST", "/v2/sandboxes", {"templateID": "base"})
    assert "no luck" in node.error(424, "PATCH", route, {"a": 1})
    assert node.api("GET", route) == {}
    sandbox.pause()
    resume = f"/sandboxes/{sandbox.sandbox_id}/connect"
    assert "no luck" in node.error(424, "POST", resume, {"timeout": 60})
    assert node.states() == {sandbox.sandbox_id: "paused"}


@pytest.mark.boots
def test_a_fresh_start_takes_boot_arguments(node, hooks):
    hooks.answers = {"start-fresh": (200, {"extraBootArgs": "from.hook=1"})}
    new = {"templateID": "base", "extraBootArgs": "from.request=2"}
    sandbox = connect(node.api("POST", "/sandboxes-cold", new, status=201)["sandboxID"])
    assert {"from.hook=1", "from.request=2"} <= set(sandbox.files.read("/proc/cmdline").split())
    new["extraBootArgs"] = "init=/bin/sh"
    assert "`init=/bin/sh`" in node.error(400, "POST", "/sandboxes-cold", new)
