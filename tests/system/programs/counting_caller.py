"""Counts up in the session that is named, until its stdin closes. It uses only what the first release's client has."""

import json
import select
import sys

import sandfleet

CELL = "steps.append(double(len(steps)))\nprint(len(steps))\nopen('last', 'w').write(str(steps[-1]))\nlen(steps)"
MOST_STEPS = 10_000

with sandfleet.Client(patience_s=120).session(sys.argv[1], durable=True) as session:
    session.execute("steps = []").raise_for_status()
    for step in range(1, MOST_STEPS):
        result = session.execute(CELL, globals={"double": lambda n: 2 * n}, timeout_s=300)
        assert (result.value, result.stdout, result.session_state) == (step, f"{step}\n", "kept"), result
        assert session.download(result.artifacts[0]) == b"%d" % (2 * step - 2)
        print(json.dumps({"event": "step"}), flush=True)
        if select.select([sys.stdin], [], [], 0.05)[0]:
            break
    assert session.execute("steps").value == list(range(0, 2 * step, 2))
