"""The chart, and a Kubernetes API server with no nodes."""

import json
import os
import secrets
import ssl
import urllib.request

from harness.machine import ROOT, conda, run
from harness.servers.server import Server

CHART = ROOT / "deploy/helm/sandfleet"
RELEASE, NAMESPACE = "blue", "agents"
# The flags with which the chart has an engine listen on TCP.
ENGINE_FLAGS = [word for word in (CHART / "templates/engine.yaml").read_text().split() if word.startswith("--tls")]
ENGINE_FLAGS.append("--host=tcp://0.0.0.0:2376")


def make_certificates(directory):
    run(ROOT / "deploy/helm/engine-certificates", RELEASE, NAMESPACE, directory)
    return directory


def helm(*argv, values, kubeconfig=os.devnull):
    tool = conda("helm", "kubernetes-helm") / "bin/helm"
    env = {"KUBECONFIG": str(kubeconfig), "HOME": str(tool.parent.parent)}
    return run(tool, *argv, CHART, "--namespace", NAMESPACE, "--values=-", input=json.dumps(values), env=env)


def _get(url, **options):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(**options))
    with opener.open(url, timeout=30) as response:
        return response.read()


class Etcd(Server):
    def launch(self):
        self.url, peer = (f"http://127.0.0.1:{self.port_for(name)}" for name in ("client", "peer"))
        argv = ["--data-dir", self.data, "--listen-client-urls", self.url, "--advertise-client-urls", self.url]
        argv += ["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]
        self.spawn(conda("etcd", "etcd") / "bin/etcd", *argv, f"--initial-cluster=default={peer}")

    def answers(self):
        return b"true" in _get(f"{self.url}/health")


class ApiServer(Server):
    def __init__(self, etcd, tls):
        super().__init__()
        self.etcd, self.tls, self.token = etcd, tls, secrets.token_hex(16)
        self.url = f"https://127.0.0.1:{self.port_for('api')}"
        self.kubeconfig = self.directory / "kubeconfig"

    def launch(self):
        config = {
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority": str(self.tls.ca)}}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))
        (self.directory / "tokens").write_text(f"{self.token},admin,1,system:masters\n")
        flags = {
            "etcd-servers": self.etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": self.port_for("api"),
            "tls-cert-file": self.tls.server_cert,
            "tls-private-key-file": self.tls.server_key,
            "token-auth-file": "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": self.tls.client_cert,
            "service-account-signing-key-file": self.tls.client_key,
            "service-cluster-ip-range": "10.96.0.0/24",
            "allow-privileged": "true",
            "disable-admission-plugins": "ServiceAccount",  # No controller is there to make the accounts.
        }
        tool = conda("kubernetes", "kubernetes-server") / "bin/kube-apiserver"
        self.spawn(tool, *(f"--{name}={value}" for name, value in flags.items()))

    def ask(self, path, body=None):
        """Posts the body, which is YAML text or a dict, or else gets. Raises urllib's HTTPError."""
        data = body and (body if isinstance(body, str) else json.dumps(body)).encode()
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/yaml"}
        request = urllib.request.Request(self.url + path, data, headers)
        return _get(request, context=ssl.create_default_context(cafile=self.tls.ca))

    def answers(self):
        return self.ask("/readyz") == b"ok"
