"""The chart's ScaledObject drives Kubernetes's own autoscaler. KEDA is not packaged, so a stand-in joins the two."""

import collections
import contextlib
import json
import re
from pathlib import Path

import pytest

from harness.cluster.node import WAIT_S
from harness.cluster.pods import Pod
from harness.machine import wait_until

API_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"
METRICS_API = "v1beta1.external.metrics.k8s.io"


def translate(scaled):
    """The autoscaler's spec and each metric's trigger, as KEDA's hpa.go and metrics_api_scaler.go make them."""
    metrics, triggers = [], {}
    for number, trigger in enumerate(scaled["triggers"]):
        assert trigger["type"] == "metrics-api"
        kind, fields = trigger["metricType"], trigger["metadata"]
        name = f"s{number}-metric-api-" + re.sub("[/.:%()]", "-", fields["valueLocation"])
        target = {"type": kind, kind[0].lower() + kind[1:]: fields["targetValue"]}
        metrics.append({"type": "External", "external": {"metric": {"name": name}, "target": target}})
        triggers[name] = fields
    spec = {"scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment"} | scaled["scaleTargetRef"]}
    spec |= {"minReplicas": scaled["minReplicaCount"], "maxReplicas": scaled["maxReplicaCount"], "metrics": metrics}
    return spec | scaled["advanced"]["horizontalPodAutoscalerConfig"], triggers


@contextlib.contextmanager
def metrics_server(node, namespace, triggers, certificates):
    files = {file.name: file.read_text() for file in (certificates.server_cert, certificates.server_key)}
    node.api.create("secrets", namespace, {"metadata": {"name": "tls"}, "stringData": files})
    Pod(
        node,
        namespace,
        {"app": "keda"},
        {"volumes": [{"name": "tls", "secret": {"secretName": "tls"}}]},
        command=["python3", "-c", Path(__file__).with_name("keda_stand_in.py").read_text(), json.dumps(triggers)],
        volumeMounts=[{"name": "tls", "mountPath": "/tls"}],
    ).wait()
    service = {"selector": {"app": "keda"}, "ports": [{"port": 443, "targetPort": 6443}]}
    node.api.create("services", namespace, {"metadata": {"name": "keda"}, "spec": service})
    version, group = METRICS_API.split(".", 1)
    spec = {"group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100}
    spec |= {"service": {"namespace": namespace, "name": "keda"}, "insecureSkipTLSVerify": True}
    node.api.call("POST", API_SERVICES, {"metadata": {"name": METRICS_API}, "spec": spec})
    try:
        yield
    finally:
        node.api.call("DELETE", f"{API_SERVICES}/{METRICS_API}")


@pytest.mark.timeout(1800)
def test_the_workers_follow_demand_past_the_partitions_and_stay_while_they_run_jobs(
    node, new_release, custom_resources, certificates, private
):
    release, keda = new_release(), private(node.namespace())
    release.apply(worker={"replicas": 2, "settings": {"partitions": 1, "concurrency": 2}})
    release.wait()

    def replicas():
        return release.get("deployments", "worker")["spec"]["replicas"]

    scaling = {"enabled": True, "minReplicas": 1, "maxReplicas": 3, "targetDemand": 1, "scaleDownSeconds": 0}
    release.apply(autoscaling=scaling | {"kedaNamespace": keda, "lagThreshold": None})
    assert replicas() == 2, "turning it on must not remove workers"
    name = "blue-sandfleet-worker"
    scaled = node.api.call("GET", f"/apis/keda.sh/v1alpha1/namespaces/{release.namespace}/scaledobjects/{name}")
    spec, triggers = translate(scaled["spec"])
    spec["behavior"]["scaleDown"]["policies"][0]["periodSeconds"] = 1

    client, hold = release.fleet.client(), {"code": "import time; time.sleep(1700)", "stream": True, "timeout_s": 1750}
    jobs = {session: client.send(hold | {"session": session}) for session in "abcde"}
    private(metrics_server(node, keda, triggers, certificates))
    node.api.create("horizontalpodautoscalers", release.namespace, {"metadata": {"name": name}, "spec": spec})
    for job in jobs.values():
        client.event(job, "started", timeout=2 * WAIT_S)
    assert replicas() == 3
    release.apply(worker={"replicas": 1}, autoscaling={"maxReplicas": 4})
    assert replicas() == 3, "an upgrade must not undo the autoscaler's work"

    def cancel(session):
        client.send({"op": "cancel", "target": jobs[session]})
        assert client.result(jobs[session], WAIT_S)["status"] == "cancelled"

    running = collections.defaultdict(list)
    for session in json.loads(release.fleet.command("status", "--json").stdout)["sessions"]:
        running[session["worker"]].append(session["session"])
    assert len(running) == 3
    for session in (session for _, *others in running.values() for session in others):
        cancel(session)

    def demand_is_half():
        metrics = release.get("horizontalpodautoscalers", "worker")["status"].get("currentMetrics") or [{}]
        return metrics[0].get("external", {}).get("current", {}).get("value") == "500m"

    wait_until(demand_is_half, "the autoscaler to see that two workers would do", WAIT_S, interval=0.5)
    assert replicas() == 3

    for session, *_ in running.values():
        cancel(session)
    wait_until(lambda: replicas() == 1, "the idle workers to go", WAIT_S, interval=0.5)
