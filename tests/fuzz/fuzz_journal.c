/* Any MessagePack, as a guest's journal. As it comes, none of its notes counts. Once each map that stands in a note's
 * place has been signed, what counts is an unbroken run of jobs up to the guest's count, and only for that sandbox. */
#include <assert.h>

#include "common/wire/codec.h"
#include "common/wire/frame.h"
#include "worker/fleet/upkeep/journal.h"

static const struct note_key key = {"secret", "sandbox"};

static void check_nothing_counts(struct note_key reader, const json_t *frame) {
    scoped_buffer struct buffer results = {0};
    scoped_json json_t *args = journal_verify(reader, frame, &results);
    assert(!value_get(args, "description") && !json_array_size(value_get(args, "jobs")) && !results.len);
}

/* A worker never writes the two fields that verifying adds. */
static void sign_in_place(json_t *holder, const char *field, enum note_kind kind) {
    json_t *fields = value_get(holder, field);
    if (!json_is_object(fields))
        return;
    json_object_del(fields, "result_at");
    json_object_del(fields, "result_to");
    json_object_set_new(holder, field, journal_sign(key, kind, json_incref(fields)));
}

static void check_jobs(const json_t *args, size_t results_len) {
    const json_t *jobs = value_get(args, "jobs"), *job;
    int64_t count = value_get_int(args, "count", 0) - (int64_t)json_array_size(jobs), claimed_bytes = 0;
    assert(json_array_size(jobs) <= JOURNAL_MAX_JOBS);
    size_t index;
    json_array_foreach (jobs, index, job) {
        const json_t *ending = value_get(job, "ending");
        int64_t at = value_get_int(ending, "result_at", 0), to = value_get_int(ending, "result_to", 0);
        count++;
        assert(value_get_int(value_get(job, "start"), "count", -1) == count);
        assert(!ending || value_get_int(ending, "count", -1) == count);
        assert(!json_is_string(value_get(ending, "result")) && at >= 0 && at <= to && to <= (int64_t)results_len);
        claimed_bytes += to - at;
    }
    assert(claimed_bytes == (int64_t)results_len);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_json json_t *frame = codec_decode(ENCODING_MSGPACK, data, size, &(struct error){0});
    check_nothing_counts(key, frame);

    sign_in_place(frame, "session", NOTE_SESSION);
    json_t *entry;
    size_t index;
    json_array_foreach (value_get(frame, "jobs"), index, entry) {
        sign_in_place(entry, "start", NOTE_START);
        sign_in_place(entry, "ending", NOTE_ENDING);
    }
    check_nothing_counts((struct note_key){key.secret, "another"}, frame);
    scoped_buffer struct buffer results = {0};
    scoped_json json_t *args = journal_verify(key, frame, &results);
    check_jobs(args, results.len);
    return 0;
}
