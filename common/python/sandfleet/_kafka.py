"""The transport that sends jobs straight to Kafka.

One thread reads the replies. Each job carries a header that is unique to its call, so the call gets its own replies
whatever ids other callers use.
"""

from __future__ import annotations

import functools
import itertools
import json
import logging
import os
import re
import threading
import time
import urllib.request
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import IO, Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from ._encoding import new_name
from ._errors import DownloadError, NoWorker, Unreachable
from ._results import Artifact
from ._transport import CLOSE_WAIT_S, Call

HEADER = "sandfleet-call"
JOB_HEADER = "sandfleet-job"  # By which a job's tool calls reach whoever has sent it again.
TICK_S = 0.1
LOOK_UP_S = 2.0
PROBE_AFTER_S = 5.0

COMMON = {
    "client.id": "sandfleet-python",
    "socket.nagle.disable": True,
    "socket.keepalive.enable": True,
    "reconnect.backoff.max.ms": 1000,
    "allow.auto.create.topics": False,
    "logger": logging.getLogger("sandfleet.kafka"),
}
PRODUCER = {
    "enable.idempotence": True,
    "partitioner": "murmur2_random",
    "linger.ms": 0,
    "sticky.partitioning.linger.ms": 0,  # Or a burst of sessionless jobs would all go to one worker.
    "message.timeout.ms": 0,
}
# The library demands a group's name, but it is never joined.
CONSUMER = {"group.id": "sandfleet-python", "enable.auto.commit": False, "auto.offset.reset": "earliest"}

logging.getLogger("sandfleet").addHandler(logging.NullHandler())


def _environment_options() -> dict[str, str]:
    """Those of the sandfleet program: the variable's, and then the file's."""
    lines = re.split("[;\n]", os.environ.get("SANDFLEET_KAFKA_OPTIONS", ""))
    if path := os.environ.get("SANDFLEET_KAFKA_OPTIONS_FILE"):
        with open(path, encoding="utf-8-sig") as file:
            lines += file
    pairs = [line.partition("=") for line in map(str.strip, lines) if line and not line.startswith("#")]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("each entry of SANDFLEET_KAFKA_OPTIONS and its file must be name=value")
    return {name.strip(): value.strip() for name, _, value in pairs}


class _Missing(Exception):
    pass


class KafkaTransport:
    def __init__(
        self,
        brokers: str,
        patience_s: float,
        namespace: str | None = None,
        kafka_options: Mapping[str, Any] | None = None,
        reply_to: str | None = None,
    ) -> None:
        self._namespace = namespace or os.environ.get("SANDFLEET_NAMESPACE") or "sandfleet"
        if not re.fullmatch("[a-z0-9-]{1,32}", self._namespace):
            raise ValueError(f"namespace must be 1 to 32 of a-z, 0-9 and -, not {self._namespace!r}")
        if reply_to and not reply_to.startswith(f"{self._namespace}.replies."):
            raise ValueError(f"reply_to must begin with {self._namespace}.replies.")
        self.reply_to = reply_to
        self._replies = reply_to or f"{self._namespace}.replies"
        self._brokers, self._patience_s = brokers, patience_s
        self._options = {"bootstrap.servers": brokers, **_environment_options(), **(kafka_options or {})}
        self._marks = (f"{token}-{number}".encode() for token in [new_name()] for number in itertools.count())

        self._lock = threading.Condition()
        self._calls: dict[bytes, Call] = {}
        self._unsent: dict[bytes, Call] = {}
        self._thread: threading.Thread | None = None
        self._producer: Producer | None = None  # Set once replies are being read.
        self._closed = False

        # The thread's own.
        self._partitions = 0
        self._silent_s = 0.0
        self._probe: bytes | None = None
        self._trouble = ""

    def send(self, call: Call) -> None:
        with self._lock:
            if not self._closed:
                mark = next(self._marks)
                self._calls[mark] = self._unsent[mark] = call
                self._produce()
                if not self._thread:
                    self._thread = threading.Thread(target=self._run, name="sandfleet-kafka", daemon=True)
                    self._thread.start()
                return
        call.fail("the client is closed")

    def _produce(self) -> None:
        while self._unsent and self._producer is not None:
            mark, call = next(iter(self._unsent.items()))
            topic = f"{self._namespace}.{'control' if call.control else 'jobs'}"
            delivered = functools.partial(self._on_delivery, mark)
            headers: dict[str, Any] = {HEADER: mark, **({JOB_HEADER: call.tools_hash} if call.tools_hash else {})}
            try:
                self._producer.produce(topic, call.record, call.session, headers=headers, on_delivery=delivered)
            except BufferError:
                return
            except KafkaException as error:
                delivered(error.args[0], None)
            call.sent = True
            self._unsent.pop(mark, None)

    def _end(self, mark: bytes) -> Call | None:
        with self._lock:
            self._unsent.pop(mark, None)
            self._lock.notify_all()
            return self._calls.pop(mark, None)

    def _on_delivery(self, mark: bytes, error: KafkaError | None, _message: Message | None) -> None:
        """librdkafka has retried all that can be retried."""
        if error is not None and (call := self._end(mark)):
            call.fail(f"Kafka refused the job: {error.str()}")

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._trouble = error.str()

    def _fail_all(self, reason: str, kind: type[Unreachable] = Unreachable) -> None:
        with self._lock:
            calls = list(self._calls.values())
            self._calls.clear()
            self._unsent.clear()
            self._lock.notify_all()
        for call in calls:
            call.fail(reason, kind)

    def _outage(self) -> str:
        return f"cannot reach Kafka at {self._brokers}" + (f" ({self._trouble})" if self._trouble else "")

    def _count_partitions(self, client: Consumer | Producer, topic: str) -> int:
        found = client.list_topics(topic, timeout=LOOK_UP_S).topics[topic]
        if found.error is not None and found.error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise KafkaException(KafkaError(found.error.code(), f"not authorised to use {topic}", fatal=True))
        if found.error is not None or not found.partitions:
            raise _Missing(f"the topic {topic} does not exist")
        return len(found.partitions)

    def _start_reading(self, consumer: Consumer, producer: Producer) -> None:
        """Fixes the offsets first: "the end" would be resolved after a job is sent, and could skip its reply."""
        for topic in "jobs", "control":
            self._count_partitions(producer, f"{self._namespace}.{topic}")
        count = self._count_partitions(consumer, self._replies)
        ends = consumer.offsets_for_times([TopicPartition(self._replies, n, -1) for n in range(count)], LOOK_UP_S)
        if any(end.error is not None or end.offset < 0 for end in ends):
            raise _Missing(f"the topic {self._replies} is not ready")
        consumer.incremental_assign(ends)
        self._partitions = count

    def _read_new_partitions(self, consumer: Consumer) -> None:
        try:
            count = self._count_partitions(consumer, self._replies)
        except (KafkaException, _Missing):
            return
        if added := [TopicPartition(self._replies, n, OFFSET_BEGINNING) for n in range(self._partitions, count)]:
            consumer.incremental_assign(added)
            self._partitions = count

    def _connect(self, consumer: Consumer, producer: Producer) -> bool:
        deadline = time.monotonic() + self._patience_s
        while not self._closed:
            try:
                self._start_reading(consumer, producer)
                return True
            except (KafkaException, _Missing) as error:
                producer.poll(TICK_S)
                if isinstance(error, KafkaException) and error.args[0].fatal():
                    raise
                if time.monotonic() < deadline:
                    continue
                if isinstance(error, KafkaException):
                    self._fail_all(self._outage())
                elif self.reply_to and self.reply_to in str(error):
                    self._fail_all(f"{error} (create it first)")
                else:
                    self._fail_all(f"{error}, so no worker has served this namespace", NoWorker)
                break
        return False

    def _adopt_tool_call(self, record: Message, tools_hash: object) -> None:
        with self._lock:
            call = next((call for call in self._calls.values() if call.tools_hash == tools_hash), None)
        if call and (reply := json.loads(record.value() or b""))["type"] == "tool_call":
            call.deliver(reply)

    def _take(self, record: Message) -> None:
        headers = dict(record.headers() or ())
        mark = headers.get(HEADER)
        if not isinstance(mark, bytes) or (mark not in self._calls and mark != self._probe):
            if headers.get(JOB_HEADER):
                self._adopt_tool_call(record, headers[JOB_HEADER])
            return
        self._silent_s, self._probe = 0, None
        reply = json.loads(record.value() or b"")
        if call := self._end(mark) if reply["type"] == "result" else self._calls.get(mark):
            call.deliver(reply)

    def _watch(self, consumer: Consumer, producer: Producer, elapsed_s: float) -> None:
        """Silence may be a long job or a long queue. A live worker answers a cancel at once, and this stops nothing."""
        self._silent_s += min(elapsed_s, LOOK_UP_S + 1)  # Time in which we stood still says nothing of the fleet.
        if not self._calls:
            self._silent_s, self._probe = 0, None
        elif not self._probe and self._silent_s >= min(PROBE_AFTER_S, self._patience_s / 4):
            self._probe = new_name().encode()
            job = {"id": f"probe-{new_name()}", "op": "cancel", "target": new_name(), "reply_to": self.reply_to}
            producer.produce(f"{self._namespace}.control", json.dumps(job), headers={HEADER: self._probe})
            self._read_new_partitions(consumer)
        elif self._silent_s >= self._patience_s:
            self._silent_s, self._probe = 0, None
            if len(producer):
                producer.purge(blocking=False, in_flight=False)
                self._fail_all(self._outage())
            else:
                reason = f"no worker of the namespace {self._namespace} has answered for {self._patience_s:g} s"
                self._fail_all(reason, NoWorker)

    def _serve(self, consumer: Consumer, producer: Producer) -> None:
        watched_at = time.monotonic()
        with self._lock:
            self._producer = producer
            self._produce()
        while not self._closed:
            record = consumer.poll(TICK_S)
            if record is not None and record.error() is None:
                self._take(record)
            now = time.monotonic()
            if now - watched_at >= TICK_S:
                producer.poll(0)
                with self._lock:
                    self._produce()
                self._watch(consumer, producer, now - watched_at)
                watched_at = now

    def _run(self) -> None:
        """Ends on any failure. The next call starts afresh."""
        consumer = producer = None
        reason = "the client is closed"
        try:
            common = {**COMMON, "error_cb": self._on_error}
            producer = Producer({**common, **PRODUCER, **self._options})
            consumer = Consumer({**common, "fetch.wait.max.ms": 100, **CONSUMER, **self._options})
            if self._connect(consumer, producer):
                self._serve(consumer, producer)
        except Exception as error:
            reason = f"the Kafka client failed: {error}"
        with self._lock:
            calls = list(self._calls.values())
            self._calls, self._unsent, self._producer, self._thread = {}, {}, None, None
            self._lock.notify_all()
        for call in calls:
            call.fail(reason)
        if producer is not None:
            producer.purge(blocking=False)
            producer.poll(0)
        if consumer is not None:
            consumer.close()

    def open_artifact(self, artifact: Artifact) -> AbstractContextManager[IO[bytes]]:
        place = artifact.url or artifact.uri or ""
        if not place.startswith(("https://", "http://", "file:///")):
            raise DownloadError(f"{artifact.path} has no signed url")
        source: IO[bytes] = urllib.request.urlopen(place, timeout=self._patience_s)
        return source

    def close(self) -> None:
        with self._lock:
            thread = self._thread
            if thread is not threading.current_thread():
                self._lock.wait_for(lambda: not any(call.brief for call in self._calls.values()), CLOSE_WAIT_S)
            self._closed = True
        if thread and thread is not threading.current_thread():
            thread.join()
