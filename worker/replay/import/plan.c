#include "worker/replay/import/plan.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

#include "common/wire/codec.h"
#include "common/wire/digest.h"
#include "worker/replay/import/import.h"
#include "worker/replay/slice.h"

#define CHUNK_BYTES 65536U
#define CONTINUATIONS_MAX 1000 /* Of one run. */

struct reading {
    struct plan *plan;
    const struct plan_options *options;
    struct import_hooks hooks;
    json_t *found;         /* Those of options->only that have been seen. */
    json_t *continuations; /* The identity of each file that was read as part of another's run. */
};

static void on_problem(void *arg, const char *file, int64_t line, const char *message) {
    struct reading *reading = arg;
    scoped_text char *text =
        line ? text_format("%s:%lld: %s", file, (long long)line, message) : text_format("%s: %s", file, message);
    scoped_buffer struct buffer printable = {0};
    slice_append_printable(&printable, slice_of(text));
    reading->options->say("%s", printable.data);
    if (reading->plan->problem_count++ < PLAN_MAX_PROBLEMS)
        json_array_append_new(reading->plan->problems, value_pack("{soso*so}", "file", value_text(file, strlen(file)),
                                                                  "line", line ? json_integer(line) : NULL, "message",
                                                                  value_text(message, strlen(message))));
}

static void on_run(void *arg, json_t *run) {
    struct reading *reading = arg;
    struct plan *plan = reading->plan;
    const char *name = value_get_text(run, "name");
    if (reading->options->only->count) {
        if (!text_list_has(reading->options->only, name))
            return;
        json_object_set_new(reading->found, name, json_true());
    }
    const json_t *steps = value_get(run, "steps");
    for (size_t i = 0; i < json_array_size(steps); i++)
        plan->step_count += !value_get_flag(json_array_get(steps, i), "setup");
    plan->run_count++;
    value_file_append(&plan->runs, run);
    scoped_buffer struct buffer chained = {0};
    buffer_printf(&chained, "%s", plan->digest);
    /* Leave two fields out of the digest, so that it still matches the journals of release 0.1.0, which lacked them. */
    scoped_json json_t *digested = must(json_copy(run));
    json_object_del(digested, "agent");
    json_object_del(digested, "sessionless");
    codec_encode(ENCODING_JSON, digested, &chained);
    digest_sha256_hex(plan->digest, chained.data, chained.len);
}

/* Takes fd. Returns why it could not be read to its end, or NULL. zlib passes on what is not gzip as it is. */
static const char *feed_file(struct import *import, int fd) {
    gzFile input = must(gzdopen(fd, "rb"));
    scoped_text char *chunk = memory_zeroed(CHUNK_BYTES);
    int len, code;
    while ((len = gzread(input, chunk, CHUNK_BYTES)) > 0 && import_feed(import, chunk, (size_t)len))
        continue;
    gzerror(input, &code);
    const char *failure = code == Z_OK          ? NULL
                          : code == Z_ERRNO     ? strerror(errno)
                          : code == Z_BUF_ERROR ? "the gzip data is cut short"
                                                : "the gzip data is corrupt";
    gzclose(input);
    return failure;
}

/* The same for every name of a file. NULL unless it is a regular one. */
static char *identity_of(const char *path) {
    struct stat status;
    if (stat(path, &status) < 0 || !S_ISREG(status.st_mode))
        return NULL;
    return text_format("%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
}

/* `chain` has the identities of the run's files so far. Returns why the file could not be read, or NULL. */
static const char *feed_continuation(struct reading *reading, struct import *import, const char *path, json_t *chain) {
    scoped_text char *identity = identity_of(path);
    if (!identity)
        return "a run goes on in this file, which is missing";
    if (json_object_get(chain, identity) || json_object_size(chain) > CONTINUATIONS_MAX)
        return "a run's continuations form a loop, or are more than 1,000";
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return strerror(errno);
    json_object_set_new(chain, identity, json_true());
    json_object_set_new(reading->continuations, identity, json_true());
    return feed_file(import, fd);
}

static void follow_continuations(struct reading *reading, struct import *import, const char *first) {
    scoped_text char *identity = identity_of(first);
    scoped_json json_t *chain = value_pack("{sb}", identity ? identity : "", 1);
    for (const char *path; (path = import_next_file(import));) {
        const char *failure = feed_continuation(reading, import, path, chain);
        if (failure)
            on_problem(reading, path, 0, failure);
    }
}

static void read_file(struct reading *reading, const char *path, bool tentative) {
    bool is_stdin = strcmp(path, "-") == 0;
    const char *file = is_stdin ? "stdin" : path;
    int fd = is_stdin ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        on_problem(reading, file, 0, strerror(errno));
        return;
    }
    struct import *import = import_open(file, tentative, &reading->hooks);
    const char *failure = feed_file(import, fd);
    if (!is_stdin)
        follow_continuations(reading, import, path);
    if (!import_close(import) && tentative) {
        scoped_buffer struct buffer printable = {0};
        slice_append_printable(&printable, slice_of(file));
        reading->options->say("%s: left out, since neither its name nor its content is that of a run", printable.data);
    } else if (failure) {
        on_problem(reading, file, 0, failure);
    }
}

static bool is_named_like_json(const char *name) {
    struct slice text = slice_of(name);
    text.len -= slice_ends(text, ".gz") ? strlen(".gz") : 0;
    return slice_ends(text, ".json") || slice_ends(text, ".jsonl") || slice_ends(text, ".ndjson") ||
           slice_ends(text, ".ipynb");
}

static int by_name(const FTSENT **a, const FTSENT **b) {
    return strverscmp((*a)->fts_name, (*b)->fts_name);
}

/* Hidden entries, such as .ipynb_checkpoints, are left out. */
static void read_folder(struct reading *reading, char *path) {
    FTS *walk = must(fts_open((char *[]){path, NULL}, FTS_LOGICAL | FTS_NOCHDIR, by_name));
    bool any = false;
    for (FTSENT *entry; (entry = fts_read(walk));) {
        if (entry->fts_level && *entry->fts_name == '.') {
            fts_set(walk, entry, FTS_SKIP);
        } else if (entry->fts_info == FTS_F) {
            read_file(reading, entry->fts_path, !is_named_like_json(entry->fts_name));
            any = true;
        } else if (entry->fts_info == FTS_DNR || entry->fts_info == FTS_NS || entry->fts_info == FTS_SLNONE) {
            on_problem(reading, entry->fts_path, 0, strerror(entry->fts_errno ? entry->fts_errno : ENOENT));
        }
    }
    fts_close(walk);
    if (!any)
        on_problem(reading, path, 0, "the folder holds no files");
}

/* A continuation may have been read by itself too, before or after the file that names it. */
static int drop_continuations(struct reading *reading, struct error *err) {
    struct plan *plan = reading->plan;
    struct value_file all = plan->runs;
    int status = value_file_open(&plan->runs, err);
    plan->run_count = plan->step_count = 0;
    *plan->digest = 0;
    int64_t offset = 0;
    for (json_t *run; status == 0 && (run = value_file_read(&all, &offset)); json_decref(run)) {
        scoped_text char *identity = identity_of(value_get_text(run, "file"));
        if (!identity || !json_object_get(reading->continuations, identity))
            on_run(reading, run);
    }
    status = status < 0 ? -1 : value_file_check(&all, err);
    value_file_close(&all);
    return status;
}

int plan_read(struct plan *plan, const struct plan_options *options, struct error *err) {
    *plan = (struct plan){.problems = must(json_array())};
    for (size_t i = 0; i < options->tools->count; i++)
        if (import_check_tool(options->tools->items[i], err) < 0)
            return -1;
    if (value_file_open(&plan->runs, err) < 0)
        return -1;
    scoped_json json_t *found = must(json_object());
    scoped_json json_t *continuations = must(json_object());
    struct reading reading = {
        plan, options, {on_run, on_problem, &reading, options->tools, &import_usual_limits}, found, continuations};
    for (size_t i = 0; i < options->paths->count; i++) {
        char *path = options->paths->items[i];
        struct stat status;
        if (strcmp(path, "-") != 0 && stat(path, &status) == 0 && S_ISDIR(status.st_mode))
            read_folder(&reading, path);
        else
            read_file(&reading, path, false);
    }
    if (json_object_size(continuations) && drop_continuations(&reading, err) < 0)
        return -1;
    for (size_t i = 0; i < options->only->count; i++)
        if (!json_object_get(found, options->only->items[i]))
            on_problem(&reading, options->only->items[i], 0, "--run: no run has this name");
    return value_file_check(&plan->runs, err);
}

void plan_close(struct plan *plan) {
    value_file_close(&plan->runs);
    json_decref(plan->problems);
}
