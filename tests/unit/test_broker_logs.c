/* What the embedded stack's broker keeps, and what it drops. */
#include <string.h>

#include "tests/unit/check.h"
#include "worker/cli/embedded/broker/fields.h"
#include "worker/cli/embedded/broker/logs.h"

#define BATCH_BYTES (MIB - KIB)

/* Of two records, made at time_ms and 5 ms later. */
static int64_t append(struct logs *logs, struct log *log, int64_t time_ms) {
    static char batch[BATCH_BYTES] = {[16] = 2};
    field_store(batch + 8, 4, BATCH_BYTES - 12);
    field_store(batch + 23, 4, 1);
    field_store(batch + 27, 8, time_ms);
    field_store(batch + 35, 8, time_ms + 5);
    assert_int_equal(logs_append(logs, log, batch, sizeof batch - 1), -1);
    return logs_append(logs, log, batch, sizeof batch);
}

/* The first offset of the one batch that is given, or -1. */
static int64_t fetch(struct logs *logs, const void *reader, struct log *log, int64_t offset) {
    struct log_read read = {.log = log, .offset = offset, .max_bytes = 1};
    scoped_buffer struct buffer out = {0};
    logs_read(logs, reader, &read, 1, 1, 1, &out);
    assert_int_equal(out.len, read.len);
    assert_true(out.len == 0 || out.len == BATCH_BYTES);
    return out.len ? field_load(out.data, 8) : -1;
}

static void history_is_shared_by_all_partitions(void **state) {
    struct logs *logs = logs_open();
    struct log *first = logs_find(logs, "t", 1, 0), *second = logs_find(logs, "t", 1, 1);
    for (int64_t i = 0; i < 10; i++) {
        assert_int_equal(append(logs, first, 100 * i), 2 * i);
        assert_int_equal(append(logs, second, 100 * i), 2 * i);
    }
    assert_int_equal(logs_offset_at(logs, first, LOGS_EARLIEST), 16);
    assert_int_equal(logs_offset_at(logs, first, LOGS_LATEST), 20);
    assert_int_equal(logs_offset_at(logs, first, 800), 16);
    assert_int_equal(logs_offset_at(logs, first, 801), 17);
    assert_int_equal(logs_offset_at(logs, first, 806), 18);
    assert_int_equal(logs_offset_at(logs, first, 906), -1);
    assert_int_equal(fetch(logs, state, second, 15), -1);
    assert_int_equal(fetch(logs, state, second, 17), 16);
    assert_int_equal(fetch(logs, state, second, 20), -1);
    logs_close(logs);
}

static void a_reader_keeps_what_it_has_yet_to_fetch_up_to_the_limit(void **state) {
    struct logs *logs = logs_open();
    struct log *log = logs_find(logs, "t", 1, 0), *quiet = logs_find(logs, "quiet", 5, 0);
    assert_int_equal(fetch(logs, state, log, 0), -1);
    assert_int_equal(fetch(logs, state, quiet, 0), -1);
    append(logs, quiet, 0);
    for (size_t i = 1; i < (LOGS_MAX_BYTES + LOGS_HISTORY_BYTES) / MIB; i++)
        append(logs, log, 0);
    assert_int_equal(logs_offset_at(logs, log, LOGS_EARLIEST), 0);
    assert_int_equal(fetch(logs, state, log, 2), 2);
    append(logs, log, 0);
    assert_int_equal(logs_offset_at(logs, log, LOGS_EARLIEST), 2);
    assert_false(logs_have_lost_records(logs));
    append(logs, log, 0);
    assert_int_equal(logs_offset_at(logs, log, LOGS_EARLIEST), 4);
    assert_true(logs_have_lost_records(logs));
    assert_int_equal(fetch(logs, state, quiet, 0), 0); /* The oldest of all, but the last of its log. */
    logs_forget_reader(logs, state);
    assert_int_equal(logs_offset_at(logs, log, LOGS_EARLIEST), logs_offset_at(logs, log, LOGS_LATEST) - 8);
    logs_close(logs);
}

static void what_has_been_read_does_not_push_out_what_has_not(void **state) {
    struct logs *logs = logs_open();
    struct log *paused = logs_find(logs, "t", 1, 0), *busy = logs_find(logs, "t", 1, 1);
    logs_set_worker_position(logs, paused, 0);
    append(logs, paused, 0);
    append(logs, paused, 0);
    for (size_t i = 0; i < 2 * LOGS_MAX_BYTES / MIB; i++)
        logs_set_worker_position(logs, busy, append(logs, busy, 0) + 2);
    assert_int_equal(fetch(logs, state, paused, 0), 0);
    assert_int_equal(logs_offset_at(logs, busy, LOGS_EARLIEST), logs_offset_at(logs, busy, LOGS_LATEST) - 8);
    assert_false(logs_have_lost_records(logs));
    logs_close(logs);
}

static void a_stalled_client_does_not_push_out_the_workers_jobs(void **state) {
    struct logs *logs = logs_open();
    struct log *jobs = logs_find(logs, "jobs", 4, 0), *replies = logs_find(logs, "replies", 7, 0);
    logs_set_worker_position(logs, jobs, 0);
    assert_int_equal(fetch(logs, state, replies, 0), -1);
    append(logs, jobs, 0);
    append(logs, jobs, 0);
    for (size_t i = 0; i < 2 * LOGS_MAX_BYTES / MIB; i++)
        append(logs, replies, 0);
    assert_true(logs_have_lost_records(logs));
    assert_int_equal(logs_offset_at(logs, jobs, LOGS_EARLIEST), 0);
    for (size_t i = 0; i < 2 * LOGS_MAX_BYTES / MIB; i++)
        append(logs, jobs, 0);
    assert_true(logs_offset_at(logs, jobs, LOGS_EARLIEST) > 0); /* The limit holds for jobs too. */
    logs_close(logs);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(history_is_shared_by_all_partitions),
                                       cmocka_unit_test(a_reader_keeps_what_it_has_yet_to_fetch_up_to_the_limit),
                                       cmocka_unit_test(what_has_been_read_does_not_push_out_what_has_not),
                                       cmocka_unit_test(a_stalled_client_does_not_push_out_the_workers_jobs)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
