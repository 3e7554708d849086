"""A session beside a gigabyte, and then a million jobs, that wait behind a slow job on its partition."""

import time

from harness.client import TIMEOUT_S

from ..contenders import check


def run(bench):
    cells, rounds = bench.size((200, 5), (100, 2), (2, 1))
    quiet = bench.driver("bwrap", partitions=1)
    quiet_session = quiet.open(1)

    def beside(what, count, padding):
        ours = bench.driver("bwrap", partitions=1)
        session, worker = ours.open(1), ours.fleet.processes[-1]
        client = ours.fleet.client(config={"linger.ms": 5})
        slow = client.send(
            {"session": "slow", "code": "import time; time.sleep(600)", "timeout_s": 600, "stream": True}
        )
        client.event(slow, "started")
        for number in range(count):
            job = f'{{"id": "{number}", "session": "slow", "code": "{number} #{"x" * padding}"}}'
            client.send_raw(job.encode(), key="slow", flush=number % 100 == 99 and padding > 0)
        client.flush()
        bench.figure(f"The first cell after {what} was sent", ours.run(session, 1).ms, "ms")

        turns = {
            f"Warm cell on a quiet partition, in turns with {what}": quiet.cells(quiet_session, cells),
            f"Warm cell beside {what}": ours.cells(session, cells),
        }
        alone, held_up = bench.figures(bench.interleave(turns, rounds), "ms")
        bench.target(f"Warm cell beside {what}: time against a quiet partition", held_up / alone, "at most", 2)

        client.call({"op": "cancel", "target": slow})
        started, first = time.monotonic(), min(count, bench.size(1000, 100, 2))
        check(client.replies.result(first - 1, timeout=10 * TIMEOUT_S)["value"], first - 1)
        bench.figure(f"The first {first:,} of {what}, once unblocked", first / (time.monotonic() - started), "/s")
        bench.target(f"Worker with {what} behind a slow job, peak", worker.resident_mb(peak=True), "under", 128, "MB")
        worker.stop()
        ours.fleet.delete_topic("jobs")

    large, small = bench.size((1250, 1_000_000), (250, 100_000), (10, 100))
    beside(f"{large * 0.8:,.0f} MB", large, 800_000)
    beside(f"{small:,} jobs", small, 0)
