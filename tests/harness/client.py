"""An orchestrator's view of a fleet, on confluent-kafka, so that it shares no code with the product."""

import base64
import collections
import contextlib
import functools
import json
import os
import secrets
import threading
from dataclasses import dataclass

import confluent_kafka as kafka
import msgpack

from . import schemas
from .cluster.node import INSIDE, WAIT_S
from .machine import wait_until

TIMEOUT_S = WAIT_S if INSIDE in os.environ else 90  # On a busy machine, a pod takes minutes to start.
CONTROL_OPS = ("cancel", "tool_result", "process", "list_processes", "update")
_SESSION_KEY = object()


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(5)}"


def encode(document, encoding):
    """Bytes become binary in MessagePack and base64 in JSON."""
    if encoding == "msgpack":
        return msgpack.packb(document)
    return json.dumps(schemas.as_json(document), ensure_ascii=False).encode()


def outcome(result):
    return result["status"], (result["error"] or {}).get("name")


def inline_bytes(artifact):
    data = artifact["data"]
    return data if isinstance(data, bytes) else base64.b64decode(data, validate=True)


@dataclass
class Record:
    key: bytes | None
    value: bytes | None
    headers: dict
    partition: int
    offset: int
    time_ms: int

    @property
    def encoding(self):
        return "json" if self.value.lstrip().startswith(b"{") else "msgpack"

    @functools.cached_property
    def body(self):
        return json.loads(self.value) if self.encoding == "json" else msgpack.unpackb(self.value)


class Reply(dict):
    """A result or an event, with the `record` that carried it."""

    def __init__(self, record):
        super().__init__(record.body)
        self.record = record


class Reader:
    """Reads a topic from its start. It assigns itself the partitions, as joining a group is slow."""

    def __init__(self, config, topic, check):
        self.topic = topic
        self.records = []
        self._check = check
        self._lock = threading.Lock()
        self._partitions = []
        tuning = {"group.id": unique("reader"), "enable.auto.commit": False, "fetch.wait.max.ms": 100}
        self._config = config | tuning | {"auto.offset.reset": "earliest"}
        self._consumer = kafka.Consumer(self._config)

    def start_over(self):
        """Keeps the records read so far, and goes on from the start of a new topic of the same name."""
        with self._lock:
            self._consumer.close()
            self._consumer = kafka.Consumer(self._config)
            self._partitions = []

    def _assign(self):
        if not self._partitions:
            found = self._consumer.list_topics(self.topic, timeout=TIMEOUT_S).topics[self.topic].partitions
            self._partitions = [kafka.TopicPartition(self.topic, number, kafka.OFFSET_BEGINNING) for number in found]
            self._consumer.assign(self._partitions)
        return self._partitions

    def _add(self, record):
        self.records.append(record)

    def poll(self):
        self._check()
        with self._lock:
            self._assign()
            first = self._consumer.poll(0.05)
            for message in [first, *self._consumer.consume(1000, 0)] if first is not None else []:
                if message.error():  # librdkafka retries; a lasting fault ends in the wait's timeout.
                    continue
                headers = dict(message.headers() or [])
                place = message.partition(), message.offset(), message.timestamp()[1]
                self._add(Record(message.key(), message.value(), headers, *place))

    def until(self, condition, what, timeout=TIMEOUT_S):
        """Reads until condition() is true, and returns its value."""
        return wait_until(lambda: condition() or self.poll(), f"{what} on {self.topic}", timeout, interval=0)

    def wait(self, matches=lambda record: True, timeout=TIMEOUT_S):
        """The first record that matches."""
        return self.until(lambda: next(filter(matches, self.records), None), "a matching record", timeout)

    def read_all(self):
        """Every record that the topic holds now: the way to show that something is absent."""
        ends = {}
        for partition in self.until(self._assign, "partitions"):
            low, high = self._consumer.get_watermark_offsets(partition, timeout=TIMEOUT_S)
            ends[partition.partition] = high if high > low else 0

        def at_end():  # A position also moves past the markers that end transactions, which no poll returns.
            with self._lock:
                return all(max(at.offset, 0) >= ends[at.partition] for at in self._consumer.position(self._partitions))

        self.until(at_end, "the last record")
        return list(self.records)

    def close(self):
        self._consumer.close()


class ReplyReader(Reader):
    """Holds each reply against the schema. `results` and `events` map a job's id to those read so far."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.results = collections.defaultdict(list)
        self.events = collections.defaultdict(list)

    def _add(self, record):
        super()._add(record)
        schemas.validate("reply", record.body)
        (self.results if record.body["type"] == "result" else self.events)[record.body["id"]].append(Reply(record))

    def result(self, job_id, copy=1, timeout=TIMEOUT_S):
        copies = self.results[str(job_id)]
        return self.until(lambda: copies[copy - 1 :], f"result {copy} of job {job_id!r}", timeout)[0]

    def event(self, job_id, kind, number=1, timeout=TIMEOUT_S):
        """The job's nth event of that type. Repeats count."""

        def found():
            return [event for event in self.events[str(job_id)] if event["type"] == kind][number - 1 :]

        return self.until(found, f"{kind} event {number} of job {job_id!r}", timeout)[0]


class Client:
    """`check` is called during every wait, and raises to end it. `config` reaches librdkafka."""

    def __init__(self, brokers, namespace, encoding="json", config=None, check=lambda: None):
        self.namespace, self.encoding = namespace, encoding
        self._check = check
        self._config = {"bootstrap.servers": brokers, "socket.nagle.disable": True, "log_level": 2} | (config or {})
        self._readers = {}
        self._lock = threading.Lock()
        self._sent = collections.Counter()
        self._failures = []
        self._producer = self._new_producer()

    def _new_producer(self, config=None):
        tuning = {"enable.idempotence": True, "partitioner": "murmur2_random", "linger.ms": 0}
        return kafka.Producer(tuning | self._config | (config or {}))

    def forget_topic(self, topic):
        """Drops what librdkafka remembers of a topic that was deleted: offsets, epochs and sequence numbers."""
        self._producer = self._new_producer()
        for reader in self._readers.values():
            if reader.topic == topic:
                reader.start_over()

    @contextlib.contextmanager
    def transaction(self, commit=True):
        """What is sent in the block is one transaction, which stays open until the block commits or aborts it.

        The block may call the function that it is given, to send one job outside the transaction.
        """
        plain, sent_before = self._producer, self._sent.copy()
        identity = {"transactional.id": unique("transaction"), "transaction.timeout.ms": 600_000}
        transactional = self._new_producer(identity)
        transactional.init_transactions(TIMEOUT_S)
        transactional.begin_transaction()

        def send_outside(job, **record):
            self._producer = plain
            job_id = self.send(job, **record)
            self._producer = transactional
            sent_before[str(job_id)] += 1
            return job_id

        self._producer = transactional
        try:
            yield send_outside
            self.flush()  # An abort would drop what has not reached the log.
        finally:
            self._producer = plain
        if commit:
            transactional.commit_transaction(TIMEOUT_S)
        else:
            transactional.abort_transaction(TIMEOUT_S)
            self._sent = sent_before
        # The broker writes the markers after it has answered, and lets no new transaction begin until it has.
        self._new_producer(identity).init_transactions(TIMEOUT_S)

    def reader(self, name):
        """The reader of the topic NAMESPACE.name."""
        with self._lock:
            if name not in self._readers:
                kind = ReplyReader if name.startswith("replies") else Reader
                self._readers[name] = kind(self._config, f"{self.namespace}.{name}", self._check)
            return self._readers[name]

    replies = property(lambda self: self.reader("replies"))
    dead = property(lambda self: self.reader("dead"))
    audit = property(lambda self: self.reader("audit"))

    def _delivered(self, error, _message):
        if error:
            self._failures.append(error)

    def flush(self):
        assert self._producer.flush(TIMEOUT_S) == 0, "Kafka did not take the records in time"
        failures, self._failures = self._failures, []
        assert not failures, f"Kafka refused records: {failures[:3]}"

    def send_raw(self, value, key=None, headers=None, topic="jobs", partition=-1, flush=True, time_ms=0):
        """Produces any bytes to NAMESPACE.topic. `time_ms` is the record's timestamp, by default now."""
        if len(self._producer) >= 10_000:
            self.flush()
        self._producer.produce(
            f"{self.namespace}.{topic}",
            value,
            key,
            partition,
            on_delivery=self._delivered,
            headers=headers,
            timestamp=time_ms,
        )
        if flush:
            self.flush()

    def send(self, job, key=_SESSION_KEY, topic=None, encoding=None, **record):
        """Sends a job, with a new id if it has none, and returns the id.

        The key is the session, and `cancel` and `tool_result` go to the control topic, unless told otherwise.
        `record` goes to send_raw(): `headers`, `partition`, `flush` and `time_ms`.
        """
        job = {"id": unique("job"), **job}
        if key is _SESSION_KEY:
            key = None if job.get("session") is None else str(job["session"])
        topic = topic or ("control" if job.get("op") in CONTROL_OPS or job.get("concurrent") else "jobs")
        self._sent[str(job["id"])] += 1
        self.send_raw(encode(job, encoding or self.encoding), key=key, topic=topic, **record)
        return job["id"]

    def result(self, job_id, timeout=TIMEOUT_S):
        """The answer to the last send of that id."""
        return self.replies.result(job_id, max(self._sent[str(job_id)], 1), timeout)

    def event(self, job_id, kind, number=1, timeout=TIMEOUT_S):
        return self.replies.event(job_id, kind, number, timeout)

    def events(self, job_id):
        """The job's events that have been read so far."""
        return list(self.replies.events[str(job_id)])

    def call(self, job, timeout=TIMEOUT_S, **record):
        return self.result(self.send(job, **record), timeout)

    def run(self, code, **fields):
        return self.call({"code": code, **fields})

    def session(self, name=None, **defaults):
        return Session(self, name, **defaults)

    def close(self):
        for reader in self._readers.values():
            reader.close()
        self._readers.clear()
        self._producer.purge()
        self._producer = None


class Session:
    """Jobs of one session. `defaults` are fields of each of them. As a context manager, it closes the session."""

    def __init__(self, client, name=None, **defaults):
        self.client = client
        self.name = name or unique("session")
        self.defaults = defaults

    def send(self, code=None, **fields):
        """Returns the job's id without waiting."""
        return self.client.send(
            {"session": self.name, **self.defaults, **({} if code is None else {"code": code}), **fields}
        )

    def job(self, **fields):
        return self.client.result(self.send(**fields))

    def run(self, code, **fields):
        return self.job(code=code, **fields)

    def ok(self, code=None, **fields):
        """The result of a job that must succeed."""
        result = self.job(code=code, **fields)
        assert result["status"] == "ok", result
        return result

    def close(self):
        """Asks for the session's end without waiting for it."""
        self.client.send({"op": "close", "session": self.name, "user": self.defaults.get("user")})

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
