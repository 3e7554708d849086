#include "worker/replay/compare/compare.h"

#include <string.h>

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "common/wire/digest.h"
#include "worker/replay/compare/diff.h"
#include "worker/replay/result.h"

#define QUOTED_MAX_BYTES (4 * KIB)
#define OPS_THAT_DESCRIBE "list_files stat_file make_folder move_file write_files spawn watch"

struct comparison {
    const struct rules *rules;
    const json_t *job, *recorded, *reply;
    json_t *differences;
    struct leniency leniency;
};

/* What a field holds in the recording and in the reply. */
struct pair {
    struct buffer old, new;
};

static void pair_free(struct pair *pair) {
    buffer_free(&pair->old);
    buffer_free(&pair->new);
}

#define scoped_pair __attribute__((cleanup(pair_free)))

static const struct rules exactly = {.strict = true};

/* Returns whether they are the same. */
static bool check(struct comparison *comparison, const struct rules *rules, const char *field,
                  const struct pair *pair) {
    struct slice old = slice_of_buffer(&pair->old), new = slice_of_buffer(&pair->new);
    if (text_list_has(&comparison->rules->ignored_fields, field) || rules_same_text(rules, old, new))
        return true;
    scoped_buffer struct buffer diff = {0};
    diff_lines(rules, old, new, &diff);
    json_array_append_new(comparison->differences,
                          value_pack("{sssososo}", "field", field, "recorded", slice_clipped(old, QUOTED_MAX_BYTES),
                                     "replayed", slice_clipped(new, QUOTED_MAX_BYTES), "diff",
                                     value_text(diff.data, diff.len)));
    return false;
}

static void append_json(struct buffer *out, const json_t *value) {
    if (value_is_text(value))
        slice_append(out, slice_of_value(value));
    else if (value)
        codec_encode(ENCODING_JSON, value, out);
}

static bool check_exactly(struct comparison *comparison, const char *field, const json_t *old, const json_t *new) {
    scoped_pair struct pair pair = {0};
    append_json(&pair.old, old);
    append_json(&pair.new, new);
    return check(comparison, &exactly, field, &pair);
}

/* Whether the recording knows the field. In a worker's reply, an absent field is known to be empty. In any other
 * recording, it may just not have been recorded. */
static bool is_known(const struct comparison *comparison, const char *field) {
    return json_object_get(comparison->recorded, field) || result_ref(comparison->recorded, field) ||
           value_has_text(comparison->recorded, "type", "result");
}

/* For what is too large to be here in full. */
static bool check_hashes(struct comparison *comparison, const char *name, const char *field) {
    const json_t *old = value_get(result_ref(comparison->recorded, field), "sha256");
    return !old || check_exactly(comparison, name, old, value_get(result_ref(comparison->reply, field), "sha256"));
}

static bool is_from_ipython(const struct comparison *comparison) {
    return value_get(comparison->recorded, "figures");
}

/* IPython shows only the first 1,000 items of a container. */
static bool is_shortened_from(struct slice old, struct slice new) {
    old = slice_trim_end(old);
    while (old.len && strchr(")]}", old.at[old.len - 1]))
        old.len--;
    if (!slice_ends(old, ", ...") || old.len < 2 * KIB)
        return false;
    old.len -= strlen("...");
    return old.len < new.len &&memcmp(old.at, new.at, old.len) == 0;
}

/* In a notebook, stdout also has the values that display() showed. */
static bool is_same_enough(const struct comparison *comparison, const char *field, const struct pair *normal) {
    const struct rules *rules = comparison->rules;
    struct slice old = slice_of_buffer(&normal->old), new = slice_of_buffer(&normal->new);
    if (rules->strict)
        return false;
    if (strcmp(field, "repr") == 0)
        return is_from_ipython(comparison) && is_shortened_from(old, new);
    if (leniency_same_text(rules, comparison->leniency, old, new))
        return true;
    if (!is_from_ipython(comparison) || !slice_find(slice_of_value(value_get(comparison->job, "code")), "display("))
        return false;
    scoped_pair struct pair flat = {0};
    rules_normalize_value(rules, old, true, &flat.old);
    rules_normalize_value(rules, new, true, &flat.new);
    return rules_same_text(rules, slice_of_buffer(&flat.old), slice_of_buffer(&flat.new));
}

static bool check_text(struct comparison *comparison, const char *name, const char *field) {
    if (!is_known(comparison, field))
        return true;
    scoped_pair struct pair raw = {0}, normal = {0};
    bool whole = result_text(comparison->recorded, field, &raw.old) && result_text(comparison->reply, field, &raw.new);
    if (!whole) {
        pair_free(&raw);
        append_json(&raw.old, value_get(comparison->recorded, field));
        append_json(&raw.new, value_get(comparison->reply, field));
    }
    if (strcmp(field, "repr") == 0) {
        bool ipython = is_from_ipython(comparison);
        rules_normalize_value(comparison->rules, slice_of_buffer(&raw.old), ipython, &normal.old);
        rules_normalize_value(comparison->rules, slice_of_buffer(&raw.new), ipython, &normal.new);
    } else {
        rules_normalize(comparison->rules, slice_of_buffer(&raw.old), &normal.old);
        rules_normalize(comparison->rules, slice_of_buffer(&raw.new), &normal.new);
    }
    return (is_same_enough(comparison, field, &normal) || check(comparison, comparison->rules, name, &normal)) &&
           (whole || check_hashes(comparison, name, field));
}

/* Removes what differs from run to run in the description of a file or a program. */
static void drop_varying_fields(json_t *entry) {
    json_object_del(entry, "modified_at");
    json_object_del(entry, "pid");
    if (!value_has_text(entry, "type", "file")) /* It depends on the file system. */
        json_object_del(entry, "size");
}

static json_t *value_of(const struct comparison *comparison, const json_t *result) {
    scoped_json json_t *value = result_value(result, "value");
    if (!word_is_in(value_get_text(comparison->job, "op"), OPS_THAT_DESCRIBE))
        return json_incref(value);
    json_t *listing = json_deep_copy(value), *entry;
    size_t index;
    drop_varying_fields(listing);
    json_array_foreach (listing, index, entry)
        drop_varying_fields(entry);
    for (size_t i = json_array_size(listing); !comparison->rules->strict && i--;)
        if (rules_is_cache(slice_of_value(value_get(json_array_get(listing, i), "path"))))
            json_array_remove(listing, i);
    return listing;
}

static void check_data(struct comparison *comparison, const char *field, const json_t *old, const json_t *new) {
    if (rules_same_value(comparison->rules, old, new))
        return;
    scoped_pair struct pair pair = {0};
    for (int side = 0; side < 2; side++) {
        const json_t *value = side ? new : old;
        scoped_text char *text = value ? json_dumps(value, JSON_ENCODE_ANY | JSON_INDENT(1) | JSON_SORT_KEYS) : NULL;
        slice_append_line(side ? &pair.new : &pair.old, slice_of(text));
    }
    check(comparison, &exactly, field, &pair);
}

static void check_value(struct comparison *comparison) {
    if (value_has_text(comparison->job, "op", "history") || !check_text(comparison, "value", "repr") ||
        !is_known(comparison, "value"))
        return;
    scoped_json json_t *old = value_of(comparison, comparison->recorded),
                       *new = value_of(comparison, comparison->reply);
    if ((!old || !new) && result_ref(comparison->recorded, "value"))
        check_hashes(comparison, "value", "value");
    else
        check_data(comparison, "value", old, new);
}

static void check_error(struct comparison *comparison) {
    const json_t *old = value_get(comparison->recorded, "error"), *new = value_get(comparison->reply, "error");
    if (!is_known(comparison, "error") ||
        !check_exactly(comparison, "error", value_get(old, "name"), value_get(new, "name")))
        return;
    if (comparison->rules->strict && value_get(old, "message"))
        check_data(comparison, "error", value_get(old, "message"), value_get(new, "message"));
}

/* Git's index and Python's caches hold the times of files. */
static void list_artifacts(const struct rules *rules, const json_t *result, struct buffer *out) {
    scoped_buffer struct buffer all = {0};
    result_list_artifacts(result, &all);
    for (struct slice rest = slice_of_buffer(&all), line; slice_next_line(&rest, &line);)
        if (rules->strict || !(rules_is_cache(line) || slice_starts(line, ".git/") || slice_find(line, "/.git/")))
            slice_append_line(out, line);
}

static void check_artifacts(struct comparison *comparison) {
    scoped_pair struct pair lists = {0}, kept = {0};
    if (!is_known(comparison, "artifacts"))
        return;
    list_artifacts(comparison->rules, comparison->recorded, &lists.old);
    list_artifacts(comparison->rules, comparison->reply, &lists.new);
    struct rules patterns = *comparison->rules;
    patterns.strict = true;
    rules_normalize(&patterns, slice_of_buffer(&lists.old), &kept.old);
    rules_normalize(&patterns, slice_of_buffer(&lists.new), &kept.new);
    check(comparison, &exactly, "artifacts", &kept);
}

/* Another renderer never gives the same bytes, so by default only their number counts. */
static void list_figures(const struct rules *rules, const json_t *result, struct buffer *out) {
    scoped_json json_t *figures = result_figures(result);
    buffer_printf(out, "%zu drawn\n", json_array_size(figures));
    for (size_t i = 0; rules->strict && i < json_array_size(figures); i++) {
        const char *stated = value_get_text(json_array_get(figures, i), "sha256");
        struct slice data = slice_of_value(value_get(json_array_get(figures, i), "data"));
        scoped_buffer struct buffer bytes = {0};
        char digest[65];
        base64_decode(&bytes, data.at, data.len);
        digest_sha256_hex(digest, slice_of_buffer(&bytes).at, bytes.len);
        buffer_printf(out, "sha256:%s\n", stated ? stated : digest);
    }
}

static void check_figures(struct comparison *comparison) {
    scoped_pair struct pair pair = {0};
    scoped_json json_t *drawn = result_figures(comparison->reply);
    if ((comparison->leniency.cleared || comparison->leniency.updated) &&
        json_array_size(drawn) >= json_array_size(value_get(comparison->recorded, "figures")))
        return;
    list_figures(comparison->rules, comparison->recorded, &pair.old);
    list_figures(comparison->rules, comparison->reply, &pair.new);
    check(comparison, &exactly, "figures", &pair);
}

static void check_output(struct comparison *comparison, bool echoes) {
    scoped_pair struct pair pair = {0};
    compare_as_transcript(comparison->rules, comparison->leniency,
                          slice_of_value(value_get(comparison->recorded, "output")), echoes, comparison->reply,
                          &pair.old, &pair.new);
    check(comparison, comparison->rules, "output", &pair);
}

/* On a terminal, a program's stderr is part of stdout. */
static bool has_same_merged_streams(const struct comparison *comparison) {
    if (!comparison->leniency.terminal || !value_get(comparison->recorded, "stdout"))
        return false;
    scoped_buffer struct buffer merged = {0};
    scoped_pair struct pair pair = {0};
    slice_append_line(&merged, slice_of_value(value_get(comparison->recorded, "stdout")));
    slice_append(&merged, slice_of_value(value_get(comparison->recorded, "stderr")));
    scoped_json json_t *streams = must(json_copy((json_t *)comparison->reply));
    for (const char *const *key = (const char *[]){"status", "error", "repr", "repr_ref", NULL}; *key; key++)
        json_object_del(streams, *key);
    compare_as_transcript(comparison->rules, comparison->leniency, slice_of_buffer(&merged), false, streams, &pair.old,
                          &pair.new);
    return slice_equals(slice_of_buffer(&pair.old), slice_of_buffer(&pair.new));
}

static json_t *requests_of(const json_t *calls) {
    json_t *requests = must(json_array()), *call;
    size_t index;
    json_array_foreach (calls, index, call) {
        json_t *args = value_get(call, "args"), *kwargs = value_get(call, "kwargs");
        json_array_append_new(requests, value_pack("{sO*sO*sO*}", "name", value_get(call, "name"), "args",
                                                   json_array_size(args) ? args : NULL, "kwargs",
                                                   json_object_size(kwargs) ? kwargs : NULL));
    }
    return requests;
}

static void check_result(struct comparison *comparison, bool echoes) {
    const json_t *recorded = comparison->recorded, *reply = comparison->reply;
    const json_t *status = value_get(recorded, "status"), *new_status = value_get(reply, "status");
    bool same_status = !status || check_exactly(comparison, "status", status, new_status);
    if (value_get_flag(recorded, "failed") && value_equals_text(new_status, "ok")) {
        scoped_json json_t *failed = json_string("error");
        check_exactly(comparison, "status", failed, new_status);
    }
    if (json_equal(status, new_status) && word_is_in(json_string_value(status), "timeout out_of_memory"))
        return; /* Both were stopped at a limit, so how much output they have is down to chance. */
    if (same_status && value_get(recorded, "exit_code"))
        check_exactly(comparison, "exit_code", value_get(recorded, "exit_code"), value_get(reply, "exit_code"));
    check_error(comparison);
    if (!has_same_merged_streams(comparison)) {
        check_text(comparison, "stdout", "stdout");
        check_text(comparison, "stderr", "stderr");
    }
    if (value_get(recorded, "output"))
        check_output(comparison, echoes);
    check_value(comparison);
    check_artifacts(comparison);
    if (value_get(recorded, "figures"))
        check_figures(comparison);
}

const char *compare_why_unknown(const struct rules *rules, const json_t *step, const json_t *reply,
                                const json_t *differences) {
    const json_t *result = value_get(step, "result");
    if (value_get_flag(result, "hides_errors") && value_has_text(reply, "status", "error") &&
        !slice_trim(slice_of_value(value_get(result, "output"))).len)
        return "it raised, and the log does not say whether it did then";
    const char *field = value_get_text(json_array_get(differences, 0), "field");
    if (json_array_size(differences) == 1 && word_is_in(field, "output stdout") &&
        leniency_may_be_parts(leniency_of(rules, step), slice_of_value(value_get(result, field)),
                              slice_of_value(value_get(reply, "stdout"))))
        return "it shows only part of a list of files, whose order is chance";
    return NULL;
}

json_t *compare_step(const struct rules *rules, const json_t *step, const json_t *reply, const json_t *tool_calls) {
    const json_t *result = value_get(step, "result");
    bool echoes = value_get_flag(result, "echoes");
    struct comparison comparison = {rules, value_get(step, "job"), result,
                                    reply, must(json_array()),     leniency_of(rules, step)};
    check_result(&comparison, echoes);
    if (json_array_size(comparison.differences) && value_get(result, "parsed")) {
        scoped_json json_t *parsed = must(json_copy(value_get(result, "parsed")));
        json_object_set(parsed, "failed", value_get(result, "failed"));
        json_object_set(parsed, "figures", value_get(result, "figures"));
        json_array_clear(comparison.differences);
        comparison.recorded = parsed;
        check_result(&comparison, echoes);
    }
    if (!value_has_text(result, "status", "timeout")) {
        scoped_json json_t *old = requests_of(value_get(step, "tool_calls")), *new = requests_of(tool_calls);
        check_data(&comparison, "tool_calls", old, new);
    }
    return comparison.differences;
}
