"""A new Bubblewrap sandbox for each job, many more of them than the pool holds."""

import tempfile

from .. import contenders
from ..driver import CELL

WIDTH = 8
SCRIPT = {"script": True, "collect": []}  # As the gateway sends a request to /run_code.


def compare(bench, what, code, counts, times, job=None, **settings):
    # In memory, as the default under /run is. A fleet of the tests has its own on the disk.
    run_dir = bench.stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    ours = bench.driver("bwrap", pool_size=bench.size(WIDTH, WIDTH, 1), run_dir=run_dir, **settings)
    bwrap = contenders.bwrap(bench.image)
    ours.run([], 1, code, job)
    turns = {
        f"sandfleet, {what}": lambda: ours.run([], counts[0], code, job, in_flight=WIDTH).rate,
        f"bwrap and a new Python, {what}": lambda: contenders.measure(bwrap, counts[1], WIDTH, code).rate,
    }
    fleet, fresh = bench.figures(bench.interleave(turns, bench.size(3, 1, 1), warm_up=False), "/s")
    bench.target(f"Sessionless jobs a second against bwrap, {what}", fleet / fresh, "at least", times)
    ours.fleet.processes[0].stop()


def run(bench):
    compare(bench, "plain", CELL, bench.size((600, 240), (160, 64), (2, 1)), 3)
    compare(bench, "exact scripts", CELL, bench.size((600, 240), (160, 64), (2, 1)), 3, SCRIPT)
    code = "import pandas\nprint(pandas.Series([{n}, 1]).sum())"
    compare(bench, "importing pandas", code, bench.size((240, 16), (80, 8), (1, 1)), 10, preload="pandas")
