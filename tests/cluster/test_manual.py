"""The manual's way from an empty cluster to a job, as it is written there."""

import contextlib
import os
import re
import shutil

import pytest

from harness import images
from harness.cluster.programs import helm_program, tool
from harness.dockerfiles import SERVICES, WORKER
from harness.examples import examples
from harness.machine import ROOT

REGISTRY = "registry.invalid"  # The node has the images under these names, and pulls nothing.


@pytest.mark.timeout(2400)
def test_an_operator_gets_from_nothing_to_a_job(node, tmp_path):
    [steps] = [
        example for example in examples("docs/operating/deployment.md", "sh") if "trial-services" in example.code
    ]
    node.add_name(WORKER, f"{REGISTRY}/sandfleet:0.2.0")
    node.add_name(images.minimal().tag, f"{REGISTRY}/sandfleet-sandbox:latest")
    services = shutil.copytree(ROOT / "deploy/helm", tmp_path / "deploy/helm") / "trial-services.yaml"
    services.write_text(
        re.sub(r"( +)image: .*", rf"\1image: {SERVICES}\n\1imagePullPolicy: Never", services.read_text())
    )
    path = f"{helm_program().parent}:{tool('kubectl').parent}:{os.environ['PATH']}"
    try:
        env = {"REGISTRY": REGISTRY, "KUBECONFIG": node.kubeconfig, "PATH": path, "HOME": tmp_path, "NO_PROXY": "*"}
        assert '"stdout":"42\\n"' in steps.run(tmp_path, env, timeout=2000)
        assert node.api.list("pods", "agents-blue-sandboxes", "sandfleet.network=closed")
    finally:
        print(node.kubectl("get", "pods,events", "--namespace=agents"))
        for namespace in ("agents", "agents-blue-sandboxes"):
            with contextlib.suppress(OSError):
                node.api.delete("namespaces", None, namespace)
                node.api.delete("pods", namespace, gracePeriodSeconds=1)
