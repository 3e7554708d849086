"""The pool, preloaded modules, and sandboxes forked from a template. test_isolation.py covers forks too."""

import os
import signal
from pathlib import Path

import pytest

from harness import images
from harness.fleet import BACKENDS
from harness.machine import run, wait_until

FORKED = "b'template' in open('/proc/self/cmdline', 'rb').read()"
TRAITS = """
import os, resource
status = dict(line.split(':', 1) for line in open('/proc/self/status'))
shown = {row[1]: row[2:4] for row in map(str.split, open('/proc/self/mounts'))}
{
    'status': {name: text for name, text in status.items() if name.startswith(
        ('Cap', 'Seccomp', 'NoNew', 'SigBlk', 'SigIgn', 'SigCgt', 'Uid', 'Gid', 'Groups', 'Umask', 'NS', 'PPid'))},
    'mounts': shown, 'environment': dict(os.environ), 'folder': os.getcwd(), 'host': os.uname().nodename,
    'descriptors': sorted(os.listdir('/proc/self/fd')), 'processes': [n for n in os.listdir('/proc') if n.isdigit()],
    'cgroups': open('/proc/self/cgroup').read(), 'core': resource.getrlimit(resource.RLIMIT_CORE),
    'oom': [open(f'/proc/{pid}/oom_score_adj').read() for pid in (1, 2)],
    'files': sorted(os.path.join(top, name) for root in ('/tmp', '/dev') for top, _, names in os.walk(root)
                    for name in names),
}
"""


def templates_of(worker):
    """The Python under each Bubblewrap that the worker has started as a template."""

    def children(pid):
        return [
            child for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
        ]

    wraps = [pid for pid in children(worker.pid) if b"\0template\0" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return [int(pid) for wrap in wraps for pid in children(wrap)]


@pytest.mark.parametrize("image", [images.minimal, images.oldest_python, images.newest_python])
def test_a_fork_looks_like_a_sandbox_made_anew(new_fleet, image):
    seen = []
    for templates in (True, False):
        fleet = new_fleet("bwrap", image(), templates=templates)
        fleet.start_worker()
        session = fleet.client().session()
        assert session.ok(FORKED)["value"] is templates
        seen.append(session.ok(TRAITS)["value"])
    assert seen[0] == seen[1]


def test_a_fork_that_dies_on_a_full_disk_is_replaced(new_fleet):
    fleet = new_fleet("bwrap", images.minimal())
    fleet.start_worker()
    session = fleet.client().session(sandbox={"disk_mb": 1})
    assert session.ok(FORKED)["value"] is True
    assert "No space left" in session.run("import os; os.system('head -c 2M /dev/zero >/tmp/f'); os.abort()")["stderr"]
    assert session.ok(FORKED)["value"] is False


def test_forks_share_modules_but_no_namespace_seed_or_terminal(new_fleet):
    fleet = new_fleet("bwrap", preload="random,numpy.random,no_such_module", cpus=2)  # With OpenBLAS's threads.
    worker = fleet.start_worker()
    client = fleet.client()
    code = f"""
import os, sys
assert {FORKED} and 'numpy.random' in sys.modules
import numpy, random
assert (numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum() == 300 ** 3
assert os.listdir('/dev/pts') == ['ptmx']
terminal = os.openpty()
kinds = 'user', 'pid', 'mnt', 'net', 'ipc', 'uts', 'cgroup'
[random.random(), numpy.random.random(), *(os.readlink(f'/proc/self/ns/{{kind}}') for kind in kinds)]
"""
    first, second = (client.session().ok(code)["value"] for _ in range(2))
    assert not set(first) & set(second)
    assert len(templates_of(worker)) == 1
    assert worker.logs("preload_failed", modules=["no_such_module"])


def test_only_the_template_for_sessions_is_ready_to_save(new_fleet):
    fleet = new_fleet("bwrap", images.minimal(), pool_size=1, pool_growth=1)
    worker = fleet.start_worker()
    client = fleet.client()
    code = f"import sys; [{FORKED}, 'pickle' in sys.modules, sys.getrefcount(print) > 1 << 30]"
    wait_until(lambda: client.run(code)["value"] == [True, False, True], "spares for jobs with no session")
    wait_until(lambda: client.session().ok(code)["value"] == [True, True, True], "spares for sessions")
    assert len(templates_of(worker)) == 2


def test_each_namespace_has_its_own_template_and_sessions_outlive_it(new_fleet):
    fleet = new_fleet("bwrap", images.minimal())
    names = [fleet.namespace, f"{fleet.namespace}-other"]
    worker = fleet.start_worker(namespace=names)
    clients = [fleet.client(namespace=name) for name in names]
    sessions = [client.session() for client in clients]
    assert len({session.ok("x = 1; hash('text')")["value"] for session in sessions}) == 2

    templates = templates_of(worker)
    assert len(templates) == 2
    for pid in templates:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in templates), "the templates to die")
    assert [session.ok("x")["value"] for session in sessions] == [1, 1]
    assert clients[0].run(FORKED)["value"] is True

    (successor,) = templates_of(worker)
    worker.kill()
    wait_until(lambda: not Path(f"/proc/{successor}/fd/3").exists(), "the template to end with its worker")


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("import mmap; shared = mmap.mmap(-1, 4096)", "shared memory"),
        ("import mmap; shared = mmap.mmap(-1, 4096, prot=mmap.PROT_READ)", "shared memory"),
        ("import os; os.abort()", ""),
    ],
)
def test_a_module_that_cannot_be_shared_costs_only_speed(new_fleet, source, complaint):
    fleet = new_fleet("bwrap", images.minimal(), preload="awkward")
    root = fleet.directory / "root"
    run("cp", "-al", fleet.image, root)
    packages = root / "usr/lib/python3/dist-packages"
    packages.mkdir(parents=True, exist_ok=True)
    (packages / "awkward.py").write_text(source)
    worker = fleet.start_worker(image=root)
    client = fleet.client()
    assert [client.run(FORKED)["value"] for _ in range(2)] == [False, False]
    (entry,) = worker.logs("template_failed")
    assert complaint in entry["error"]


@pytest.mark.parametrize("backend", sorted({*BACKENDS, "gvisor"}))
def test_a_pooled_sandbox_has_the_modules_and_is_used_once(new_fleet, backend):
    fleet = new_fleet(backend, images.minimal(), pool_size=1, pool_growth=1, preload="decimal", templates=False)
    fleet.start_worker()
    client = fleet.client()
    code = "import os, sys; found = ['decimal' in sys.modules, os.listdir()]; open('mark', 'w'); found"
    results = []

    def pooled_twice():
        results.append(client.run(code))
        return sum(result["value"][0] for result in results) == 2

    wait_until(pooled_twice, "two jobs to find the pool full", interval=0.3)
    assert all(result["value"][1] == [] for result in results)
    assert len({result["ran_on"]["sandbox"] for result in results}) == len(results)


def test_a_pool_that_runs_dry_grows_to_its_limit(new_fleet):
    fleet = new_fleet("bwrap", images.minimal(), pool_size=1, pool_growth=3)
    fleet.start_worker()
    client = fleet.client()
    wait_until(lambda: len(fleet.bwrap_sandboxes()) == 1, "the pool to fill")
    for job in [client.send({"code": "1"}, flush=False) for _ in range(20)]:
        client.flush()
        assert client.result(job)["status"] == "ok"
    with fleet.redis_client() as connection:
        (spares,) = wait_until(lambda: connection.keys(f"{fleet.namespace}:spares:*"), "a spare")
        wait_until(lambda: connection.scard(spares) == len(fleet.bwrap_sandboxes()) == 3, "a pool of three")
