"""Does what `sandfleet submit -` does, with the Python client over Kafka: a job a line in, and a result a line out."""

import json
import logging
import os
import queue
import sys
import threading

import sandfleet


def print_results(jobs):
    while True:
        try:
            print(json.dumps(jobs.get().result().raw), flush=True)
        except sandfleet.SandfleetError as error:
            print(error, file=sys.stderr, flush=True)


logging.basicConfig()
submitted = queue.Queue()
threading.Thread(target=print_results, args=[submitted], daemon=True).start()
with sandfleet.Client(brokers=os.environ["SANDFLEET_BROKERS"], patience_s=float(sys.argv[1])) as client:
    for line in sys.stdin:
        submitted.put(client.submit(**json.loads(line)))
