"""Images built from the real Dockerfiles on a local base, and containers of them."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from harness import images
from harness.machine import ROOT, conda, digest, program, run
from harness.servers.docker import Docker
from harness.servers.kafka import jars

STAND_INS = Path(__file__).with_name("stand_ins.Dockerfile")
WORKER = "sandfleet-test-worker"
# What Bubblewrap needs of a container that it runs in.
FOR_BUBBLEWRAP = [f"--security-opt={name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")]


def build(engine, tag, dockerfile, context, *options):
    """The engine must have this machine's network, for apt."""
    engine.load(images.base())
    options = ["--network=host", "--force-rm", f"--build-arg=BASE={images.base().tag}", *options]
    engine.cli("build", *options, "--tag", tag, "--file", dockerfile, context, timeout=3600)
    return tag


def build_worker(engine, target=None):
    tag, options = (f"{WORKER}-{target}", ["--target", target]) if target else (WORKER, [])
    return build(engine, tag, ROOT / "deploy/images/worker.Dockerfile", ROOT, *options)


def _stand_in(engine, target, inputs, needs=""):
    """`inputs` are the files and folders of its context, by name."""
    tag = f"sandfleet-test-{target}:{digest(STAND_INS.read_text(), images.base().tag, inputs, needs)}"
    if not engine.cli("images", "--quiet", tag).strip():
        with tempfile.TemporaryDirectory() as context:
            for name, path in inputs.items():
                _copy(path, Path(context, name))
            # Only this stage, since the engine's older builder would make those before it too.
            head, *stages = STAND_INS.read_text().split("\n\n")
            [stage] = [stage for stage in stages if f" AS {target}\n" in stage]
            Path(context, "Dockerfile").write_text(f"{head}\n{stage}")
            build(engine, tag, f"{context}/Dockerfile", context, f"--build-arg=NEEDS={needs}")
    return tag


def _copy(source, destination):
    """Follows links, as Debian's Java has its settings in /etc, and leaves out those that lead nowhere."""
    if source.is_file():
        shutil.copy(source, destination)
    elif source.is_dir() and source.name not in ("jmods", "docs", "legal", "man"):
        destination.mkdir()
        for entry in source.iterdir():
            _copy(entry, destination / entry.name)


class Images:
    """worker, kafka, redis, s3 and machine are tags in the engine at `directory`, and deb is the package's path.

    needs is what the package depends on and recommends. That engine's layers are the cache.
    Those that no tag needs are dropped.
    """

    def __init__(self, directory):
        engine = Docker(directory, host_network=True)
        engine.shut_down()
        try:
            engine.start()
            built = build_worker(engine, "build")
            self.worker = build_worker(engine)
            self.deb = directory / "sandfleet.deb"
            with Container(engine, built, "--network=none") as container:
                path = container.sh("echo /source/build/*.deb").strip()
                engine.cli("cp", f"{container.id}:{path}", self.deb)
            needs = [run("dpkg-deb", "--field", self.deb, field).strip() for field in ("Depends", "Recommends")]
            self.needs = ", ".join(needs)
            self.machine = self.redis = _stand_in(engine, "machine", {}, self.needs)
            java = Path(program("java", "default-jre-headless")).resolve().parents[1]
            inputs = {"java": java, "kafka": jars(), "weed": conda("seaweedfs", "seaweedfs=4.18") / "bin/weed"}
            self.kafka = self.s3 = _stand_in(engine, "services", inputs)
            engine.load(images.minimal())
            engine.cli("image", "prune", "--force")
        finally:
            engine.shut_down()


def logs(engine, container):
    return run(
        "sh", "-c", 'docker --host "$0" logs "$1" 2>&1', engine.host, container, env={"PATH": os.environ["PATH"]}
    )


def events(engine, container, name):
    entries = [json.loads(line) for line in logs(engine, container).splitlines() if line.startswith("{")]
    return [entry for entry in entries if entry["event"] == name]


class Container(contextlib.AbstractContextManager):
    """A running container, removed at the end of its `with`. By default it only waits."""

    def __init__(self, engine, image, *options, command=("sleep", "7200")):
        self.engine = engine
        self.id = engine.cli("run", "--detach", *options, image, *command).strip()

    def sh(self, script, *options, timeout=150):
        return self.engine.cli("exec", *options, self.id, "bash", "-euo", "pipefail", "-c", script, timeout=timeout)

    def put(self, source, destination):
        self.engine.cli("cp", source, f"{self.id}:{destination}")

    @property
    def address(self):
        return self.engine.cli(
            "inspect", "-f", "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", self.id
        ).strip()

    def check(self):
        """True, or else fails with what it printed before it ended."""
        assert "true" in self.engine.cli("inspect", "-f", "{{.State.Running}}", self.id), logs(self.engine, self.id)
        return True

    def __exit__(self, *exception):
        self.engine.cli("rm", "--force", "--volumes", self.id)
