/* Any file: its runs are well formed, and each step can be compared, explained and put in a page. */
#include <assert.h>
#include <string.h>

#include "common/base/utf8.h"
#include "worker/replay/compare/compare.h"
#include "worker/replay/import/importers.h"
#include "worker/replay/report/causes.h"
#include "worker/replay/report/report.h"

static void on_run(void *arg, json_t *run) {
    const struct rules *rules = arg;
    scoped_json json_t *outcome = outcome_new(run, 0);
    const json_t *steps = value_get(run, "steps");
    assert(value_get_text(run, "name") && json_is_array(steps));
    for (size_t i = 0; i < json_array_size(steps); i++) {
        const json_t *step = json_array_get(steps, i), *other = value_get(json_array_get(steps, i / 2), "result");
        assert(value_get(step, "job") || value_get_text(step, "skip"));
        json_t *text = value_get(other, "output");
        scoped_json json_t *reply = value_pack("{sssO*sO*}", "status", "ok", "stdout", text, "repr", text);
        json_object_update(reply, (json_t *)other);
        scoped_json json_t *differences = compare_step(rules, step, reply, NULL);
        outcome_add_compared(outcome, step, reply, differences, false);
    }
    scoped_buffer struct buffer explanation = {0}, markup = {0};
    report_explain(outcome, &explanation);
    scoped_json json_t *cause = cause_of(outcome);
    slice_append(&explanation, slice_of_value(cause));
    slice_append_markup(&markup, slice_of_buffer(&explanation));
    struct slice safe = slice_of_buffer(&markup);
    assert(utf8_is_valid(safe.at, safe.len) && strcspn(safe.at, "<>\"\x1b") == safe.len);
}

static void on_problem(void *arg, const char *file, int64_t line, const char *message) {
    assert(line >= 0 && *message);
}

static struct buffer limit(const uint8_t *data, size_t size, size_t first_piece, size_t max_bytes) {
    struct limiter limiter = {.max_text_bytes = max_bytes, .max_files_bytes = SIZE_MAX / 2};
    struct buffer kept = {0};
    limiter_feed(&limiter, data, first_piece, &kept);
    limiter_feed(&limiter, data + first_piece, size - first_piece, &kept);
    limiter_end(&limiter, &kept);
    return kept;
}

/* It changes nothing below its limit, does not depend on how the input is divided, and leaves valid JSON valid. */
static void check_limiter(const uint8_t *data, size_t size) {
    scoped_buffer struct buffer whole = limit(data, size, size / 3, size);
    assert(slice_equals(slice_of_buffer(&whole), (struct slice){(const char *)data, size}));
    scoped_buffer struct buffer cut = limit(data, size, 0, 6), again = limit(data, size, size / 2, 6);
    assert(slice_equals(slice_of_buffer(&cut), slice_of_buffer(&again)));
    scoped_json json_t *before = json_loadb((const char *)data, size, 0, NULL);
    scoped_json json_t *after = import_decode(slice_of_buffer(&cut), &(json_error_t){0});
    assert(!before || after || memchr(data, 0, size));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const struct import_limits small = {24, 48, {600, 60}, {900, 90}};
    check_limiter(data, size);
    struct rules rules = {.strict = size % 4 == 0, .tolerance = size % 3 ? 0 : 1e-6};
    struct import_hooks hooks = {on_run, on_problem, &rules, &(struct text_list){0},
                                 size % 5 ? &import_usual_limits : &small};
    struct import *import = import_open("fuzz", false, &hooks);
    import_feed(import, data, size / 2);
    import_feed(import, data + size / 2, size - size / 2);
    import_close(import);
    return 0;
}
