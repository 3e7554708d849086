"""A worker's HTTP port, and Debian's Prometheus."""

import json
import re
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from .machine import SUDO, cached, locked, run
from .servers.server import Server

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def http(url, data=None, headers=None):
    """The status, the text and the headers."""
    try:
        response = _OPENER.open(urllib.request.Request(url, data, headers or {}), timeout=90)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.read().decode(), response.headers


def probe(worker, path):
    """The status and the text, from a worker that was started with listen="127.0.0.1:0"."""
    return http(worker.wait_for("listening")["url"] + path)[:2]


def metric(worker, name, **labels):
    """The sum of the samples that have these labels, or None if there is none."""
    samples = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", probe(worker, "/metrics")[1], re.MULTILINE)
    values = [float(value) for has, value in samples if all(f'{k}="{v}"' in has for k, v in labels.items())]
    return sum(values) if values else None


def prometheus_program(name):
    """The packages are only unpacked: installing them would start a service."""

    def build(directory):
        with locked("apt"):
            run(*SUDO, "apt-get", "update")
        apart = "Package: promtool" in run("apt-cache", "search", "--full", "--names-only", "^promtool$")
        run("apt-get", "download", "prometheus", *["promtool"] * apart, cwd=directory)
        for package in directory.glob("*.deb"):
            run("dpkg-deb", "--extract", package, directory)
            package.unlink()

    return cached("prometheus", Path("/etc/debian_version").read_text(), build) / "usr/bin" / name


class Prometheus(Server):
    """Scrapes the URLs each second, and evaluates the files of rules."""

    def __init__(self, urls, rules=()):
        super().__init__()
        self.address = f"127.0.0.1:{self.port_for('http')}"
        targets = [url.removeprefix("http://") for url in urls]
        self._config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(file) for file in rules],
            "scrape_configs": [{"job_name": "sandfleet", "static_configs": [{"targets": targets}]}],
        }

    def launch(self):
        (self.directory / "prometheus.yml").write_text(json.dumps(self._config))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={self.address}"]
        self.spawn(prometheus_program("prometheus"), *flags)

    def answers(self):
        return http(f"http://{self.address}/-/ready")[0] == 200

    def api(self, path, **query):
        status, text, _ = http(f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(query)}")
        assert status == 200, (query, text)
        return json.loads(text)["data"]

    def query(self, expression):
        return [float(series["value"][1]) for series in self.api("query", query=expression)["result"]]
