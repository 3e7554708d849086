"""A namespace of the real node, set up as docs/operating/kubernetes.md says, for workers in the node's network."""

import contextlib
import functools
import hashlib
import os
import shutil

from .. import images
from ..cluster.node import INSIDE, WAIT_S
from ..machine import cached, wait_until
from ..program import BINARY

ALL_PODS = "app.kubernetes.io/managed-by=sandfleet"
# The backend, as a test's parameter. It can run only inside a node's network.
ON_NODE = ["kubernetes"] if os.environ.get(INSIDE) else []


@functools.cache
def guest_image():
    """All that --kubernetes-guest-image needs: the guest of the program under test."""
    guest = BINARY.parent / "worker/guest/guest"

    def build(directory):
        image = images.Image(directory)
        (image.root / "usr/lib/sandfleet").mkdir(parents=True)
        shutil.copy(guest, image.root / "usr/lib/sandfleet")
        images.pack(image)

    return images.Image(cached("guest", hashlib.sha256(guest.read_bytes()).hexdigest(), build))


class PodNamespace(contextlib.ExitStack):
    """The worker's account has only the documented rights. `standard` is the Pod Security Standard to enforce."""

    def __init__(self, node, directory, standard):
        super().__init__()
        self.node, self.api = node, node.api
        self.name = self.enter_context(node.namespace(labels={"pod-security.kubernetes.io/enforce": standard}))
        rules = [
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "get", "list", "watch", "delete"]},
            {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"], "resourceNames": [self.name]},
        ]
        self.create("serviceaccounts", "worker")
        self.create("roles", "worker", rules=rules)
        subjects = [{"kind": "ServiceAccount", "name": "worker"}]
        self.create("rolebindings", "worker", subjects=subjects, roleRef={"kind": "Role", "name": "worker"})
        self.create("networkpolicies", "closed", spec={"podSelector": {}, "policyTypes": ["Ingress", "Egress"]})
        for kind in ("open", "check"):
            spec = {"podSelector": {"matchLabels": {"sandfleet.network": kind}}, "policyTypes": ["Egress"]}
            self.create("networkpolicies", kind, spec=spec | {"egress": [{}]})
        node.enforce_policies(self.name)
        user = {"token": self.api.account_token(self.name, "worker")}
        self.environment = {
            "SANDFLEET_KUBECONFIG": node.write_kubeconfig(directory / "kubeconfig", user, namespace=self.name),
            "SANDFLEET_KUBERNETES_GUEST_IMAGE": node.load(guest_image()),
            "SANDFLEET_KUBERNETES_CPU_REQUEST_PERCENT": 1,
            "SANDFLEET_KUBERNETES_MEMORY_REQUEST_PERCENT": 1,
            "SANDFLEET_CONCURRENCY": 4,  # All of the node's pods together may get little of a busy machine.
        }

    def create(self, plural, name, **fields):
        return self.api.create(plural, self.name, {"metadata": {"name": name}, **fields})

    def load(self, image):
        self.node.load(image)

    def pods(self):
        """Every pod, in any state, by name."""
        return {pod["metadata"]["name"]: pod for pod in self.api.list("pods", self.name, ALL_PODS)}

    def sandboxes(self, namespace):
        """Those of a fleet's namespace that have not ended."""
        pods = self.api.list("pods", self.name, f"sandfleet.namespace={namespace}")
        return {pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] in ("Pending", "Running")}

    def destroy_sandboxes(self):
        """With a grace of a second, in which workers try to save nothing."""
        doomed = self.pods().keys()
        for name in doomed:
            with contextlib.suppress(OSError):  # It may have gone just now.
                self.api.delete("pods", self.name, name, gracePeriodSeconds=1)
        wait_until(lambda: not doomed & self.pods().keys(), "the pods to go", WAIT_S, interval=0.3)
