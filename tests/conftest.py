"""Fixtures of the system and chaos tests. docs/contributing.md lists them."""

import contextlib

import pytest

pytest.register_assert_rewrite("harness")

from harness.certificates import Certificates  # noqa: E402
from harness.fleet import BACKENDS, Fleet  # noqa: E402
from harness.gateway import E2BGateway, Gateway  # noqa: E402
from harness.services import Services  # noqa: E402

_WATCHED = pytest.StashKey[list]()


def _watch(request, fleet):
    """Has a failure of this test show what the fleet's processes log from now on."""
    starts = {process: process.log.stat().st_size for process in fleet.processes}
    request.node.stash.setdefault(_WATCHED, []).append((fleet, starts))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for fleet, starts in item.stash.get(_WATCHED, []):
            for process in fleet.processes:
                text = process.output(starts.get(process, 0))[-20_000:]
                report.sections.append((f"{fleet.namespace} {process.log.name}", text))
    return report


@pytest.fixture(scope="session")
def services():
    return Services()


@pytest.fixture(scope="session")
def node(services):
    assert services.node, "this test needs a Kubernetes node: tests/node up, then tests/node run tests/run PATH"
    return services.node


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=["json", "msgpack"])
def encoding(request):
    return request.param


@pytest.fixture
def private():
    """private(Redis(...)) starts a server, or takes a Proxy, and ends it after the test's fleets."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def new_fleet(request, services, private):
    """new_fleet(...) makes a Fleet with no workers yet, which ends with the test."""
    with contextlib.ExitStack() as stack:

        def make(*arguments, **options):
            fleet = stack.enter_context(Fleet(services, *arguments, **options))
            _watch(request, fleet)
            return fleet

        yield make


@pytest.fixture(scope="session")
def shared_fleets(services):
    """shared_fleets(backend) is a fleet of one worker, with a client, that lasts for the run."""
    running = {}
    with contextlib.ExitStack() as stack:

        def get(backend):
            if backend not in running or not running[backend].processes:
                fleet = stack.enter_context(Fleet(services, backend, allow_writable=True))
                fleet.start_worker()
                fleet.shared_client = fleet.client()
                running[backend] = fleet
            return running[backend]

        yield get


@pytest.fixture
def fleet(request, shared_fleets, backend):
    """The running fleet of each backend. Other tests use it too, so do it no harm."""
    fleet = shared_fleets(backend)
    _watch(request, fleet)
    yield fleet
    if not fleet.processes[0].alive:
        fleet.close()  # Blames this test; the next one gets a new fleet.


@pytest.fixture
def client(fleet):
    return fleet.shared_client


@pytest.fixture
def new_session(client):
    """new_session(**fields of every job) makes a Session that is closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *name, **defaults: stack.enter_context(client.session(*name, **defaults))


@pytest.fixture
def session(new_session):
    return new_session()


@pytest.fixture(scope="session")
def gateway_fleet(services):
    """A fleet of one worker with two gateways: `open` has no keys, and `keyed` has alice's and bob's."""
    with Fleet(services, "bwrap", allow_writable=True) as fleet:
        fleet.start_worker(listen="127.0.0.1:0")
        fleet.open, fleet.keyed = Gateway(fleet), Gateway(fleet, ["alice", "bob"])
        yield fleet


@pytest.fixture
def served(request, gateway_fleet):
    """That fleet. Other tests use it too."""
    _watch(request, gateway_fleet)
    yield gateway_fleet
    gateway_fleet.check()


@pytest.fixture(scope="session")
def shared_e2b_gateway(gateway_fleet):
    return E2BGateway(gateway_fleet, e2b_templates=f"standard={gateway_fleet.image}")


@pytest.fixture
def e2b_gateway(served, shared_e2b_gateway):
    """A third gateway of that fleet, with keys for alice and bob that E2B's SDKs take."""
    return shared_e2b_gateway


@pytest.fixture
def new_sandbox(e2b_gateway):
    """new_sandbox(...) is Sandbox.create(...) of E2B's SDK for alice. The sandbox is killed after the test."""
    from e2b import Sandbox

    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            Sandbox.create(*arguments, **e2b_gateway.options() | options)
        )
