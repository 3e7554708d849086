"""Many sessions at once: cells a second, whose CPU time they take, and the tail at half of that."""

import functools

from .. import contenders, jupyter, system

OLD_RELEASE = "0.1.0"


def parts_of(bench, driver):
    """The processes that a cell passes through."""
    fleet = driver.fleet
    guests = [*map(int, fleet.docker.cli("inspect", "--format", "{{.State.Pid}}", *fleet.containers()).split())]
    return {
        "Kafka": [fleet.kafka.pid],
        "Redis": [bench.redis.pid],
        "worker": [fleet.processes[0].pid],
        "guest": guests,
        "Python": [pid for guest in guests for pid in system.family(guest)[1:]],
        "load generator": [driver.pid],
    }


def compare_redis(bench, ours, sessions, cells):
    old = bench.driver_on_release(OLD_RELEASE)

    def turn(driver, its_sessions):
        before = system.cpu_seconds(driver.fleet.redis.pid)
        driver.run(its_sessions, cells, in_flight=len(sessions))
        return (system.cpu_seconds(driver.fleet.redis.pid) - before) / cells * 1e6

    turns = {
        "Redis's CPU time for a job": functools.partial(turn, ours, sessions),
        f"The same on release {OLD_RELEASE}": functools.partial(turn, old, old.open(len(sessions))),
    }
    new_us, old_us = bench.figures(bench.interleave(turns, bench.size(5, 2, 1), bench.size(True, True, False)), "µs")
    bench.target(
        f"Redis's CPU time for a job under load, against release {OLD_RELEASE}", new_us / old_us, "at most", 1 / 3
    )


def run(bench):
    width, cells = bench.size((64, 12800), (16, 3200), (2, 4))
    ours = bench.driver()
    sessions = ours.open(width)
    echo, kernels = bench.echo(sessions), jupyter.start(bench, width)
    docker_exec = contenders.Docker(bench, ours.fleet).exec_in(width)
    parts, costs = parts_of(bench, ours), {}

    def spent():
        return {name: sum(map(system.cpu_seconds, pids)) for name, pids in parts.items()}

    def our_turn():
        before, outcome, after = spent(), ours.run(sessions, cells, in_flight=width), spent()
        costs.update({f"CPU time for each cell: {it}": (after[it] - before[it]) / cells * 1e6 for it in parts})
        return outcome.rate

    turns = {
        "Bare Kafka echo": lambda: echo.run(sessions, cells * 2, in_flight=width).rate,
        "sandfleet": our_turn,
        "ipykernels": lambda: jupyter.measure(kernels, max(cells // 10, width)).rate,
        "docker exec": lambda: contenders.measure(docker_exec, width, width).rate,
    }
    rounds = bench.size(3, 1, 1)
    samples = bench.interleave(turns, rounds, warm_up=bench.size(True, True, False))
    _, full, kernel, executed = bench.figures({f"{name}, {width} at once": it for name, it in samples.items()}, "/s")
    bench.figures(costs, "µs")  # Of the last turn.
    bench.target(f"Cells a second over {width} sessions, against docker exec", full / executed, "at least", 100)
    bench.target(f"Cells a second over {width} sessions, against ipykernels", full / kernel, "at least", 5)

    rate = max(int(full / 2), 1)
    count = max(bench.size(rate * 2, rate, 0), 100)
    turns = {
        "Bare Kafka echo, at half of sandfleet's full load": echo.cells(sessions, count, rate=rate),
        "sandfleet, at half of its full load": ours.cells(sessions, count, rate=rate),
    }
    bench.figures(bench.interleave(turns, bench.size(5, 2, 1), warm_up=False), "ms")
    floor, tail = (bench.data["figures"][name]["p99"] for name in turns)
    bench.target("Warm cell at half load: p99 against the echo's", tail / floor, "at most", 3)

    compare_redis(bench, ours, sessions, max(cells // 4, width))  # Last, since it leaves a second fleet running.
