"""Metrics, logs and traces."""

import json

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lab import outside
from lab.guest import create, sh
from lab.host import OUTSIDE
from lab.util import until

TRACE = "0123456789abcdef0123456789abcdef"


def test_metrics_count_what_happened(node):
    # A restart empties the pool, whose warm VMs count under other stages.
    node.restart()
    before = node.scrape()
    running, paused = create(), create()
    sh(running, "true")
    paused.pause()
    node.error(404, "GET", "/sandboxes/absent")
    node.error(404, "GET", "/made/up")
    after = node.scrape()
    grown = after - before
    assert grown["coppice_sandboxes", "running"] == grown["coppice_sandboxes", "paused"] == 1
    assert grown["coppice_memory_allocated_bytes",] == 1 << 30
    assert grown["coppice_stage_seconds_count", "start", "envd"] == 2
    assert grown["coppice_request_seconds_count", "GET /sandboxes/{id}", "404"] == 1
    assert grown["coppice_proxied_requests_total", "2xx"] >= 1
    assert "made" not in str(after)

    assert node.http.get(f"{node.url}/metrics").status_code == 401
    key = node.cli_json("key create watcher")["key"]
    for path in ("/metrics", "/node/stages"):
        assert node.http.get(node.url + path, headers={"X-API-Key": key}).status_code == 403
    as_operator = {"X-API-Key": key, "X-Coppice-Owner": "default"}
    assert node.http.get(f"{node.url}/v2/sandboxes", headers=as_operator).status_code == 403
    assert node.http.get(f"{node.url}/overview", headers={"X-API-Key": key}).json() == []
    node.cli("key revoke watcher")


def sources():
    bodies = (body for headers, body in outside.posts if "protobuf" in str(headers))
    batches = (ExportTraceServiceRequest.FromString(body).resource_spans for body in bodies)
    return [source for batch in batches for source in batch]


def spans():
    scopes = (scope for source in sources() for scope in source.scope_spans)
    return [span for scope in scopes for span in scope.spans if span.trace_id.hex() == TRACE]


def test_logs_and_traces_follow_a_request(node, host):
    variables = f"COPPICE_LOG_FORMAT=json OTEL_EXPORTER_OTLP_ENDPOINT=http://{OUTSIDE}"
    variables += " OTEL_RESOURCE_ATTRIBUTES=service.name=sandboxes"
    without_certificates = "SSL_CERT_FILE=/dev/null SSL_CERT_DIR="
    with node.configured("", f"{variables} {without_certificates} OTEL_BSP_SCHEDULE_DELAY=200"):
        headers = {
            "X-API-Key": node.key,
            "X-Request-Id": "mine-1",
            "traceparent": f"00-{TRACE}-0123456789abcdef-01",
        }
        url = f"{node.url}/v2/sandboxes"
        made = node.http.post(url, headers=headers, json={"templateID": "base"})
        assert made.headers["X-Request-Id"] == "mine-1"
        sandbox = made.json()["sandboxID"]
        given = node.request("DELETE", f"/sandboxes/{sandbox}").headers["X-Request-Id"]

        log = node.log_tail(10)
        lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
        answers = [line for line in lines if line["message"] == "answered"][-2:]
        assert [(it["span"]["request"], it["span"]["sandbox"], it["route"]) for it in answers] == [
            ("mine-1", sandbox, "POST /v2/sandboxes"),
            (given, sandbox, "DELETE /sandboxes/{id}"),
        ]
        assert node.key not in log
        assert made.json()["envdAccessToken"] not in log

        until("the trace", lambda: {"POST /v2/sandboxes", "start"} <= {it.name for it in spans()})
        (start,) = (span for span in spans() if span.name == "start")
        assert {"disk", "jail", "vm", "envd"} <= {event.name for event in start.events}
        (request,) = (span for span in spans() if span.name == "POST /v2/sandboxes")
        assert (request.kind, start.kind) == (request.SPAN_KIND_SERVER, start.SPAN_KIND_INTERNAL)
        sender = {it.key: it.value.string_value for it in sources()[0].resource.attributes}
        assert sender["service.name"] == "sandboxes"
        assert sender["service.instance.id"] == f"{host.run('uname -n')}-{node.pid}"
    outside.posts.clear()


def test_a_wrong_log_format_is_refused(node, host):
    done = host.attempt(f"COPPICE_LOG_FORMAT=xml {host.coppice} serve {node.flags}")
    assert done.status == 1
    assert "text or json" in done.err
