"""A command through E2B's Python SDK and the gateway."""

from e2b import Sandbox

from harness.gateway import E2BGateway

from .. import contenders
from ..contenders import measure, output_of

COMMAND = "expr {n} + 1"


def run(bench):
    fleet = bench.fleet(allow_writable=True)
    gateway = E2BGateway(fleet)
    sandbox = bench.stack.enter_context(Sandbox.create(timeout=3600, **gateway.options()))
    docker = contenders.Docker(bench, fleet)
    container = docker.start()
    many, few = bench.size((300, 10), (100, 3), (2, 1))

    def through_sdk(line, _number):
        return sandbox.commands.run(line).stdout

    def docker_exec(line, _number):
        return output_of(*docker.command, "exec", container, *line.split())

    turns = {
        "commands.run of E2B's SDK": lambda: measure(through_sdk, many, code=COMMAND).ms,
        "The command by docker exec": lambda: measure(docker_exec, few, code=COMMAND).ms,
    }
    samples = bench.interleave(turns, bench.size(10, 3, 1), warm_up=bench.size(True, True, False))
    ran, executed = bench.figures(samples, "ms")
    bench.target("commands.run of E2B's SDK: speed against docker exec", executed / ran, "at least", 5)
