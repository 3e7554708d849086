"""One warm cell at a time on gVisor, both ways, and on Docker."""

CONTENDERS = {"docker": "Docker", "gvisor": "gVisor", "runsc": "Docker with runsc"}


def run(bench):
    turns = {}
    for backend, name in CONTENDERS.items():
        driver = bench.driver(backend)
        turns[f"sandfleet, warm cell on {name}"] = driver.cells(driver.open(1), bench.size(300, 100, 2))
    samples = bench.interleave(turns, bench.size(10, 3, 1), warm_up=bench.size(True, True, False))
    docker, gvisor, _ = bench.figures(samples, "ms")
    bench.target("Warm cell on gVisor: time against one on Docker", gvisor / docker, "at most", 2)
