"""The transport that sends jobs straight to Kafka.

One thread reads the replies. Each job carries a header that is unique to its call, so the call gets its own replies
whatever ids other callers use.

If Kafka may have lost a job or a reply, the thread replaces its producer and consumer and sends every unanswered job
again. That is safe, because an id takes effect once.
"""

from __future__ import annotations

import base64
import collections
import contextlib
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
from typing import IO, Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from ._encoding import new_name
from ._errors import DownloadError, NoWorker, Unreachable
from ._results import Artifact
from ._transport import CLOSE_WAIT_S, Call

HEADER = "sandfleet-call"
JOB_HEADER = "sandfleet-job"  # This header lets a job's tool calls reach a client that has sent the same job again.
TICK_S = 0.1
LOOK_UP_S = 2.0
PROBE_AFTER_S = 5.0
RECONNECT_PAUSE_S = 0.25
BACKOFF_MAX_MS = 1000

_log = logging.getLogger("sandfleet.kafka")

COMMON = {
    "client.id": "sandfleet-python",
    "socket.nagle.disable": True,
    "socket.keepalive.enable": True,
    "reconnect.backoff.max.ms": BACKOFF_MAX_MS,
    "allow.auto.create.topics": False,
}
PRODUCER = {
    "enable.idempotence": True,
    "partitioner": "murmur2_random",
    "linger.ms": 0,
    "sticky.partitioning.linger.ms": 0,  # Or a burst of sessionless jobs would all go to one worker.
    "message.timeout.ms": 0,
}
# The library demands a group's name, but the group is never joined.
CONSUMER = {"group.id": "sandfleet-python", "fetch.wait.max.ms": 100}
# These win over the caller's options. A silent reset of the offset would hide a loss.
OFFSETS = {"enable.auto.commit": False, "auto.offset.reset": "error"}

# A restarting broker may deny a topic for some seconds, so none of these is final.
UNKNOWN_TOPIC = {KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION, KafkaError.UNKNOWN_TOPIC_OR_PART}
LOG_CHANGED = {*UNKNOWN_TOPIC, KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION}
# The job would be refused again. After any other failure to deliver it, it is sent again.
REFUSED_FOR_GOOD = {
    KafkaError._INVALID_ARG,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
}
# An option whose name holds one of these is a secret.
SECRET_MARKS = ("password", "secret", "passphrase", "key.pem", "jaas", "oauthbearer.config")
# After a result with one of these, another copy of the job may still run.
ID_UNUSED = ("rejected", "expired", "unavailable", "session_lost")

logging.getLogger("sandfleet").addHandler(logging.NullHandler())


def _environment_options() -> dict[str, str]:
    """The Kafka options from the same variables that the sandfleet program reads. The file's options win."""
    lines = re.split("[;\n]", os.environ.get("SANDFLEET_KAFKA_OPTIONS", ""))
    if path := os.environ.get("SANDFLEET_KAFKA_OPTIONS_FILE"):
        with open(path, encoding="utf-8-sig") as file:
            lines += file
    pairs = [line.partition("=") for line in map(str.strip, lines) if line and not line.startswith("#")]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("each entry of SANDFLEET_KAFKA_OPTIONS and its file must be name=value")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _fit_options(options: dict[str, Any]) -> dict[str, Any]:
    """The caller's options, with the changes that keep them from clashing with ours."""
    if options.get("transactional.id"):
        raise ValueError("transactional.id: sandfleet does not send in transactions, so remove this option")
    mechanism = options.get("sasl.mechanism") or options.get("sasl.mechanisms")
    uses_tokens = mechanism == "OAUTHBEARER" and str(options.get("security.protocol")).lower().startswith("sasl_")
    has_tokens = options.get("oauth_cb") or options.get("enable.sasl.oauthbearer.unsecure.jwt")
    if uses_tokens and not has_tokens and str(options.get("sasl.oauthbearer.method")).lower() != "oidc":
        raise ValueError("sasl.mechanism=OAUTHBEARER needs sasl.oauthbearer.method=oidc")  # Or it would wait silently.
    options.pop("group.protocol", None)  # No group is joined, and the new protocol forbids other common options.
    if "reconnect.backoff.ms" in options:
        options.setdefault("reconnect.backoff.max.ms", max(int(options["reconnect.backoff.ms"]), BACKOFF_MAX_MS))
    elif "reconnect.backoff.max.ms" in options:
        options["reconnect.backoff.ms"] = min(int(options["reconnect.backoff.max.ms"]), 100)
    if "receive.message.max.bytes" in options:
        options.setdefault("fetch.max.bytes", min(int(options["receive.message.max.bytes"]) - 512, 50 << 20))
    return options


class _MaskingLog:
    """librdkafka's log, without the secrets that it quotes from the options or from a token endpoint's answer."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._secrets = [str(value) for name, value in options.items() if any(mark in name for mark in SECRET_MARKS)]
        client = [options.get(f"sasl.oauthbearer.client.{part}") for part in ("id", "secret")]
        if all(client):
            self._secrets.append(base64.b64encode(":".join(map(str, client)).encode()).decode())

    def mask(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return text

    def log(self, level: int, form: str, *arguments: object) -> None:
        if _log.isEnabledFor(level):
            _log.log(level, "%s", self.mask(form % arguments))


class _Missing(Exception):
    """A topic does not exist, or is not ready."""


class _Reconnect(Exception):
    """Jobs or replies may have been lost, or the producer has failed for good."""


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
        self._options = _fit_options({"bootstrap.servers": brokers, **_environment_options(), **(kafka_options or {})})
        self._kafka_log = _MaskingLog(self._options)
        self._marks = (f"{token}-{number}".encode() for token in [new_name()] for number in itertools.count())

        self._lock = threading.Condition()
        self._calls: dict[bytes, Call] = {}
        self._unsent: dict[bytes, Call] = {}
        self._thread: threading.Thread | None = None
        self._producer: Producer | None = None  # Set once replies are being read.
        self._closed = False
        self._connection = 0  # Counts the producers so far. A job's header is its call's mark and then this number.
        self._refusals: collections.deque[tuple[bytes, str, KafkaError]] = collections.deque()
        self._fatal: str | None = None  # Why the producer has failed for good.

        # Only the thread uses these.
        self._partitions = 0
        # For each partition, a time later than that of its record at offset 0. If a search by that time ever finds
        # offset 0, the log is a new one. No fetch shows that once the new log has grown past the offset being read.
        self._began_before_ms: dict[int, int] = {}
        self._unchecked_s = 0.0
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
        if self._unsent and self._producer is not None:
            self._poll(self._producer)  # No job may overtake a refused one that will be sent again.
        while self._unsent and self._producer is not None and not self._refusals and not self._fatal:
            mark, call = next(iter(self._unsent.items()))
            topic = f"{self._namespace}.{call.topic}"
            delivered = functools.partial(self._on_delivery, mark, topic)
            headers: dict[str, Any] = {HEADER: b"%s.%d" % (mark, self._connection)}
            if call.tools_hash:
                headers[JOB_HEADER] = call.tools_hash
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

    def _on_delivery(self, mark: bytes, topic: str, error: KafkaError | None, _message: Message | None) -> None:
        """Runs on whichever thread polls the producer, so it leaves the work to _settle_refusals()."""
        if error is not None:
            self._refusals.append((mark, topic, error))

    def _poll(self, producer: Producer, timeout_s: float = 0) -> None:
        try:
            producer.poll(timeout_s)
        except KafkaException as error:  # The library raises a fatal error instead of passing it to error_cb.
            self._fatal = error.args[0].str()

    def _settle_refusals(self, producer: Producer) -> None:
        """Fails the jobs that Kafka has refused for good. Any other refusal calls for a new producer."""
        with self._lock:
            self._poll(producer)
        if reason := self._fatal:
            self._poll(producer, TICK_S)  # The report on the job that caused the error comes after it.
        with self._lock:
            refusals = list(self._refusals)
        for mark, topic, error in refusals:
            if error.code() in UNKNOWN_TOPIC:
                reason = f"send to {topic}: the topic does not exist"
            elif error.code() not in REFUSED_FOR_GOOD:
                reason = reason or f"send to {topic}: {error.str()}"
            elif call := self._end(mark):
                call.fail(f"Kafka refused the job: {error.str()}")
        if reason:
            raise _Reconnect(reason)
        for _ in refusals:
            self._refusals.popleft()

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._trouble = self._kafka_log.mask(error.str())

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
        now_ms = dict.fromkeys((end.partition for end in ends if end.offset > 0), int(time.time() * 1000))
        # The first record may be newer than our clock, if a worker's clock is ahead.
        self._began_before_ms = {n: now_ms[n] for n, offset in self._search(consumer, now_ms).items() if offset != 0}
        consumer.incremental_assign(ends)
        self._partitions = count

    def _search(self, consumer: Consumer, times_ms: dict[int, int]) -> dict[int, int]:
        """For each partition, the offset of the first reply at or after its time, or -1."""
        asked = [TopicPartition(self._replies, *search) for search in times_ms.items()]
        found = consumer.offsets_for_times(asked, LOOK_UP_S) if asked else []
        return {answer.partition: answer.offset for answer in found if answer.error is None}

    def _check_replies_topic(self, consumer: Consumer) -> None:
        """Starts to read any partitions that the replies topic has gained, and checks that it has not been
        recreated."""
        try:
            count = self._count_partitions(consumer, self._replies)
            if count < self._partitions or 0 in self._search(consumer, self._began_before_ms).values():
                raise _Reconnect(f"the topic {self._replies} has been made again")
        except (KafkaException, _Missing):  # A fetch reports a topic that is gone.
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
        if record.offset() == 0 and (time_ms := record.timestamp()[1]) > 0:
            self._began_before_ms[record.partition() or 0] = time_ms + 1
        header = headers.get(HEADER)
        mark, _, connection = (header if isinstance(header, bytes) else b"").partition(b".")
        if mark not in self._calls and mark != self._probe:
            if headers.get(JOB_HEADER):
                self._adopt_tool_call(record, headers[JOB_HEADER])
            return
        self._silent_s, self._probe = 0, None
        reply = json.loads(record.value() or b"")
        if connection != b"%d" % self._connection and reply.get("status") in ID_UNUSED:
            return  # The result of the last copy sent is the one that counts.
        if call := self._end(mark) if reply["type"] == "result" else self._calls.get(mark):
            call.deliver(reply)

    def _watch(self, consumer: Consumer, producer: Producer, elapsed_s: float) -> None:
        """Checks for a live worker when no replies come, since silence may only mean a long job or a long queue. The
        probe is a cancel for a job that does not exist, which any live worker answers at once."""
        elapsed_s = min(elapsed_s, LOOK_UP_S + 1)  # Do not blame the fleet for a pause of this process.
        self._silent_s += elapsed_s
        self._unchecked_s += elapsed_s if self._calls else 0
        probe_after_s = min(PROBE_AFTER_S, self._patience_s / 4)
        # Check the topic even when there is no silence, since replies to other calls could hide a lost one.
        if self._unchecked_s >= probe_after_s:
            self._unchecked_s = 0
            self._check_replies_topic(consumer)
        if not self._calls:
            self._silent_s, self._probe = 0, None
        elif not self._probe and self._silent_s >= probe_after_s:
            self._probe = new_name().encode()
            job = {"id": f"probe-{new_name()}", "op": "cancel", "target": new_name(), "reply_to": self.reply_to}
            try:
                producer.produce(f"{self._namespace}.control", json.dumps(job), headers={HEADER: self._probe})
            except KafkaException as error:
                raise _Reconnect(error.args[0].str()) from error
        elif self._silent_s >= self._patience_s:
            self._silent_s, self._probe = 0, None
            if len(producer):
                self._fail_all(self._outage())
                raise _Reconnect(self._outage())  # The old producer's queue must not be sent later.
            reason = f"no worker of the namespace {self._namespace} has answered for {self._patience_s:g} s"
            self._fail_all(reason, NoWorker)

    def _serve(self, consumer: Consumer, producer: Producer) -> None:
        watched_at = time.monotonic()
        with self._lock:
            self._producer = producer
            self._produce()
        while not self._closed:
            record = consumer.poll(TICK_S)
            error = None if record is None else record.error()
            if error is not None and error.code() in LOG_CHANGED:
                raise _Reconnect(f"read {self._replies}: {error.str()}")
            if record is not None and error is None:
                self._take(record)
            now = time.monotonic()
            if now - watched_at >= TICK_S:
                self._settle_refusals(producer)
                with self._lock:
                    self._produce()
                self._watch(consumer, producer, now - watched_at)
                watched_at = now

    def _use_new_clients(self) -> None:
        """Returns when the transport is closed, or cannot connect."""
        common = {**COMMON, "logger": self._kafka_log, "error_cb": self._on_error}
        with contextlib.ExitStack() as cleanup:
            producer = Producer({**common, **PRODUCER, **self._options})
            cleanup.callback(self._retire, producer)
            consumer = Consumer({**common, **CONSUMER, **self._options, **OFFSETS})
            cleanup.callback(consumer.close)
            if self._connect(consumer, producer):
                self._serve(consumer, producer)

    def _retire(self, producer: Producer) -> None:
        """Drops what the producer still holds, and queues every unanswered job for the next one."""
        with self._lock:
            self._producer = None
            producer.purge(blocking=False)
            self._poll(producer)
            self._refusals.clear()
            self._fatal = None
            self._unsent = dict(self._calls)
            self._connection += 1
        self._probe = None

    def _run(self) -> None:
        """Ends when no call is left to serve after a failure. The next call starts a new thread."""
        while True:
            reason = None
            try:
                self._use_new_clients()
            except _Reconnect as cause:
                _log.warning("reconnecting: %s", cause)
                time.sleep(RECONNECT_PAUSE_S)
                self._silent_s += RECONNECT_PAUSE_S
                reason = str(cause) if self._silent_s >= self._patience_s else None
            except Exception as error:
                reason = self._kafka_log.mask(f"the Kafka client failed: {error}")
                if "not supported in this build" in reason:
                    reason += "; confluent-kafka's wheels have a librdkafka with every feature"
                if "enable.idempotence" in reason and "enable.idempotence" not in self._options:
                    reason += "; sandfleet sets enable.idempotence=true unless kafka_options says otherwise"
            if reason or self._closed:
                self._fail_all(reason or "the client is closed")
                self._silent_s = 0
            with self._lock:
                if not self._calls:
                    self._thread = None
                    return

    def open_artifact(self, artifact: Artifact) -> contextlib.AbstractContextManager[IO[bytes]]:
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
