#include "worker/gateway/run_code/plan.h"

#include <string.h>

#include "common/base/base64.h"

#define DEFAULT_TIMEOUT_S 10
#define IDLE_TIMEOUT_S 60 /* Ends the session of a gateway that has died. */
#define FILES_MAX 900
#define FETCHES_MAX 100
#define STDIN_PATH "/tmp/run_code_stdin"
#define PROGRAM "run_code_main" /* A name that the request's own files are unlikely to have. */
#define ARGV_MAX 8

/* A language is either run as a `script` of the protocol, or written to `source` for its commands. */
static const struct language {
    const char *name, *script, *source, *compile[ARGV_MAX], *run[ARGV_MAX];
} languages[] = {
    {.name = "python", .script = "python"},
    {.name = "bash", .script = "bash"},
    {.name = "nodejs", .script = "javascript"},
    {.name = "R", .script = "r"},
    {.name = "pytest", .source = PROGRAM ".py", .run = {"pytest", PROGRAM ".py"}},
    {.name = "perl", .source = PROGRAM ".pl", .run = {"perl", PROGRAM ".pl"}},
    {.name = "c",
     .source = PROGRAM ".c",
     .compile = {"gcc", "-pthread", (PROGRAM ".c"), "-o", PROGRAM, "-lm"},
     .run = {"./" PROGRAM}},
    {.name = "cpp",
     .source = PROGRAM ".cpp",
     .compile = {"g++", "-std=c++17", "-pthread", (PROGRAM ".cpp"), "-o", PROGRAM},
     .run = {"./" PROGRAM}},
};

static const struct language *find_language(const json_t *request, struct error *err) {
    scoped_buffer struct buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(languages); i++) {
        if (value_has_text(request, "language", languages[i].name))
            return &languages[i];
        buffer_printf(&names, "%s%s", i ? ", " : "", languages[i].name);
    }
    error_set(err, ERROR_INVALID, "language: must be one of %s", names.data);
    return NULL;
}

static int check_fields(const json_t *request, struct error *err) {
    static const char *const timeouts[] = {"compile_timeout", "run_timeout"};
    const json_t *input = value_get(request, "stdin"), *memory = value_get(request, "memory_limit_MB");
    const json_t *files = value_get(request, "files"), *fetches = value_get(request, "fetch_files");
    if (!value_get_text(request, "code"))
        return error_set(err, ERROR_INVALID, "code: must be text");
    if (input && !value_is_text(input))
        return error_set(err, ERROR_INVALID, "stdin: must be text");
    if (memory && !json_is_integer(memory))
        return error_set(err, ERROR_INVALID, "memory_limit_MB: must be a whole number");
    if (files && (!json_is_object(files) || json_object_size(files) > FILES_MAX))
        return error_set(err, ERROR_INVALID, "files: must map at most %d paths to base64", FILES_MAX);
    bool are_paths = !fetches || (json_is_array(fetches) && json_array_size(fetches) <= FETCHES_MAX);
    for (size_t i = 0; i < json_array_size(fetches); i++)
        are_paths &= value_is_text(json_array_get(fetches, i));
    if (!are_paths)
        return error_set(err, ERROR_INVALID, "fetch_files: must be a list of at most %d paths", FETCHES_MAX);
    for (size_t i = 0; i < COUNT_OF(timeouts); i++)
        if (value_get(request, timeouts[i]) && json_number_value(value_get(request, timeouts[i])) <= 0)
            return error_set(err, ERROR_INVALID, "%s: must be a number of seconds above 0", timeouts[i]);
    return 0;
}

static void add_file(json_t *files, const char *path, const char *bytes, size_t len) {
    json_array_append_new(files, value_pack("{soso}", "path", value_text(path, strlen(path)), "data",
                                            value_binary(bytes ? bytes : "", len)));
}

static void add_text_file(json_t *files, const char *path, const json_t *text) {
    add_file(files, path, json_string_value(text), json_string_length(text));
}

static int add_given_files(json_t *files, json_t *given, struct error *err) {
    const char *path;
    json_t *content;
    json_object_foreach (given, path, content) {
        scoped_buffer struct buffer bytes = {0};
        if (json_is_null(content))
            continue;
        if (!value_is_text(content) || !base64_decode(&bytes, json_string_value(content), json_string_length(content)))
            return error_set(err, ERROR_INVALID, "files: the content of \"%.200s\" must be base64", path);
        add_file(files, path, bytes.data, bytes.len);
    }
    return 0;
}

static json_t *make_command(const char *const *words) {
    json_t *argv = must(json_array());
    for (; *words; words++)
        json_array_append_new(argv, json_string(*words));
    return value_pack("{ssso}", "op", "command", "argv", argv);
}

/* Takes the job, and returns it. Files come back only when they are asked for, by a job of their own. */
static json_t *limit(json_t *job, json_t *timeout) {
    json_object_set_new(job, "timeout_s", timeout ? json_incref(timeout) : json_integer(DEFAULT_TIMEOUT_S));
    json_object_set_new(job, "collect", json_array());
    return job;
}

/* Later jobs get `continues`, so they fail if the session is lost. Otherwise the loss would look like a program that
 * wrote no file. */
static void join_session(json_t *job, const json_t *first, const char *session) {
    json_object_set_new(job, "session", json_string(session));
    if (job != first)
        json_object_set_new(job, "continues", json_true());
}

int run_plan_make(struct run_plan *plan, const json_t *request, const char *session, struct error *err) {
    *plan = (struct run_plan){.reads = must(json_array())};
    const struct language *language = find_language(request, err);
    scoped_json json_t *files = must(json_array());
    if (!language || check_fields(request, err) < 0 || add_given_files(files, value_get(request, "files"), err) < 0)
        return -1;

    json_t *code = value_get(request, "code"), *input = value_get(request, "stdin");
    if (language->source)
        add_text_file(files, language->source, code);
    if (*language->compile)
        plan->compile = limit(make_command(language->compile), value_get(request, "compile_timeout"));
    plan->run = limit(language->script ? value_pack("{sOsssb}", "code", code, "language", language->script, "script", 1)
                                       : make_command(language->run),
                      value_get(request, "run_timeout"));
    /* If there is a compile job, stdin goes with it as a file, so that the gateway need not keep it for the run job. */
    if (input && (plan->compile || json_string_length(input) > RUN_CODE_INLINE_BYTES)) {
        add_text_file(files, STDIN_PATH, input);
        json_object_set_new(plan->run, "stdin_path", json_string(STDIN_PATH));
    } else if (input) {
        json_object_set(plan->run, "stdin", input);
    }

    json_t *first = plan->compile ? plan->compile : plan->run, *path;
    scoped_json json_t *sandbox = must(json_object());
    size_t i;
    json_array_foreach (value_get(request, "fetch_files"), i, path) {
        json_array_append_new(plan->reads, value_pack("{sssO}", "op", "read_file", "path", path));
        join_session(json_array_get(plan->reads, i), first, session);
    }
    plan->has_session = plan->compile || json_array_size(plan->reads);
    if (plan->has_session) {
        join_session(first, first, session);
        join_session(plan->run, first, session);
        json_object_set_new(sandbox, "idle_timeout_s", json_integer(IDLE_TIMEOUT_S));
    }
    if (value_get_int(request, "memory_limit_MB", 0) > 0)
        json_object_set(sandbox, "memory_mb", value_get(request, "memory_limit_MB"));
    if (json_object_size(sandbox))
        json_object_set(first, "sandbox", sandbox);
    if (json_array_size(files))
        json_object_set(first, "files", files);
    return 0;
}

void run_plan_clear(struct run_plan *plan) {
    json_decref(plan->compile);
    json_decref(plan->run);
    json_decref(plan->reads);
    *plan = (struct run_plan){0};
}
