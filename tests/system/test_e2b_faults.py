"""What only the stand-in can show: the requests that E2B gets, and its faults."""

import base64
import contextlib
import json
import time

import pytest

from harness.e2b import recorded_requests
from harness.fleet import Fleet
from harness.machine import wait_until

CREATE = r"POST (/v2)?/sandboxes$"
DESCRIBE = r"GET /sandboxes/\w+$"
LINK_TICK_S = 5
RELAY = {"on": "Start", "having": '"stdin":true'}
GUEST = {"on": "Start", "having": "serve"}
COUNTING = "import time\nruns += 1\nfor i in range(10):\n    print(i)\n    time.sleep(0.05)\nruns"
READS = {
    b"none": lambda key: ["EXISTS", key],
    b"string": lambda key: ["GET", key],
    b"hash": lambda key: ["HGETALL", key],
    b"list": lambda key: ["LRANGE", key, 0, -1],
    b"set": lambda key: ["SMEMBERS", key],
    b"zset": lambda key: ["ZRANGE", key, 0, -1],
}


def assert_no_secret(fleet, client):
    with fleet.redis_client() as redis:
        stored = [repr(redis.execute_command(*READS[redis.type(key)](key))).encode() for key in fleet.redis_keys()]
    published = [record.value for reader in (client.replies, client.audit) for record in reader.read_all()]
    logged = [process.log.read_bytes() for process in fleet.processes]
    assert stored and published and logged
    for secret in fleet.e2b.secrets():
        assert not any(secret.encode() in text for text in stored + published + logged)


@pytest.fixture(scope="module")
def rig(services):
    account = services.e2b.account(max_run_s=1200)
    settings = {"pool_size": 0, "allow_network": True, "allowed_images": ["small", "nil"], "sweep_interval": "1h"}
    with Fleet(services, "e2b", e2b=account, **settings) as fleet:
        fleet.worker = fleet.start_worker()
        fleet.shared_client = fleet.client()
        yield fleet


@pytest.fixture
def e2b(rig):
    """Every test also shows that its faults struck, that its requests were valid, and that no sandbox is left."""
    rig.e2b.forget_requests()
    yield rig.e2b
    unused = rig.e2b.unused_faults()
    rig.e2b.heal()
    wait_until(lambda: not rig.e2b.sandboxes(), "every sandbox to be killed", timeout=30)
    assert not unused
    for request in rig.e2b.requests():
        recorded_requests.validate(request)


@pytest.fixture
def new_session(rig, e2b):
    with contextlib.ExitStack() as stack:
        yield lambda **defaults: stack.enter_context(rig.shared_client.session(**defaults))


def named(e2b, name):
    return [request for request in e2b.requests() if recorded_requests.name(request) == name]


def inputs(e2b):
    """What was sent to guests, but for the pings that a slow machine leaves time for."""
    bodies = [json.loads(base64.b64decode(each["body"])) for each in named(e2b, "POST /process.Process/SendInput")]
    return [sent for body in bodies if not (sent := base64.b64decode(body["input"]["stdin"])).endswith(b"ping")]


def test_a_warm_cell_is_one_request_on_a_kept_connection(e2b, session):
    session.ok("n = 0")
    wait_until(lambda: len(named(e2b, "GET /sandboxes/ID")) >= 3, "the first extension of the timeout to be over")
    began = time.monotonic()
    session.ok("n")
    before = e2b.requests()
    assert [session.ok("n += 1\nprint(n)")["stdout"] for _ in range(20)] == [f"{n}\n" for n in range(1, 21)]
    warm = e2b.requests()[len(before) :]
    periodic = 3 * int((time.monotonic() - began) / LINK_TICK_S)  # A tick may send a ping, and an extension's two.
    assert 20 <= len(warm) <= 20 + periodic
    assert sum(request["path"] != "/process.Process/SendInput" for request in warm) <= periodic
    assert len({request["connection"] for request in warm} - {request["connection"] for request in before}) <= periodic


@pytest.mark.parametrize("network", [False, True])
def test_a_sandbox_is_closed_and_labelled(rig, e2b, session, network):
    ran_on = session.ok("1", **({"sandbox": {"network": True}} if network else {}))["ran_on"]
    (request,) = [sandbox["request"] for sandbox in e2b.sandboxes()]
    assert (request["allow_internet_access"], request["network"]) == (network, {"allowPublicTraffic": False})
    assert request["metadata"]["sandfleet_id"] == ran_on["sandbox"]
    assert request["metadata"]["sandfleet_namespace"] == rig.namespace


def test_the_checker_refuses_what_the_sdk_does_not_know(e2b, session):
    session.ok("1")
    for name, change in [
        ("POST /v2/sandboxes", {"allowInternetAccess": False}),
        ("POST /v2/sandboxes", {"timeout": "60"}),
        ("POST /v2/sandboxes", {"network": {"allow_public_traffic": False}}),
        ("POST /process.Process/SendInput", {"stdin": ""}),
    ]:
        request = named(e2b, name)[0]
        body = json.dumps(json.loads(base64.b64decode(request["body"])) | change)
        with pytest.raises((AssertionError, ValueError)):
            recorded_requests.validate(request | {"body": base64.b64encode(body.encode())})


def test_retry_after_is_obeyed(e2b, session):
    e2b.inject(CREATE, status=429, headers={"Retry-After": "1"})
    session.ok("1")
    refused, granted = named(e2b, "POST /v2/sandboxes")
    assert granted["at"] - refused["at"] >= 0.99


@pytest.mark.parametrize(
    "fault",
    [{"status": 429}, {"status": 429, "body": "<html>Slow down</html>"}, {"status": 500}, {"status": 503}],
    ids=str,
)
def test_each_step_of_a_start_survives(rig, e2b, session, fault):
    for on in (CREATE, DESCRIBE, "/files", "/timeout", "Start", "SendInput"):
        e2b.inject(on, **fault)
    result = session.ok("6 * 7")
    assert result["value"] == 42
    only_this = {result["ran_on"]["sandbox"]}
    wait_until(lambda: rig.sandboxes() == only_this, "the kill of any sandbox that was given up")
    wait_until(lambda: not e2b.unused_faults(), "the first extension")
    e2b.inject("DELETE", **fault)
    session.ok(op="close")
    wait_until(lambda: not e2b.sandboxes(), "the kill")
    assert len(killed(e2b)) == len(created(e2b))


def created(e2b):
    return [request for request in named(e2b, "POST /v2/sandboxes") if request["status"] == 201]


def killed(e2b):
    return [request for request in named(e2b, "DELETE /sandboxes/ID") if request["status"] == 204]


def test_a_sandbox_that_is_given_up_is_killed_however_long_that_takes(e2b, session):
    """A hello of unknown fate costs a new session its sandbox. The job does not wait for that one to be killed."""
    e2b.inject("SendInput", status=500)
    e2b.inject("DELETE", status=500, times=-1)
    session.ok("1")
    assert len(created(e2b)) == 2
    wait_until(lambda: len(named(e2b, "DELETE /sandboxes/ID")) > 5, "more tries than one call makes")
    e2b.heal()
    wait_until(lambda: killed(e2b), "the kill")
    assert session.ok("1")["session_state"] == "kept"


def test_envd_may_be_slow_to_listen(e2b, session):
    for on in ("/files", "Start", "SendInput"):
        e2b.inject(on, port_not_open=True, times=2)
    assert session.ok("6 * 7")["value"] == 42
    assert len(named(e2b, "POST /v2/sandboxes")) == 1


@pytest.mark.parametrize("fault", [{"lose_answer": True}, {"late_s": 1}], ids=str)
def test_a_create_whose_answer_is_lost_leaves_no_sandbox(rig, e2b, session, fault):
    strays = len(rig.worker.logs("e2b_stray_killed"))
    e2b.inject(CREATE, **fault)
    session.ok("x = 1")
    rig.worker.wait_for("e2b_stray_killed", strays + 1)
    assert len(e2b.sandboxes()) == 1
    assert session.ok("x")["session_state"] == "kept"


@pytest.mark.parametrize("fault", [{"lose_answer": True}, {"end": "error_frame"}, {"end": "stop", "after_bytes": 0}])
def test_the_guests_start_may_be_repeated(e2b, session, fault):
    e2b.inject(**GUEST, **fault)
    assert session.ok("6 * 7")["value"] == 42
    assert len(named(e2b, "POST /v2/sandboxes")) == 1


def test_frames_may_be_split_anywhere(e2b, session):
    e2b.inject("Start", split=3, times=2)
    assert session.ok("print('é' * 20000)")["stdout"] == "é" * 20000 + "\n"


@pytest.mark.parametrize("how", ["cut", "stop", "mid_frame", "error_frame", "garbage"])
def test_a_broken_stream_loses_no_output(e2b, session, how):
    session.ok("runs = 0")
    e2b.inject(**RELAY, end=how, after_bytes=100)  # The second stream breaks too, after the greeting.
    job = session.send(COUNTING, stream=True)
    session.client.event(job, "stdout")
    e2b.end_streams(how)
    result = session.client.result(job)
    assert (result["stdout"].split(), result["value"]) == (list("0123456789"), 1)
    assert session.ok("runs")["session_state"] == "kept"


def test_a_silent_stream_is_replaced(e2b, session):
    session.ok("runs = 0")
    e2b.end_streams("silence")
    result = session.ok(COUNTING)
    assert (result["stdout"].split(), result["value"], result["session_state"]) == (list("0123456789"), 1, "kept")
    starts = [base64.b64decode(request["body"]) for request in named(e2b, "POST /process.Process/Start")]
    assert sum(RELAY["having"].encode() in body for body in starts) > 1


@pytest.mark.parametrize("fault", [{"lose_answer": True}, {"status": 504}], ids=str)
def test_input_of_unknown_fate_is_not_sent_twice(e2b, session, fault):
    session.ok("runs = 0")
    e2b.inject("SendInput", **fault)
    assert session.ok(COUNTING)["value"] == 1
    sent = inputs(e2b)
    assert len(set(sent)) == len(sent) >= 3


@pytest.mark.parametrize(
    "on, fault",
    [
        ("Start", {"status": 502, "body": {"sandboxId": "i", "message": "The sandbox was not found", "code": 502}}),
        ("Start", {"status": 502, "body": "Bad Gateway"}),
        (DESCRIBE, {"status": 404, "body": "<html>Not found</html>", "times": 2}),
        (DESCRIBE, {"status": 404, "body": {"code": 404, "message": "no matching operation was found"}}),
        (DESCRIBE, {"status": 200, "body": "<html>Please sign in</html>", "times": 2}),
    ],
)
def test_only_the_api_can_say_that_a_sandbox_is_gone(e2b, session, on, fault):
    session.ok("x = 1")
    e2b.inject(on, **fault)
    e2b.end_streams("cut")
    wait_until(lambda: session.ok("x")["session_state"] == "kept" and not e2b.unused_faults(), "a new stream")


@pytest.mark.parametrize("store_is_back", [True, False])
def test_a_404_from_an_api_whose_own_store_fails_loses_no_session(e2b, session, store_is_back):
    """E2B then describes a live sandbox as missing, but answers 500 when asked to change its timeout."""
    session.ok("x = 1")
    wait_until(lambda: len(named(e2b, "GET /sandboxes/ID")) >= 3, "the first extension of the timeout to be over")
    e2b.inject(DESCRIBE, status=404, body={"code": 404, "message": "the sandbox doesn't exist"}, times=2)
    if not store_is_back:
        e2b.inject("/timeout|/refreshes", status=500, times=2)
    e2b.end_streams("cut")
    wait_until(lambda: session.ok("x")["session_state"] == "kept" and not e2b.unused_faults(), "a new stream")


def test_a_template_of_another_team_is_rejected_but_a_blocked_team_is_not(e2b, new_session):
    e2b.inject(CREATE, status=403, body={"code": 403, "message": "you don't have access to template 'base'"})
    result = new_session().run("1")
    assert result["status"] == "rejected"
    assert "sandbox.image" in result["error"]["message"]
    e2b.inject(CREATE, status=403, body={"code": 403, "message": "team is blocked"}, times=-1)
    assert new_session().run("1")["status"] == "unavailable"


def test_the_plans_cap_on_sandboxes_is_not_waited_out(services, new_fleet):
    fleet = new_fleet("e2b", e2b=services.e2b.account(max_sandboxes=1))
    fleet.start_worker()
    client = fleet.client()
    client.session().ok("1")
    result = client.run("1")
    assert result["status"] == "unavailable"
    assert len(named(fleet.e2b, "POST /v2/sandboxes")) <= 1 + 3  # The fleet itself tries three times.
    assert "--max-sandboxes" in result["error"]["message"]


def test_a_sandbox_whose_guest_has_exited_is_killed(e2b, session):
    session.ok("x = 1")
    (sandbox,) = e2b.sandboxes()
    e2b.shell(sandbox["sandboxID"], "kill -9 $(pgrep -of '^/opt/sandfleet/guest serve')")
    wait_until(lambda: not e2b.sandboxes(), "the sandbox to be killed")
    assert session.run("x")["status"] == "session_lost"


def test_the_templates_memory_holds(new_session):
    session = new_session(sandbox={"image": "small"})
    result = session.run("kept = b'x' * (400 << 20)")
    assert result["status"] == "out_of_memory"
    assert "1024" not in result["error"]["message"]
    handler = "def handler(event, context):\n    return context.memory_limit_in_mb"
    assert session.ok(handler, op="invoke")["value"] == "256"


def test_an_unknown_template_is_rejected(session):
    result = session.run("1", sandbox={"image": "nil"})
    assert result["status"] == "rejected"
    assert "template 'nil' not found" in result["error"]["message"]


def test_an_idle_time_beyond_the_plans_longest_run_is_rejected(new_session):
    result = new_session().run("1", sandbox={"idle_timeout_s": 1800})
    assert result["status"] == "rejected"
    assert "sandbox.idle_timeout_s: this E2B plan ends a sandbox after about 1200 s" in result["error"]["message"]
    new_session().ok("1", sandbox={"idle_timeout_s": 1000})


def test_secrets_reach_no_log_reply_or_sandbox(services, new_fleet):
    # A fleet of its own, because a worker that has just logged one outage keeps quiet about the next.
    fleet = new_fleet("e2b", e2b=services.e2b.account())
    worker, client, e2b = fleet.start_worker(), fleet.client(), fleet.e2b
    session = client.session()
    session.ok("1")
    (sandbox,) = e2b.sandboxes()
    script = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -ar e2b_ /tmp /workspace /home /root /opt; true"
    inside = e2b.shell(sandbox["sandboxID"], script)
    assert "guest" in inside
    assert not any(secret in inside for secret in e2b.secrets())

    e2b.inject("SendInput", status=401, body={"code": 401, "message": f"not one of {e2b.secrets()[1]} or {e2b.key}"})
    session.ok("1")
    assert "not one of ****" in worker.output()
    e2b.inject(CREATE, status=400, body={"code": 400, "message": f"no template for {e2b.key}"})
    assert "no template for ****" in client.run("1")["error"]["message"]
    assert_no_secret(fleet, client)


@pytest.mark.parametrize("paged_list", [True, False])
def test_an_old_server_is_used_and_swept(services, new_fleet, paged_list):
    e2b = services.e2b.account(old_routes_only=True, paged_list=paged_list, page_size=2, max_run_s=600)
    fleet = new_fleet("e2b", e2b=e2b, pool_size=0, sweep_interval="1s")
    worker = fleet.start_worker()
    session = fleet.client().session()
    session.ok("x = 1")
    worker.wait_for("e2b_run_limit")
    (ours,) = e2b.sandboxes()
    assert ours["request"]["secure"] is True
    for request in e2b.requests():
        recorded_requests.validate(request)

    foreign = e2b.create(ours["metadata"] | {"sandfleet_id": "foreign", "sandfleet_fleet": "another"})
    for number in range(5):
        e2b.create(ours["metadata"] | {"sandfleet_id": f"orphan-{number}"})
    wait_until(lambda: len(e2b.sandboxes()) == 2, "the sweep")
    assert {sandbox["sandboxID"] for sandbox in e2b.sandboxes()} == {ours["sandboxID"], foreign}
    assert session.ok("x")["session_state"] == "kept"
