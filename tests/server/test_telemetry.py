"""Traces, metrics and the server's log, for a job on real Ray whose gateway is killed meanwhile."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import log_of, reaches
from tests.support.waiting import until

TRACE, CALLER = "1f" * 16, "2e" * 8


@pytest.fixture
def collector():
    """Its address, and the spans that it has been sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            batch = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for sent in batch.resource_spans for scope in sent.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def scrape(http):
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {(found.name, *sorted(found.labels.values())): found.value for f in families for found in f.samples}


def test_a_job_leaves_one_connected_trace_its_metrics_and_log_lines_with_its_id(start_attached, collector, tmp_path):
    address, spans = collector
    queues = {name: {"quota": {"default": {"cpu": 2}}} for name in ("default", "spare")}
    config = {"queues": queues, "projects": {"other": {"queues": ["spare"]}}}
    gateway = start_attached(config, env={"OTEL_EXPORTER_OTLP_ENDPOINT": address, "OTEL_BSP_SCHEDULE_DELAY": "50"})
    http = gateway.http()
    command = f"echo $TRACEPARENT; until [ -e {tmp_path}/go ]; do sleep 0.1; done; exit 3"
    http.post("/v1/jobs", json={"id": "traced", "command": command}, headers={"traceparent": f"00-{TRACE}-{CALLER}-01"})
    job = gateway.client().job("traced")
    reaches(job, "running")

    running = scrape(http)
    assert running["raygate_queue_running", "default"] == running["raygate_queue_wait_seconds_count", "default"] == 1
    assert running["raygate_cluster_start_seconds_count", "default"] == 1
    assert [running[f"raygate_quota_{kind}", "cpu", "default", "default"] for kind in ("used", "nominal")] == [1, 2]
    gateway.kill()
    gateway.start()
    (tmp_path / "go").touch()
    job.wait()

    until(lambda: len(spans) >= 5)
    by_name = {span.name: span for span in spans}
    root, steps = by_name["job"], [by_name[name] for name in ("queue", "cluster_start", "dispatch", "run")]
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert root.parent_span_id.hex() == CALLER
    assert {step.parent_span_id for step in steps} == {root.span_id}
    starts, ends = ([getattr(step, f"{edge}_time_unix_nano") for step in steps] for edge in ("start", "end"))
    assert [*starts, root.end_time_unix_nano] == sorted([root.start_time_unix_nano, *ends])
    assert "exited with code 3" in root.status.message
    assert log_of(job) == f"00-{TRACE}-{by_name['run'].span_id.hex()}-01\n"

    assert scrape(http)["raygate_jobs_ended_total", "default", "exit", "failed"] == 1
    others = scrape(gateway.http(gateway.token_for("reader", "other", "viewer")))
    assert ("raygate_queue_waiting", "spare") in others
    assert not any(name.startswith(("raygate_jobs", "raygate_queue")) and "default" in rest for name, *rest in others)
    assert 'msg="the command exited with code 3" project=default job=traced attempt=1 state=failed' in gateway.log


def test_a_malformed_header_for_the_collector_is_not_quoted(start_gateway, collector):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector[0], "OTEL_EXPORTER_OTLP_HEADERS": "Authorization: hush"}
    log = start_gateway(env=variables).log
    assert "write each as NAME=VALUE" in log
    assert "hush" not in log
