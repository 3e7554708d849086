#include "worker/replay/record/pairing.h"

#include "common/base/clock.h"
#include "worker/replay/run.h"

static int64_t time_of(const json_t *record) {
    return value_get_int(record, "at", 0);
}

/* In the order of their times, since they may be from several partitions. */
static json_t *records_of(const json_t *records, const char *kind) {
    json_t *found = must(json_array()), *record;
    size_t index;
    json_array_foreach (records, index, record) {
        size_t place = json_array_size(found);
        if (!value_get(record, kind))
            continue;
        const char *order = value_get(record, "rank") ? "rank" : "at";
        while (place && value_get_int(json_array_get(found, place - 1), order, 0) > value_get_int(record, order, 0))
            place--;
        json_array_insert(found, place, record);
    }
    return found;
}

static json_t *result_at(const json_t *results, size_t index) {
    return value_get(json_array_get(results, index), "result");
}

/* A repeated id gets the first result again, with its own `meta`. */
static bool repeats_earlier(const json_t *results, size_t index) {
    scoped_json json_t *result = must(json_copy(result_at(results, index)));
    json_object_del(result, "meta");
    for (size_t i = 0; i < index; i++) {
        scoped_json json_t *earlier = must(json_copy(result_at(results, i)));
        json_object_del(earlier, "meta");
        if (json_equal(earlier, result))
            return true;
    }
    return false;
}

/* Leaves at most a result for each job, in the jobs' order. */
static void align(json_t *results, const json_t *jobs) {
    size_t wanted = json_array_size(jobs);
    while (json_array_size(results) > wanted && time_of(json_array_get(results, 0)) < time_of(json_array_get(jobs, 0)))
        json_array_remove(results, 0);
    for (size_t i = 1; json_array_size(results) > wanted && i < json_array_size(results);)
        if (!repeats_earlier(results, i) || json_array_remove(results, i) < 0)
            i++;
    /* A conflict may be answered while the job that it conflicts with is still running. */
    for (size_t i = 0; i < json_array_size(results); i++) {
        if (value_has_text(value_get(result_at(results, i), "error"), "name", "IdConflict"))
            continue;
        if (i && i < wanted) {
            json_array_insert(results, 0, json_array_get(results, i));
            json_array_remove(results, i + 1);
        }
        break;
    }
}

/* The first answer counts. One from before the job is of an earlier use of the id, unless the clocks disagree. */
static const json_t *find_answer(const json_t *answers, const json_t *call, int64_t job_ms) {
    const json_t *found = NULL;
    for (size_t i = 0; i < json_array_size(answers) && (!found || time_of(found) < job_ms); i++)
        if (json_equal(value_get(value_get(json_array_get(answers, i), "answer"), "call"), call))
            found = json_array_get(answers, i);
    return value_get(found, "answer");
}

/* Takes from `events` those up to that time. */
static json_t *take_tool_calls(json_t *events, const json_t *answers, int64_t job_ms, int64_t result_ms) {
    json_t *calls = must(json_array());
    scoped_json json_t *seen = must(json_object());
    for (; json_array_size(events) && time_of(json_array_get(events, 0)) <= result_ms; json_array_remove(events, 0)) {
        const json_t *event = value_get(json_array_get(events, 0), "event"), *id = value_get(event, "call");
        if (!value_is_text(id) || json_object_get(seen, json_string_value(id)))
            continue;
        json_object_set_new(seen, json_string_value(id), json_true());
        json_t *call = value_pack("{sO*sO*sO*}", "name", value_get(event, "name"), "args", value_get(event, "args"),
                                  "kwargs", value_get(event, "kwargs"));
        const json_t *answer = find_answer(answers, id, job_ms);
        const char *key = value_get(answer, "error") ? "error" : "value";
        if (answer)
            json_object_set(call, key, value_get(answer, key) ? value_get(answer, key) : json_null());
        json_array_append_new(calls, call);
    }
    return calls;
}

json_t *pairing_make_lines(const json_t *records) {
    scoped_json json_t *jobs = records_of(records, "job"), *results = records_of(records, "result");
    scoped_json json_t *events = records_of(records, "event"), *answers = records_of(records, "answer");
    json_t *lines = must(json_array()), *job;
    size_t index;
    align(results, jobs);
    json_array_foreach (jobs, index, job) {
        json_t *result = result_at(results, index);
        bool is_resent =
            index && json_equal(value_get(job, "hash"), value_get(json_array_get(jobs, index - 1), "hash"));
        if (result ? repeats_earlier(results, index) : is_resent)
            continue;
        char at[CLOCK_TEXT_SIZE];
        clock_format(at, time_of(job));
        json_t *calls = take_tool_calls(events, answers, time_of(job),
                                        result ? time_of(json_array_get(results, index)) : INT64_MAX);
        json_array_append_new(lines, value_pack("{sisssOsO?sosO*sO*sO*}", "v", RECORDING_VERSION, "at", at, "job",
                                                value_get(job, "job"), "result", result, "tool_calls", calls,
                                                "unanswered", result ? NULL : json_true(), "rank",
                                                value_get(job, "rank"), "invalid", value_get(job, "invalid")));
    }
    return lines;
}
