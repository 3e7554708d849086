"""What the chart makes of its values, and that the API server accepts it. Nothing is started."""

import itertools
import shutil

import pytest

from harness.cluster.api import ApiError
from harness.cluster.chart import CHART, RESTRICTED, helm, merged, render
from harness.program import sandfleet
from harness.releases import extract_source

LEAST = {"brokers": "kafka:9092", "store": "s3://sandfleet/chart"}
MOST = LEAST | {
    "namespaces": ["red", "green"],
    "filesSecret": "files",
    "sandboxPullSecret": "registry",
    "drainSeconds": 100,
    "env": {"AWS_REGION": "eu-west-1", "NUMBER": 2000000},
    "worker": {"settings": {"pool-size": 2, "network": False, "kafka-options": ["a=$(B)", "c=d"]}},
    "engine": {"replicas": 3, "storageClass": "fast", "runtimeClassName": "kata"},
    "networkPolicy": {"metricsFrom": [], "engineEgress": [{"ports": [{"port": 5000}]}]},
    "autoscaling": {"enabled": True, "lagThreshold": 10, "triggerAuthentication": "kafka"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}
E2B = LEAST | {"backend": "e2b", "gateway": {"enabled": False}, "serviceMonitor": {"enabled": True}}
PODS = MOST | {
    "backend": "kubernetes",
    "imagePullSecrets": [{"name": "own"}, {"name": "registry"}],
    "sandboxes": {
        "quota": {"pods": 500, "requests.memory": "200Gi"},
        "allowOpenNetwork": True,
        "runtimeClassName": "gvisor",
        "podAnnotations": {"note": "$(A)"},
        "nodeSelector": {"pool": "sandboxes", "spot": True},
        "tolerations": [{"key": "a", "operator": "Exists"}, {"key": "b", "value": "c", "effect": "NoSchedule"}],
    },
}


def pod(workload):
    return workload["spec"]["template"]["spec"]


def arguments(objects):
    return pod(objects["Deployment", "worker"])["containers"][0]["args"]


@pytest.mark.parametrize(
    "name, values",
    [("sandfleet", LEAST), ("a" * 53, MOST), ("e2b", E2B), ("a" * 53, PODS)],
    ids=["least", "most", "e2b", "pods"],
)
def test_the_api_server_accepts_the_chart(node, custom_resources, private, name, values):
    helm("lint", CHART, "--strict", values=values)
    namespace = private(node.namespace())
    for item in render(values, name, namespace=namespace).values():
        plural = item["kind"].lower().replace("policy", "policie") + "s"
        where = f"/{'api' if item['apiVersion'] == 'v1' else 'apis'}/{item['apiVersion']}"
        where += f"/namespaces/{item['metadata']['namespace']}" if plural != "namespaces" else ""
        node.api.call("POST", f"{where}/{plural}", item, dryRun="All", fieldValidation="Strict")
        if plural == "namespaces":
            private(node.namespace(item["metadata"]["name"]))


def test_only_the_engines_need_more_than_the_restricted_standard(node, private):
    namespace = private(node.namespace(labels=RESTRICTED))
    objects = render(MOST)

    def admit(spec):
        node.api.create("pods", namespace, {"metadata": {"name": "pod"}, "spec": spec}, dryRun="All")

    admit(pod(objects["Deployment", "worker"]))
    admit(pod(objects["Deployment", "gateway"]))
    engine = pod(render(LEAST)["StatefulSet", "engine"])
    engine["volumes"].append({"name": "images", "emptyDir": {}})  # The StatefulSet's controller would add the claim.
    with pytest.raises(ApiError, match=r"403.*privileged"):
        admit(engine)


def test_values_reach_their_places():
    objects = render(MOST)
    worker = objects["Deployment", "worker"]
    [container] = pod(worker)["containers"]
    assert {"--drain-timeout=100s", "--network=false", "--kafka-options=a=$$(B)"} <= set(container["args"])
    assert {"name": "NUMBER", "value": "2000000"} in container["env"]
    assert pod(worker)["terminationGracePeriodSeconds"] > 100
    assert "replicas" not in worker["spec"], "applying it would undo the autoscaler's work"
    gateways = objects["Deployment", "gateway"]["spec"]["selector"]
    assert {"podSelector": gateways} in objects["NetworkPolicy", "worker"]["spec"]["ingress"][0]["from"]
    alone = render(E2B | {"networkPolicy": {"metricsFrom": []}})
    assert "ingress" not in alone["NetworkPolicy", "worker"]["spec"], "an empty list must admit nobody"
    assert {part for _, part in render(E2B)} == {"worker"}
    assert f"sandfleet {worker['metadata']['labels']['app.kubernetes.io/version']}\n" == sandfleet("--version").stdout


def test_the_sandboxes_values_become_the_workers_flags():
    objects = render(PODS)
    assert {word for word in arguments(objects) if word.startswith("--kubernetes-")} == {
        "--kubernetes-namespace=agents-blue-sandboxes",
        "--kubernetes-guest-image=sandfleet:0.2.0",
        "--kubernetes-check-port=8081",
        "--kubernetes-allow-open-network",
        "--kubernetes-runtime-class=gvisor",
        "--kubernetes-annotations=note=$$(A)",
        "--kubernetes-node-selector=pool=sandboxes,spot=true",
        "--kubernetes-tolerations=a,b=c:NoSchedule",
        "--kubernetes-pull-secrets=registry,own",
    }
    assert objects["ResourceQuota", "sandbox"]["spec"]["hard"] == PODS["sandboxes"]["quota"]
    assert "engine" not in {part for _, part in objects}


@pytest.mark.parametrize(
    "change, standard",
    [
        ({}, "restricted"),
        ({"worker": {"settings": {"allow-writable": False}}}, "restricted"),
        ({"worker": {"settings": {"allow-writable": True}}}, "baseline"),
        ({"worker": {"settings": {"writable": "true"}}}, "baseline"),
        ({"sandboxes": {"podSecurity": "baseline"}}, "baseline"),
    ],
)
def test_the_sandboxes_namespace_enforces_the_strictest_standard_that_will_do(change, standard):
    labels = render(merged(PODS, change))["Namespace", "sandbox"]["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == standard


def test_an_operator_s_own_namespace_and_account_are_used_and_not_made():
    objects = render(PODS | {"serviceAccountName": "mine", "sandboxes": {"namespace": "own", "createNamespace": False}})
    assert not {"Namespace", "ServiceAccount"} & {kind for kind, _ in objects}
    binding = objects["RoleBinding", "sandbox"]
    assert binding["metadata"]["namespace"] == "own"
    assert binding["subjects"] == [{"kind": "ServiceAccount", "name": "mine", "namespace": "agents"}]
    assert not pod(objects["Deployment", "gateway"])["automountServiceAccountToken"]


@pytest.mark.parametrize("made", [True, False])
def test_an_uninstall_gives_the_remaining_sandboxes_no_network(made):
    policy = render(PODS | {"sandboxes": {"createNamespace": made}})["NetworkPolicy", "sandbox"]
    assert policy["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}


@pytest.mark.parametrize("values, thresholds", [({}, ["24"]), ({"lagThreshold": None}, [])])
def test_autoscaling_follows_kafka_s_lag_as_in_the_first_release_unless_told_not_to(values, thresholds):
    triggers = render(LEAST | {"autoscaling": {"enabled": True} | values})["ScaledObject", "worker"]["spec"]["triggers"]
    assert [each["metadata"]["lagThreshold"] for each in triggers if each["type"] == "kafka"] == thresholds


def test_the_workers_and_the_gateway_share_a_cloud_role_with_no_token_for_the_api():
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/store"}
    objects = render(LEAST | {"serviceAccountAnnotations": role})
    account = objects["ServiceAccount", "worker"]["metadata"]
    assert account["annotations"] == role
    for spec in (pod(objects["Deployment", part]) for part in ("worker", "gateway")):
        assert (spec["serviceAccountName"], spec["automountServiceAccountToken"]) == (account["name"], False)


def test_keda_is_given_names_that_resolve_from_its_own_namespace():
    triggers = render(MOST | {"brokers": "kafka:9092, bare,kafka.other:9092,10.0.0.1:1,[::1]:2"})[
        "ScaledObject", "worker"
    ]
    lags = [trigger for trigger in triggers["spec"]["triggers"] if trigger["type"] == "kafka"]
    assert [(each["metadata"]["topic"], each["metadata"]["consumerGroup"]) for each in lags] == [
        ("red.jobs", "red.workers"),
        ("green.jobs", "green.workers"),
    ]
    qualified = "kafka.agents.svc:9092,bare.agents.svc,kafka.other:9092,10.0.0.1:1,[::1]:2"
    wanted = {"bootstrapServers": qualified, "lagThreshold": "10", "allowIdleConsumers": "true"}
    assert wanted.items() <= lags[0]["metadata"].items()
    assert lags[0]["authenticationRef"] == {"name": "kafka"}


@pytest.mark.parametrize("values", [LEAST, MOST, E2B], ids=["least", "most", "e2b"])
def test_the_first_release_s_values_keep_their_meaning(tmp_path, values):
    """As under `helm upgrade --reuse-values`, which keeps the old chart's defaults and gives none for new values."""
    extract_source("0.1.0", tmp_path, "deploy/helm")
    old_chart = tmp_path / "deploy/helm/sandfleet"
    old = render(values, chart=old_chart)
    defaults = (old_chart / "values.yaml").read_text()
    new_chart = shutil.copytree(CHART, tmp_path / "new")
    (new_chart / "values.yaml").write_text(defaults)
    upgraded = render(values, chart=new_chart)
    for name, field in itertools.product(old, ("selector", "volumeClaimTemplates")):  # An upgrade may change neither.
        assert upgraded[name].get("spec", {}).get(field) == old[name].get("spec", {}).get(field), name

    shutil.copy(old_chart / "Chart.yaml", new_chart)  # Every object is labelled with the version.
    new = render(values, chart=new_chart)
    changed = {("StatefulSet", "engine"), ("NetworkPolicy", "worker"), ("ScaledObject", "worker")}
    assert {name for name in old if new[name] != old[name]} <= changed
    assert new.keys() - old.keys() <= {("Service", "demand")}
    if engines := old.get(("StatefulSet", "engine")):
        [before], [after] = pod(engines)["containers"], pod(new["StatefulSet", "engine"])["containers"]
        assert before == {name: value for name, value in after.items() if name != "command"} | {
            "args": ["dockerd", *after["args"]]
        }


@pytest.mark.parametrize(
    "change, named",
    [
        ({"brokers": ""}, "brokers must"),
        ({"store": "/data"}, "store must"),
        ({"backend": "bwrap"}, "backend"),
        ({"engine": {"replicas": 0}}, "replicas"),
        ({"autoscaling": {"targetDemand": 80}}, "targetDemand"),
        ({"autoscaling": {"targetDemand": "0"}}, "targetDemand"),
        ({"worker": {"settings": {"drain-timeout": "5m"}}}, "worker.settings.drain-timeout"),
        ({"worker": {"settings": {"kubernetes-check-port": 1}}}, "worker.settings.kubernetes-check-port"),
        ({"serviceAccountName": "a", "serviceAccountAnnotations": {"b": "c"}}, "serviceAccountAnnotations"),
        ({"sandboxes": {"namespace": "agents"}}, "sandboxes.namespace must not"),
        ({"sandboxes": {"namespace": "Not one"}}, "namespace"),
        ({"sandboxes": {"runtimeClass": "gvisor"}}, "runtimeClass"),
        ({"sandboxes": {"tolerations": [{"operator": "Exists"}]}}, "key"),
        ({"sandboxes": {"podAnnotations": {"list": "a,b"}}}, "list under sandboxes"),
        ({"sandboxes": {"podSecurity": "restricted"}, "worker": {"settings": {"writable": True}}}, "baseline"),
    ],
)
def test_a_bad_value_is_named(change, named):
    with pytest.raises(RuntimeError, match=named):
        render(LEAST | {"backend": "kubernetes"} | change)
