#include "worker/replay/record/recorder.h"

#include <string.h>

#include "common/wire/job.h"
#include "worker/replay/record/pairing.h"
#include "worker/replay/record/scan.h"
#include "worker/replay/run.h"
#include "worker/replay/slice.h"

#define CLOCK_SKEW_MS (5L * 60 * 1000) /* Jobs are stamped by a client's clock, and replies by a worker's. */
#define RANKS_PER_MS 1000000
#define LATEST_MS (INT64_MAX / RANKS_PER_MS / 2)

struct reading {
    struct recorder *recorder;
    struct group_file records; /* By job id, as pairing.h takes them. */
    json_t *reply_topics;
    int32_t partition;
    int64_t rank;
    bool has_tools;
};

static bool is_wanted(const struct record_options *options, const json_t *job_or_reply) {
    const char *session = value_get_text(job_or_reply, "session");
    if (options->sessions.count)
        return session && text_list_has(&options->sessions, session);
    return !value_get(value_get(job_or_reply, "meta"), REPLAY_MARK);
}

static enum job_reading read_job(const struct reading *reading, const rd_kafka_message_t *record, bool control,
                                 struct job *job) {
    struct job_source source = {reading->recorder->attachments.settings->namespaces.items[0],
                                control,
                                record->key,
                                record->payload,
                                record->key_len,
                                record->len};
    return job_read(job, &source, &(struct error){0});
}

static int64_t time_of(const rd_kafka_message_t *record) {
    int64_t at_ms = rd_kafka_message_timestamp(record, NULL);
    return at_ms < 0 ? 0 : at_ms < LATEST_MS ? at_ms : LATEST_MS;
}

/* Takes entry. */
static void keep(struct reading *reading, const char *id, const rd_kafka_message_t *record, json_t *entry) {
    json_object_set_new(entry, "at", json_integer(time_of(record)));
    group_file_add(&reading->records, id, 0, entry);
    json_decref(entry);
}

/* The rank goes by time, but never against a partition's order, which is the order in which a session's jobs ran. */
static void on_job(void *arg, const rd_kafka_message_t *record) {
    struct reading *reading = arg;
    const struct record_options *options = reading->recorder->options;
    int64_t at_ms = time_of(record), rank = at_ms * RANKS_PER_MS;
    reading->rank = record->partition == reading->partition && rank <= reading->rank ? reading->rank + 1 : rank;
    reading->partition = record->partition;
    struct job job;
    enum job_reading found = read_job(reading, record, false, &job);
    if (found != JOB_UNREADABLE && at_ms >= options->since_ms && at_ms < options->until_ms &&
        is_wanted(options, job.body)) {
        /* The session comes first: see recording_note_broken(). */
        json_t *body = value_pack("{ss*}", "session", job.session);
        json_object_update(body, job.body);
        keep(reading, job.id, record,
             value_pack("{sosssIsO*}", "job", body, "hash", job.hash, "rank", (json_int_t)reading->rank, "invalid",
                        found == JOB_VALID ? NULL : json_true()));
        if (job.reply_to)
            json_object_set_new(reading->reply_topics, job.reply_to, json_true());
        reading->has_tools |= json_array_size(value_get(job.body, "tools")) > 0;
    }
    job_clear(&job);
}

static void on_control(void *arg, const rd_kafka_message_t *record) {
    struct job job;
    if (read_job(arg, record, true, &job) == JOB_VALID && job.op == OP_TOOL_RESULT)
        keep(arg, value_get_text(job.body, "target"), record, value_pack("{sO}", "answer", job.body));
    job_clear(&job);
}

/* A signed URL lets anyone in, and changes each time that it is signed. */
static void drop_urls(json_t *result) {
    const char *key;
    json_t *value;
    size_t index;
    json_object_foreach (result, key, value)
        if (slice_ends(slice_of(key), "_ref"))
            json_object_del(value, "url");
    json_object_del(value_get(value_get(result, "error"), "traceback_ref"), "url");
    json_array_foreach (value_get(result, "artifacts"), index, value)
        json_object_del(value, "url");
}

static void on_reply(void *arg, const rd_kafka_message_t *record) {
    struct reading *reading = arg;
    scoped_json json_t *reply = record->len ? codec_decode(codec_detect(record->payload, record->len), record->payload,
                                                           record->len, &(struct error){0})
                                            : NULL;
    const char *id = value_get_text(reply, "id"), *type = value_get_text(reply, "type");
    if (!id || !word_is_in(type, "result tool_call") || !is_wanted(reading->recorder->options, reply))
        return;
    drop_urls(reply);
    keep(reading, id, record, value_pack("{sO}", strcmp(type, "result") == 0 ? "result" : "event", reply));
}

/* Replies are read after the jobs, and answers after the replies, so that each has all that led to it. */
static int read_topics(struct reading *reading, struct scan *scan, struct error *err) {
    struct recorder *recorder = reading->recorder;
    const char *namespace = recorder->attachments.settings->namespaces.items[0], *topic;
    scoped_text char *jobs = text_format("%s.jobs", namespace), *control = text_format("%s.control", namespace);
    scoped_text char *replies = text_format("%s.replies", namespace);
    int64_t since_ms = recorder->options->since_ms;
    json_t *unused;
    json_object_set_new(reading->reply_topics, replies, json_true());
    if (scan_topic(scan, jobs, since_ms, on_job, reading, err) < 0)
        return -1;
    json_object_foreach (reading->reply_topics, topic, unused) {
        if (!reading->records.count || scan_topic(scan, topic, since_ms - CLOCK_SKEW_MS, on_reply, reading, err) == 0)
            continue;
        if (err->kind != ERROR_GONE && err->kind != ERROR_INVALID)
            return -1;
        recorder->options->say("the results on %s are missing: %s", topic, err->message);
        recorder->gaps++;
    }
    return reading->has_tools ? scan_topic(scan, control, since_ms - CLOCK_SKEW_MS, on_control, reading, err) : 0;
}

static void add_lines(struct recorder *recorder, json_t *records) {
    scoped_json json_t *lines = pairing_make_lines(records);
    json_t *line;
    size_t index;
    json_array_foreach (lines, index, line) {
        int64_t rank = value_get_int(line, "rank", 0);
        scoped_text char *key = text_format("%zu", recorder->lines.count);
        json_object_del(line, "rank");
        if (value_get(line, "invalid"))
            recorder->invalid++;
        else
            group_file_add(&recorder->lines, key, rank, line);
    }
    json_array_clear(records);
}

int recorder_read(struct recorder *recorder, struct error *err) {
    scoped_json json_t *reply_topics = must(json_object()), *records = must(json_array());
    struct reading reading = {.recorder = recorder, .reply_topics = reply_topics, .partition = -1};
    struct scan scan = {0};
    bool read = value_file_open(&reading.records.values, err) == 0 &&
                value_file_open(&recorder->lines.values, err) == 0 &&
                scan_open(&scan, recorder->attachments.settings, recorder->options->wait_ms, err) == 0 &&
                read_topics(&reading, &scan, err) == 0;
    scan_close(&scan);
    bool first;
    for (json_t *record; read && (record = group_file_next(&reading.records, &first));) {
        if (first)
            add_lines(recorder, records);
        json_array_append_new(records, record);
    }
    add_lines(recorder, records);
    read = read && value_file_check(&reading.records.values, err) == 0 &&
           value_file_check(&recorder->lines.values, err) == 0;
    group_file_close(&reading.records);
    return read ? 0 : -1;
}

static void on_fetched(void *failure, const struct error *err) {
    if (err)
        *(struct error *)failure = *err;
}

static void note_gap(struct recorder *recorder, const json_t *job, const char *what) {
    scoped_text char *text = text_format("job %s: %s", value_get_text(job, "id"), what);
    scoped_buffer struct buffer printable = {0};
    slice_append_printable(&printable, slice_of(text));
    recorder->options->say("%s", printable.data);
    recorder->gaps++;
}

json_t *recorder_next(struct recorder *recorder) {
    json_t *line = group_file_next(&recorder->lines, &(bool){0});
    if (!line)
        return NULL;
    json_t *job = value_get(line, "job"), *result = value_get(line, "result");
    struct error failure = {0};
    /* A rejected job's files may never have existed. */
    if (!value_has_text(result, "status", "rejected"))
        attachments_fetch_files(&recorder->attachments, job, on_fetched, &failure);
    attachments_fetch_result(&recorder->attachments, result, on_fetched, &failure);
    uv_run(recorder->attachments.loop, UV_RUN_DEFAULT);
    if (failure.kind)
        note_gap(recorder, job, failure.message);
    recorder->jobs++;
    recorder->unanswered += !result;
    return line;
}

int recorder_close(struct recorder *recorder, struct error *err) {
    attachments_close(&recorder->attachments);
    uv_run(recorder->attachments.loop, UV_RUN_DEFAULT);
    int status = recorder->lines.values.error_number ? value_file_check(&recorder->lines.values, err) : 0;
    group_file_close(&recorder->lines);
    return status;
}
