"""The Kubernetes backend against a mock of the API, which fails as a real one can. tests/cluster has the real one."""

import base64
import json
import signal

import pytest

from harness.client import outcome
from harness.gate import Gate
from harness.machine import wait_until
from harness.pods.mock_api import MockApi, refusal

SLEEP = "print('asleep', flush=True); import time; time.sleep(170)"
UNAVAILABLE = refusal(503, "the server is currently unable to handle the request")


@pytest.fixture
def api(private, tmp_path, certificates):
    return private(MockApi(tmp_path, certificates))


@pytest.fixture
def fleet(new_fleet, api):
    return new_fleet("kubernetes", "example.test/image", cluster=api)


@pytest.fixture
def client(fleet):
    fleet.worker = fleet.start_worker()
    return fleet.client()


def start_sleeping(session):
    job = session.send(SLEEP, stream=True, timeout_s=175)
    session.client.event(job, "stdout")
    return job


def waiting(name, reason, message):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"phase": "Pending", "containerStatuses": [{"name": name, "image": "example.test/image", "state": state}]}


def test_warm_cells_and_adoption_need_no_api(api, fleet, client):
    session = client.session()
    session.ok("x = 0")
    second = fleet.start_worker()
    for verb in ("namespace", "create", "get", "list", "watch", "delete"):
        api.fail(verb, UNAVAILABLE)
    asked = api.count("get")
    assert [session.ok("x += 1; x")["value"] for _ in range(3)] == [1, 2, 3]
    assert api.count("get") <= asked + 2  # Only a link that is slow to open asks.
    fleet.worker.kill()
    adopted = session.ok("x")
    assert (adopted["value"], adopted["session_state"], adopted["ran_on"]["worker"]) == (3, "kept", second.id)


def test_a_rotated_token_is_used_at_once(api, client):
    client.run("1")
    api.rotate_token()
    assert client.run("1")["status"] == "ok"
    wait_until(lambda: not api.pods, "the pods to be deleted")


def test_a_refused_token_is_named_and_not_quoted(api, fleet):
    worker, client = fleet.start_worker(unreachable_timeout="1s"), fleet.client()
    old, api.token = api.token, "another"
    result = client.run("1")
    assert outcome(result) == ("unavailable", "BackendUnavailable")
    assert f"does not accept the credentials of the kubeconfig {api.kubeconfig}" in result["error"]["message"]
    worker.wait_for("site_unhealthy")
    api.rotate_token()
    worker.wait_for("site_healthy")
    assert client.run("1")["status"] == "ok"
    assert old not in worker.output()


def test_a_throttled_call_waits_and_is_repeated(api, fleet, client):
    for verb in ("create", "delete"):
        api.fail(verb, refusal(429, "Too many requests"), times=2, headers={"Retry-After": 1})
    result = client.run("1")
    assert (result["status"], api.count("create")) == ("ok", 3)
    assert result["metrics"]["queued_ms"] >= 2000
    wait_until(lambda: not api.pods, "the pod to be deleted")
    assert not fleet.worker.logs("dependency_error")


def test_throttling_that_goes_on_is_named_and_leaves_the_site_healthy(api, fleet):
    worker = fleet.start_worker(unreachable_timeout="1s")
    for verb in ("create", "namespace"):
        api.fail(verb, refusal(429, "Too many requests"), headers={"Retry-After": 3600})
    result = fleet.client().run("1")
    assert outcome(result) == ("unavailable", "BackendUnavailable")
    assert "429: Too many requests" in result["error"]["message"]
    assert not worker.logs("site_unhealthy")


@pytest.mark.parametrize("quota", [1, 10], ids=["fills the quota", "has room"])
def test_a_create_whose_answer_is_lost_makes_one_pod(api, fleet, quota):
    api.quota = quota
    api.fail("watch", UNAVAILABLE)
    api.fail("create", lost=True, times=1)
    fleet.start_worker()
    result = fleet.client().run("1")
    assert (result["status"], api.created) == ("ok", [result["ran_on"]["sandbox"]])
    assert api.count("create") == 2
    wait_until(lambda: not api.pods, "the pod to be deleted")


@pytest.mark.parametrize("deletable", [True, False], ids=["at once", "by the sweep"])
def test_a_create_that_is_never_answered_leaves_no_pod(api, fleet, deletable):
    api.fail("create", lost=True)
    for verb in ("watch", "get") if deletable else ("watch", "get", "delete"):
        api.fail(verb, UNAVAILABLE)
    fleet.start_worker(unreachable_timeout="1s", sweep_interval="1h" if deletable else "1s")
    assert outcome(fleet.client().run("1")) == ("unavailable", "BackendUnavailable")
    assert api.created
    assert bool(api.pods) != deletable
    api.mend()
    wait_until(lambda: not api.pods, "the sweep")


def test_the_sweep_reads_every_page_and_starts_again_if_the_list_expires(api, fleet):
    api.page_size = 2
    worker, session = fleet.start_worker(sweep_interval="1s"), fleet.client().session()
    kept = session.ok("x = 1")["ran_on"]["sandbox"]
    labels = api.pods[kept]["metadata"]["labels"]
    with api.changed:
        api.fail("list", refusal(410, "The provided continue parameter is too old"), times=1)
        for name in [*(f"sandfleet-{number}-p" for number in range(7)), "stranger"]:
            own = labels | ({"sandfleet.fleet": "another"} if name == "stranger" else {})
            api.add({"metadata": {"name": name, "labels": own}, "spec": {}, "status": {"phase": "Pending"}})
    wait_until(lambda: set(api.pods) == {kept, "stranger"}, "the sweep")
    assert len(worker.logs("swept")) == 7
    assert any("continue" in query for _, query in api.requests)
    assert session.ok("x")["value"] == 1


def test_an_eviction_that_an_expired_watch_missed_is_still_noticed(api, fleet, client):
    session = client.session()
    pod = session.ok("x = 41")["ran_on"]["sandbox"]
    with api.changed:
        api.mark_evicted(pod, 170)
        api.forget_history()
    fleet.worker.wait_for("evicted", saved=True)
    result = session.ok("x + 1")
    assert (result["value"], result["session_state"]) == (42, "restored")
    assert set(api.pods) == {result["ran_on"]["sandbox"]}


def test_a_kubelet_s_own_stop_is_heard_from_the_guest_and_code_cannot_forge_it(api, fleet, client):
    session = client.session()
    forge = """
import ctypes, os, platform, signal, struct
os.kill(1, signal.SIGTERM)
number = {'x86_64': 129, 'aarch64': 138}[platform.machine()]  # rt_sigqueueinfo, with no sender.
sent = [ctypes.CDLL(None).syscall(number, 1, 2, struct.pack('3i116x', 2, 0, code)) for code in (0, -1)]
"""
    pod = session.ok(forge)["ran_on"]["sandbox"]
    kept = session.ok("import time; time.sleep(2); sent")
    assert (kept["value"], session.ok("1")["session_state"]) == ([-1, 0], "kept")
    api.signal(pod, signal.SIGQUIT)
    fleet.worker.wait_for("evicted", saved=True)
    restored = session.ok("sent")
    assert (restored["value"], restored["session_state"]) == ([-1, 0], "restored")


def test_an_evicted_pod_finishes_its_job_and_starts_no_other(api, fleet, client):
    fleet.start_worker()
    session = client.session()
    pod = session.ok("x = 1")["ran_on"]["sandbox"]
    gate = Gate(session, after="x += 1")
    behind = session.send("x")
    api.mark_evicted(pod, 170)
    wait_until(lambda: any(":eviction:" in key for key in fleet.redis_keys()), "the workers to notice")
    assert gate.finish()["ran_on"]["sandbox"] == pod
    result = client.result(behind)
    assert (result["value"], result["session_state"]) == (2, "restored")
    assert sum(len(worker.logs("rescued")) for worker in fleet.processes) == 1


def test_a_job_that_would_outlast_an_eviction_is_stopped_and_its_session_saved(api, client):
    session = client.session()
    pod = session.ok("x = 1")["ran_on"]["sandbox"]
    job = start_sleeping(session)
    api.signal(pod, signal.SIGTERM)
    result = client.result(job)
    assert (*outcome(result), result["stdout"]) == ("interrupted", "SandboxEvicted", "asleep\n")
    after = session.ok("x")
    assert (after["value"], after["session_state"]) == (1, "restored")


def test_a_job_that_can_no_longer_run_again_is_stopped_too(api, client):
    session = client.session(sandbox={"durable": True})
    pod = session.ok("x = 1")["ran_on"]["sandbox"]
    job = start_sleeping(session)
    assert session.job(op="write_files", files=[{"path": "beside", "text": "kept"}], concurrent=True)["status"] == "ok"
    api.mark_evicted(pod, 20)
    assert outcome(client.result(job)) == ("interrupted", "SandboxEvicted")
    assert session.ok("open('beside').read()")["value"] == "kept"


def test_a_draining_worker_saves_a_session_whose_end_only_it_has_heard_of(api, fleet, client):
    session = client.session()
    pod = session.ok("x = 1")["ran_on"]["sandbox"]
    job = start_sleeping(session)
    fleet.start_worker()
    fleet.worker.terminate()
    fleet.worker.wait_for("draining")
    api.signal(pod, signal.SIGTERM)
    assert outcome(client.result(job)) == ("interrupted", "SandboxEvicted")
    wait_until(lambda: pod not in api.pods, "the session to be saved")
    after = session.ok("x")
    assert (after["value"], after["session_state"]) == (1, "restored")


def test_a_job_that_comes_after_its_container_was_killed_is_not_blamed(api, client):
    session = client.session(sandbox={"durable": True})
    pod = session.ok("x = 1")["ran_on"]["sandbox"]
    api.kill(pod)
    asked, job = api.count("get"), session.send("x", tools=["none"])
    wait_until(lambda: api.count("get") > asked + 3, "the worker to ask")
    api.report_end(pod, 137, "OOMKilled")
    result = client.result(job)
    assert (result["status"], result["session_state"]) == ("ok", "restored")


def test_an_evicted_pod_that_dies_unsaved_loses_its_session_and_says_so(api, fleet, client):
    session = client.session()
    pod = session.ok("x = 1")["ran_on"]["sandbox"]
    api.kill(pod)
    api.mark_evicted(pod, 170)
    fleet.worker.wait_for("rescue_failed")
    api.report_end(pod, 137)
    assert outcome(session.run("x")) == ("session_lost", "SandboxGone")


def test_an_evicted_spare_is_replaced(api, fleet):
    fleet.start_worker(pool_size=1)
    (spare,) = wait_until(lambda: [name for name, pod in api.pods.items() if "podIP" in pod["status"]], "a spare")
    api.mark_evicted(spare, 170)
    wait_until(lambda: api.pods and spare not in api.pods, "another spare")


@pytest.mark.parametrize(
    "reason, status, expected",
    [
        ("OOMKilled", {}, ("out_of_memory", "SandboxOutOfMemory")),
        ("Error", {}, ("interrupted", "SandboxGone")),
        ("OOMKilled", {"reason": "Evicted", "message": "The node was low on disk"}, ("interrupted", "SandboxGone")),
    ],
    ids=["memory", "another kill", "the node's eviction"],
)
def test_a_container_that_is_killed_whole_is_blamed_rightly(api, fleet, client, reason, status, expected):
    """As on cgroup v2, where Linux kills all of a container for memory. The kubelet says why only afterwards."""
    session = client.session(sandbox={"durable": True})
    pod = session.ok("x = 1")["ran_on"]["sandbox"]
    job = session.send(SLEEP, stream=True, tools=["none"])
    client.event(job, "stdout")
    asked = api.count("get")
    api.kill(pod)
    wait_until(lambda: api.count("get") > asked, "the worker to ask")
    api.report_end(pod, 137, reason, status)
    assert outcome(client.result(job)) == expected
    assert status.get("message", "") in fleet.worker.wait_for("sandbox_lost")["error"]
    assert session.ok("x")["session_state"] == "restored"


def test_a_404_that_is_not_the_api_s_own_loses_no_session(api, fleet):
    first, session = fleet.start_worker(), fleet.client().session()
    pod = session.ok("x = 1")["ran_on"]["sandbox"]
    first.kill()
    api.fail("get", (404, b"<html>no such route</html>"))
    api.signal(pod, signal.SIGSTOP)
    fleet.start_worker()
    job, asked = session.send("x"), api.count("get")
    wait_until(lambda: api.count("get") > asked + 1, "the worker to ask twice")
    api.signal(pod, signal.SIGCONT)
    assert session.client.result(job)["value"] == 1


def test_another_pod_at_a_lost_one_s_address_is_not_taken_for_it(api, fleet, client):
    lost, other = client.session(), client.session()
    names = [session.ok(f"x = {number}")["ran_on"]["sandbox"] for number, session in enumerate([lost, other])]
    fleet.worker.kill()
    with fleet.redis_client() as redis, api.changed:
        (key,) = [key for key in fleet.redis_keys() if key.endswith(f":session:{lost.name}") and "history" not in key]
        ref = json.loads(redis.hget(key, "ref")) | {"handle": api.pods[names[1]]["status"]["podIP"]}
        redis.hset(key, "ref", json.dumps(ref))
        api.kill(names[0])
        del api.pods[names[0]]
    fleet.start_worker()
    assert outcome(lost.run("x")) == ("session_lost", "SandboxGone")
    assert other.ok("x")["value"] == 1


def test_a_job_waits_for_room_in_the_quota_and_is_then_told_of_it(api, fleet):
    api.quota = 0
    worker, client = fleet.start_worker(slot_timeout="2s"), fleet.client()
    result = client.run("1")
    assert outcome(result) == ("unavailable", "NoSandboxSlot")
    assert "exceeded quota: few" in result["error"]["message"]
    worker.stop()
    fleet.start_worker(slot_timeout="170s")
    job, asked = client.send({"code": "1"}), api.count("create")
    wait_until(lambda: api.count("create") > asked, "a refusal")
    api.quota = 1
    assert client.result(job)["status"] == "ok"


@pytest.mark.parametrize(
    "status, expected, cause",
    [
        (waiting("sandbox", "ErrImagePull", "example.test/image: not found"), "rejected", "image: not found"),
        (waiting("sandbox", "ErrImagePull", "dial tcp: connection refused"), "unavailable", "connection refused"),
        (waiting("guest", "ErrImagePull", "not found"), "unavailable", "--kubernetes-guest-image"),
        (waiting("sandbox", "CreateContainerError", "no space left"), "unavailable", "no space left"),
        (
            {"phase": "Failed", "reason": "OutOfpods", "message": "Node is full"},
            "unavailable",
            "OutOfpods: Node is full",
        ),
    ],
    ids=["no image", "no registry", "no guest", "no container", "refused by the node"],
)
def test_a_pod_that_cannot_start_is_explained_and_deleted(api, fleet, status, expected, cause):
    api.pending = status
    fleet.start_worker(unreachable_timeout="1s")
    result = fleet.client().run("1")
    assert (result["status"], cause in result["error"]["message"]) == (expected, True), result
    assert api.created
    assert not api.pods


def test_a_worker_that_stops_while_a_pod_waits_leaves_it_to_the_next(api, fleet):
    api.pending = {"phase": "Pending"}
    worker = fleet.start_worker(drain_timeout="1s", pool_size=1)
    wait_until(lambda: api.pods, "a pod")
    worker.stop()
    fleet.start_worker(sweep_interval="1s")
    wait_until(lambda: not api.pods, "the sweep")


def test_nothing_runs_on_an_open_network_and_a_forsaken_check_pod_is_deleted(api, fleet):
    labels = {"app.kubernetes.io/managed-by": "sandfleet", "sandfleet.network": "check"}
    api.add({"metadata": {"name": "forsaken", "labels": labels}, "spec": {}, "status": {"phase": "Succeeded"}})
    overdue = {"name": "unscheduled", "labels": labels, "creationTimestamp": "2020-01-01T00:00:00Z"}
    api.add({"metadata": overdue, "spec": {}, "status": {"phase": "Pending"}})
    worker, client = fleet.start_worker(kubernetes_allow_open_network=False, allow_network=True), fleet.client()
    result = client.run("1")
    assert outcome(result) == ("rejected", "OptionUnenforceable")
    assert "--kubernetes-allow-open-network" in result["error"]["message"]
    assert worker.logs("network_open")
    assert not api.pods
    assert client.run("1", sandbox={"network": True})["status"] == "ok"


def test_a_kubeconfig_may_hold_its_authority_and_be_named_by_the_variable(api, fleet, certificates):
    data = base64.b64encode(certificates.ca.read_bytes()).decode()
    text = api.kubeconfig.read_text().replace(f"authority: {certificates.ca}", f"authority-data: {data}")
    api.kubeconfig.write_text(text.replace("tokenFile: token", f"token: {api.token}"))
    fleet.start_worker(env={"SANDFLEET_KUBECONFIG": None, "KUBECONFIG": api.kubeconfig})
    assert fleet.client().run("1")["status"] == "ok"


def test_a_server_of_another_authority_is_sent_nothing(api, fleet, certificates):
    api.kubeconfig.write_text(api.kubeconfig.read_text().replace(f"certificate-authority: {certificates.ca}", ""))
    assert "certificate" in fleet.start_worker(wait=False).wait_for("dependency_error")["error"]
    assert not api.requests


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"SANDFLEET_KUBERNETES_GUEST_IMAGE": None}, "--kubernetes-guest-image"),
        ({"SANDFLEET_KUBECONFIG": "/nonexistent"}, "open /nonexistent"),
        ({"SANDFLEET_KUBECONFIG": None, "KUBECONFIG": "/a:/b"}, "several files"),
        ({"SANDFLEET_KUBERNETES_NAMESPACE": "../nodes"}, "cannot be a namespace"),
        ({"SANDFLEET_KUBERNETES_TOLERATIONS": "gpu:Never"}, "NoSchedule"),
        ({"SANDFLEET_KUBERNETES_NODE_SELECTOR": "gpu"}, "KEY=VALUE"),
    ],
)
def test_a_bad_setting_stops_the_worker_and_is_named(fleet, change, cause):
    done = fleet.command("worker", env=change)
    assert (done.returncode != 0, cause in done.stderr) == (True, True), done.stderr


def test_the_doctor_names_missing_rights_and_a_refused_pod(api, fleet):
    def findings(*flags):
        lines = map(json.loads, fleet.command("doctor", "--json", *flags).stdout.splitlines())
        return {each["check"][11:]: each for each in lines if each["check"].startswith("kubernetes.")}

    verdicts = {check: each["verdict"] for check, each in findings("--allow-writable").items()}
    assert verdicts == dict.fromkeys(["api", "rights", "admission", "writable", "sandbox"], "ok") | {"network": "warn"}
    assert (len(api.created), api.pods) == (1, {})
    api.fail("create", refusal(403, "violates PodSecurity"))
    assert "baseline" in findings("--writable")["writable"]["remedy"]
    for verb in ("watch", "delete"):
        api.fail(verb, refusal(403, "forbidden"))
    assert findings()["rights"]["detail"] == "the worker may not delete, watch pods"
