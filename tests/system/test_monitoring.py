"""A worker's probes and metrics, the alerts and the dashboard that rest on them, and traceparent."""

import functools
import json
import re
import socket

from harness.gateway import Gateway
from harness.machine import ROOT, run, wait_until
from harness.monitoring import Prometheus, http, metric, probe, prometheus_program
from harness.servers.kafka import Kafka
from harness.servers.proxy import Proxy

LISTEN = "127.0.0.1:0"
ALERTS = ROOT / "deploy/monitoring/alerts.yml"
MANUAL = ROOT / "docs/operating/operations.md"
TRACE = "00-0123456789abcdef0123456789abcdef-fedcba987654321{}-01"
FOREVER = "import time; time.sleep(600)"


def eventually(worker, name, value, **labels):
    wait_until(lambda: metric(worker, name, **labels) == value, f"{name} {labels} to be {value}", interval=0.2)


def start(session, code=FOREVER, headers=None):
    job = session.client.send(
        {"session": session.name, "code": code, "stream": True, **session.defaults}, headers=headers
    )
    session.client.event(job, "started")
    return job


def test_metrics_follow_what_the_fleet_does(new_fleet):
    fleet = new_fleet("bwrap", listen=LISTEN, concurrency=1)
    worker, client = fleet.start_worker(pool_size=1), fleet.client()
    assert probe(worker, "/ready") == (200, '{"status":"ready"}')
    assert json.loads(probe(worker, "/health")[1])["status"] == "ok"
    assert probe(worker, "/v1/jobs")[0] == 404
    assert http(worker.logs("listening")[0]["url"] + "/ready", data=b"{}")[0] == 405

    once = {"id": "once", "code": "import time; time.sleep(0.3)", "sandbox": {"memory_mb": 500}}
    results = [client.call(once), client.run("1 / 0")]
    client.call(once)
    client.call({"code": 5})
    client.send_raw(b"no id")
    client.dead.wait()
    counts = {status: metric(worker, "sandfleet_jobs_total", status=status) for status in ("ok", "error", "rejected")}
    assert counts == {"ok": 1, "error": 1, "rejected": 1}
    assert metric(worker, "sandfleet_jobs_total", tenant=fleet.namespace) == 3
    assert metric(worker, "sandfleet_repeated_results_total") == metric(worker, "sandfleet_dead_letters_total") == 1
    assert metric(worker, "sandfleet_job_run_seconds_count") == 2
    assert abs(metric(worker, "sandfleet_job_run_seconds_sum") - sum(r["execution_time"] for r in results)) < 1e-6
    queued_s = sum(result["metrics"]["queued_ms"] for result in results) / 1000
    assert abs(metric(worker, "sandfleet_job_queue_seconds_sum") - queued_s) < 1e-6
    assert metric(worker, "sandfleet_pool_requests_total", outcome="miss") >= 1
    hits = lambda: client.run("1") and metric(worker, "sandfleet_pool_requests_total", outcome="hit")  # noqa: E731
    wait_until(hits, "a job to get a sandbox from the pool", interval=0.5)

    eventually(worker, "sandfleet_fleet_lag_records", 0)
    session = client.session(sandbox={"idle_timeout_s": 2})
    running = start(session)
    waiting = [session.send(op="open"), client.send({"code": "1"})]
    for name, value in {"running_jobs": 1, "waiting_jobs": 2, "fleet_lag_records": 3, "fleet_sessions": 1}.items():
        eventually(worker, f"sandfleet_{name}", value)
    assert metric(worker, "sandfleet_longest_wait_seconds") > 0
    client.call({"op": "cancel", "target": running})
    assert [client.result(job)["status"] for job in waiting] == ["ok", "ok"]
    for name, value in {"fleet_sessions": 0, "longest_wait_seconds": 0}.items():
        eventually(worker, f"sandfleet_{name}", value)
    # Twice, if the session fell idle while `open` waited for the one slot.
    wait_until(lambda: metric(worker, "sandfleet_reaped_sessions_total") in (1, 2), "the reaping to be counted")

    assert metric(worker, "sandfleet_dependency_errors_total", dependency="store") == 0
    fleet.store.rename(fleet.directory / "moved")
    fleet.store.touch()
    client.run("open('large', 'wb').write(bytes(2_000_000))")
    assert metric(worker, "sandfleet_dependency_errors_total", dependency="store") >= 1


def test_a_draining_worker_is_not_ready_and_its_successor_counts_what_it_adopts(new_fleet):
    fleet = new_fleet("bwrap", listen=LISTEN, drain_timeout="60s")
    first, client = fleet.start_worker(), fleet.client()
    idle = client.session()
    idle.ok("1")
    job = start(client.session(), headers={"traceparent": TRACE.format(1)})
    first.terminate()
    first.wait_for("draining")
    status, text = probe(first, "/ready")
    assert (status, "stopping" in text, probe(first, "/health")[0]) == (503, True, 200)
    second = fleet.start_worker()
    assert second.wait_for("adopted", id=job)["traceparent"] == TRACE.format(1)
    idle.ok("2")
    assert [metric(second, "sandfleet_adoptions_total", kind=kind) for kind in ("job", "session")] == [1, 1]
    client.call({"op": "cancel", "target": job})
    assert first.wait() == 0


def test_an_outage_shows_and_hides_no_other_figure(new_fleet, services, private):
    kafka = private(Kafka(proxies=1, settings={"group.min.session.timeout.ms": 2000}))
    redis = private(Proxy(services.redis.port))
    proxies = {"kafka": kafka.proxies[0], "redis": redis}
    fleet = new_fleet("bwrap", kafka=kafka, listen=LISTEN, drain_timeout="1s")
    redis.cut()
    argv = [f"--redis={services.redis.url_at(redis.port)}", "-Xsession.timeout.ms=2000"]
    worker = fleet.start_worker(*argv, brokers=kafka.proxies[0].address, wait=False)
    assert (probe(worker, "/health")[0], probe(worker, "/ready")[0], metric(worker, "sandfleet_ready")) == (200, 503, 0)
    redis.restore()
    for name, unknown, known in [("redis", "sessions", "lag_records"), ("kafka", "lag_records", "sessions")]:
        wait_until(lambda: probe(worker, "/ready")[0] == 200, "the worker to be ready")
        eventually(worker, "sandfleet_dependency_up", 2)
        errors = functools.partial(metric, worker, "sandfleet_dependency_errors_total", dependency=name)
        before = errors()
        proxies[name].cut()
        eventually(worker, "sandfleet_dependency_up", 0, dependency=name)
        eventually(worker, f"sandfleet_fleet_{unknown}", None)  # A scrape may reuse figures from before the cut.
        eventually(worker, f"sandfleet_fleet_{known}", 0)
        wait_until(lambda errors=errors, before=before: errors() > before, f"an error of {name} to be counted")
        wait_until(lambda name=name: name in probe(worker, "/ready")[1].lower(), f"/ready to blame {name}")
        if name == "redis":
            redis.restore()
    host, port = worker.logs("listening")[0]["url"].removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))) as scrape:  # Still waiting for Kafka when the worker stops.
        scrape.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        worker.stop()


def test_an_address_that_is_taken_is_named(new_fleet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = new_fleet("bwrap").command("worker", "--listen", address)
    assert done.returncode == 1
    assert address in done.stderr


def test_each_alert_fires_when_it_should():
    cases = ALERTS.with_suffix(".test.yml")
    run(prometheus_program("promtool"), "test", "rules", cases)
    alerts = set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", cases.read_text()))
    assert alerts == set(re.findall(r"`(Sandfleet[A-Z]\w+)`", MANUAL.read_text()))


def test_prometheus_scrapes_all_that_the_alerts_the_dashboard_and_the_manual_name(new_fleet, private):
    fleet = new_fleet("bwrap")
    worker = fleet.start_worker(listen=LISTEN, namespace=f"{fleet.namespace},{fleet.namespace}-b")
    gateway = Gateway(fleet)
    urls = [worker.logs("listening")[0]["url"], gateway.url]
    assert http(f"{gateway.url}/v1/jobs", b'{"code": "1"}', {"Content-Type": "application/json"})[0] == 200
    pages = [http(f"{url}/metrics")[1] for url in urls]
    for page in pages:
        run(prometheus_program("promtool"), "check", "metrics", input=page)
    schema = json.loads((ROOT / "schemas/reply.schema.json").read_text())
    statuses = json.loads(re.search(r'\["ok", [^\]]*"interrupted"[^\]]*\]', json.dumps(schema))[0])
    assert set(re.findall(r'status="(\w+)"', pages[0])) == set(statuses)

    prometheus = private(Prometheus(urls, [ALERTS]))
    wait_until(lambda: prometheus.query("sum(up)") == [2], "both to be scraped")
    wait_until(lambda: prometheus.query('sum(sandfleet_jobs_total{status="ok"})') == [1], "the job to be counted")
    rules = lambda: prometheus.api("rules")["groups"][0]["rules"]  # noqa: E731
    wait_until(lambda: {rule["health"] for rule in rules()} == {"ok"}, "every rule to be evaluated")
    panels = json.loads(ALERTS.with_name("dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries = [query.replace("$tenant", ".*").replace("$__rate_interval", "1m") for query in queries]
    selectors = re.findall(r"\b(?:sandfleet|process)_\w+(?:\{.*?\})?", ALERTS.read_text())
    assert len(queries) > len(panels) and len(selectors) > len(rules())
    for query in queries + selectors:
        wait_until(lambda query=query: prometheus.query(query), f"{query} to match something", timeout=30)

    served = set(re.findall(r"^# TYPE (\w+)", "".join(pages), re.MULTILINE))
    assert served == set(re.findall(r"`((?:sandfleet|process)_[a-z_]+)`", MANUAL.read_text()))


def test_the_manual_lists_every_log_event():
    sources = "".join(file.read_text() for top in ("common", "worker") for file in (ROOT / top).rglob("*.c"))
    events = set(re.findall(r'\blog_(?:debug|info|warn|error|write)\([^";{]*"(\w+)"', sources))
    events |= set(re.findall(r'\blog_each\(.*"(\w+)", "\w+"\);', sources))
    section = MANUAL.read_text().partition("## Logs")[2].partition("\n## ")[0]
    listed = {
        name for row in section.splitlines() if row.startswith("| `") for name in row.split("|")[1].split("`")[1::2]
    }
    assert events == listed


def test_a_traceparent_reaches_the_log_and_the_reply(new_fleet):
    fleet = new_fleet("bwrap")
    worker, client, gateway = fleet.start_worker(), fleet.client(), Gateway(fleet, log_level="debug")
    result = client.call({"code": "print(1)", "stream": True}, headers={"traceparent": TRACE.format(1)})
    for reply in [result, client.event(result["id"], "started")]:
        assert reply.record.headers["traceparent"].decode() == TRACE.format(1)
    assert worker.wait_for("result", id=result["id"])["traceparent"] == TRACE.format(1)
    client.send_raw(b"no id", headers={"traceparent": TRACE.format(2)})
    worker.wait_for("dead_letter", traceparent=TRACE.format(2))
    for junk in (b"\xff\x1b[2J" * 20, None):
        result = client.call({"op": "open", "session": "s"}, headers=[("traceparent", junk)])
        assert "traceparent" not in worker.wait_for("result", id=result["id"])

    call = {"name": "execute_code", "arguments": {"code": "1"}}
    with gateway.http() as web:
        tools = web.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).json()["result"]["tools"]
        call["name"] = next(tool["name"] for tool in tools if "code" in tool["inputSchema"].get("required", []))
        requests = {
            "/v1/jobs": {"code": "1"},
            "/mcp": {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call},
        }
        for number, (path, body) in enumerate(requests.items(), 3):
            trace = TRACE.format(number)
            assert web.post(path, json=body, headers={"Traceparent": trace}).headers["traceparent"] == trace
            worker.wait_for("result", traceparent=trace, status="ok")
            gateway.process.wait_for("request", traceparent=trace)
        response = web.post("/v1/jobs", json={"code": "1"}, headers={"traceparent": "nonsense"})
        assert (response.status_code, response.headers.get("traceparent")) == (200, None)
