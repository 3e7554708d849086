/* Creates an E2B sandbox in steps: ask the API for it, check its size and network against the options, upload the
 * guest, and start the guest. A sandbox that fails a later step is killed, because it costs money. */
#include <string.h>

#include "common/base/backoff.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/sandbox/e2b/e2b.h"
#include "worker/sandbox/proof.h"
#include "worker/sandbox/writable.h"

/* The timeout until a link extends it. It is short, because a sandbox that no worker knows of is paid for that long. */
#define FIRST_TIMEOUT_S 60
#define MAX_ATTEMPTS 4
#define MAX_BACKOFF_MS 2000

/* Uploads carry no file mode, so the script sets it. It prints a line once the guest listens; after that, a guest that
 * does not listen has exited. The sandbox is a whole machine, so the OOM kills in /proc/vmstat are all its own. */
#define START_SCRIPT                                                                                                   \
    "chmod 755 \"$0\" || exit\n"                                                                                       \
    "(\"$0\" attach \"$1\" \"$2\" >/dev/null 2>&1 && echo listening) &\n"                                              \
    "exec \"$0\" serve \"$@\" --oom-fd 9 9</proc/vmstat"
/* A template that keeps files of its own in /mnt/data is left as it is. */
#define LINK_DATA_SCRIPT "{ mkdir -p /mnt; rmdir /mnt/data; ln -sT /workspace /mnt/data; } 2>/dev/null\n"

struct creation {
    struct e2b_site *e2b;
    const struct sandbox_spec *spec;
    json_t *labels;
    bool old_route;
    unsigned failures;
    struct sandbox_ref ref; /* With a handle, there is a sandbox to kill on failure. */
    struct e2b_envd envd;
    int64_t memory_mb, cpus; /* The template's. */
    char template_id[128];
    struct e2b_process *guest;
    struct error err;
    created_fn *created;
    void *arg;
};

static void finish(struct creation *creation, const struct error *err) {
    creation->created(creation->arg, err ? NULL : &creation->ref, err);
    json_decref(creation->labels);
    free(creation);
}

static void on_killed(void *arg, const struct error *err) {
    struct creation *creation = arg;
    if (err)
        e2b_kill_stray(creation->e2b, creation->labels);
    finish(creation, &creation->err);
}

static void fail(struct creation *creation, const struct error *err, const char *step) {
    creation->err = *err;
    if (err->kind == ERROR_GONE)
        creation->err.kind = ERROR_TRANSIENT;
    if (step)
        error_wrap(&creation->err, "%s", step);
    if (creation->ref.handle[0])
        e2b_kill(creation->e2b, creation->ref.handle, on_killed, creation);
    else
        finish(creation, &creation->err);
}

/* Whether `again` will run. */
static bool retry(struct creation *creation, const struct error *err, done_fn *again) {
    struct backend_context *context = creation->e2b->site.context;
    if (err->kind != ERROR_TRANSIENT || context->closing || ++creation->failures >= MAX_ATTEMPTS)
        return false;
    backend_after(context, backoff_ms(creation->failures - 1, MAX_BACKOFF_MS), again, creation);
    return true;
}

static void start_guest(void *arg, const struct error *err);

static void on_guest_listening(void *arg, const char *bytes, size_t len) {
    struct creation *creation = arg;
    e2b_process_detach(creation->guest);
    finish(creation, NULL);
}

/* Starting twice is safe: the second guest cannot take the socket, and the first is heard listening. */
static void on_guest_ended(void *arg, int64_t exit_code, const struct error *why) {
    struct creation *creation = arg;
    struct error err = *why;
    e2b_process_detach(creation->guest);
    if (exit_code > 0) {
        err.kind = ERROR_INVALID;
        fail(creation, &err, "sandbox.image: the guest cannot run in this template");
    } else if (!retry(creation, &err, start_guest)) {
        fail(creation, &err, "start the guest");
    }
}

static json_t *shell_arguments(const struct creation *creation) {
    bool writable = value_get_flag(creation->spec->options, "writable");
    json_t *arguments = value_pack("[ss s so so so]", "-c", writable ? START_SCRIPT : LINK_DATA_SCRIPT START_SCRIPT,
                                   E2B_GUEST_PATH, "--socket", json_sprintf(E2B_SOCKET_FORMAT, creation->ref.id),
                                   "--memory-mb", json_sprintf("%lld", (long long)creation->memory_mb), "--cpus",
                                   json_sprintf("%lld", (long long)creation->cpus));
    scoped_json json_t *mode = writable
                                   ? writable_guest_arguments(&(struct image_defaults){.id = creation->template_id})
                                   : value_pack("[sss]", "--user", "user", "--own-tmp");
    json_array_extend(arguments, mode);
    return arguments;
}

static json_t *guest_variables(const struct sandbox_spec *spec) {
    const char *user = value_get_flag(spec->options, "writable") ? "root" : "user";
    json_t *variables = value_pack("{ssss}", "USER", user, "LOGNAME", user);
    scoped_text char *proof = proof_variable(spec);
    if (proof)
        json_object_setn_new(variables, proof, strcspn(proof, "="), json_string(strchr(proof, '=') + 1));
    return variables;
}

static void start_guest(void *arg, const struct error *err) {
    static const struct e2b_process_hooks hooks = {.output = on_guest_listening, .ended = on_guest_ended};
    struct creation *creation = arg;
    if (err) {
        fail(creation, err, NULL);
        return;
    }
    scoped_json json_t *start =
        value_pack("{s{sssososs}sb}", "process", "cmd", "/bin/sh", "args", shell_arguments(creation), "envs",
                   guest_variables(creation->spec), "cwd", "/", "stdin", false);
    creation->guest = e2b_process_start(creation->e2b, &creation->envd, start, &hooks, creation);
}

static void on_uploaded(void *arg, const struct e2b_answer *answer, const struct error *err) {
    if (err)
        fail(arg, err, "upload the guest");
    else
        start_guest(arg, NULL);
}

/* As a form, which every version of envd takes. */
static void upload_guest(struct creation *creation) {
    char boundary[33];
    size_t len;
    const char *guest = backend_guest(&len);
    random_hex(boundary, sizeof boundary - 1);
    scoped_text char *type = text_format("multipart/form-data; boundary=%s", boundary);
    scoped_buffer struct buffer form = {0};
    buffer_printf(&form, "--%s\r\nContent-Disposition: form-data; name=\"file\"; filename=\"guest\"\r\n\r\n", boundary);
    buffer_append(&form, guest, len);
    buffer_printf(&form, "\r\n--%s--\r\n", boundary);
    struct e2b_request request = {
        .envd = &creation->envd,
        .method = "POST",
        .path = "/files?username=root&path=" E2B_GUEST_PATH,
        .raw = &form,
        .content_type = type,
    };
    e2b_send(creation->e2b, &request, on_uploaded, creation);
}

static int check_size(const struct sandbox_spec *spec, const char *option, int64_t real, struct error *err) {
    const json_t *stated = value_get(spec->stated, option);
    if (!stated || json_number_value(stated) == (double)real)
        return 0;
    return error_set(err, ERROR_INVALID, "sandbox.%s: on E2B the template sets it, and %s has %lld, not %g", option,
                     value_get_text(spec->options, "image"), (long long)real, json_number_value(stated));
}

static void on_described(void *arg, const struct e2b_answer *answer, const struct error *failure) {
    struct creation *creation = arg;
    const struct sandbox_spec *spec = creation->spec;
    int64_t memory_mb = value_get_int(answer->json, "memoryMB", 0), cpus = value_get_int(answer->json, "cpuCount", 0);
    struct error err;
    if (failure) {
        fail(creation, failure, "describe the new sandbox");
    } else if (check_size(spec, "memory_mb", memory_mb, &err) < 0 || check_size(spec, "cpus", cpus, &err) < 0) {
        fail(creation, &err, NULL);
    } else if (value_get_flag(answer->json, "allowInternetAccess") && !value_get_flag(spec->options, "network")) {
        error_set(&err, ERROR_SYSTEM, "E2B gave the sandbox the internet access that it was asked to withhold");
        fail(creation, &err, NULL);
    } else {
        log_info("e2b_sandbox", "{sssssssIsI}", "sandbox", creation->ref.id, "e2b_id", creation->ref.handle, "template",
                 value_get_text(spec->options, "image"), "memory_mb", (json_int_t)memory_mb, "cpus", (json_int_t)cpus);
        creation->memory_mb = memory_mb;
        creation->cpus = cpus;
        const char *template_id = value_get_text(answer->json, "templateID");
        (void)snprintf(creation->template_id, sizeof creation->template_id, "%s", template_id ? template_id : "");
        upload_guest(creation);
    }
}

static int64_t stated_idle_ms(const struct creation *creation) {
    return (int64_t)(json_number_value(value_get(creation->spec->stated, "idle_timeout_s")) * 1000);
}

static void on_idle_time_granted(void *arg, const json_t *sandbox, int64_t left_ms, const struct error *failure) {
    struct creation *creation = arg;
    struct error err;
    if (!failure && left_ms + E2B_CLOCK_SLACK_MS < stated_idle_ms(creation)) {
        error_set(&err, ERROR_INVALID, "sandbox.idle_timeout_s: this E2B plan ends a sandbox after about %lld s",
                  (long long)(left_ms + 30000) / 60000 * 60);
        fail(creation, &err, NULL);
    } else {
        on_described(creation, &(struct e2b_answer){.json = (json_t *)sandbox}, failure);
    }
}

static void inspect(struct creation *creation, const json_t *sandbox) {
    struct error err;
    snprintf(creation->ref.handle, sizeof creation->ref.handle, "%s", value_get_text(sandbox, "sandboxID"));
    creation->e2b->old_create = creation->old_route;
    creation->failures = 0;
    if (e2b_envd_read(&creation->envd, creation->e2b, sandbox, &err) < 0)
        fail(creation, &err, NULL);
    else if (stated_idle_ms(creation) > (int64_t)FIRST_TIMEOUT_S * 1000)
        /* Only an attempt to extend the sandbox reveals the time limit of the account's plan. */
        e2b_extend(creation->e2b, creation->ref.handle, stated_idle_ms(creation), on_idle_time_granted, creation);
    else
        e2b_describe(creation->e2b, creation->ref.handle, false, on_described, creation);
}

static void ask_for_sandbox(void *arg, const struct error *err);

static void on_refused(struct creation *creation, int status, const struct error *failure) {
    struct error err = *failure;
    bool may_lack_route = status == 400 || status == 404 || status == 405;
    bool names_template = strstr(err.message, "template");
    if (may_lack_route && !creation->old_route && !names_template) {
        creation->old_route = true;
        ask_for_sandbox(creation, NULL);
        return;
    }
    /* A 403 may also mean that the whole team is blocked, which is not the job's doing. */
    bool bad_template = status == 400 || err.kind == ERROR_GONE || (status == 403 && names_template);
    if (bad_template)
        err.kind = ERROR_INVALID;
    fail(creation, &err, bad_template ? "sandbox.image: E2B cannot start this template" : "create a sandbox");
}

static void on_created(void *arg, const struct e2b_answer *answer, const struct error *failure) {
    struct creation *creation = arg;
    struct error err;
    if (!failure && e2b_handle_is_valid(value_get_text(answer->json, "sandboxID"))) {
        inspect(creation, answer->json);
        return;
    }
    if (failure && answer->status >= 300 && answer->status < 500) {
        on_refused(creation, answer->status, failure);
        return;
    }
    if (failure)
        err = *failure;
    else
        error_set(&err, ERROR_TRANSIENT, "the API's answer has no sandboxID");
    e2b_kill_stray(creation->e2b, creation->labels);
    if (!retry(creation, &err, ask_for_sandbox))
        fail(creation, &err, "create a sandbox");
}

/* Each attempt has a label of its own, so that the search for an earlier attempt's stray cannot kill a later one's
 * sandbox. */
static void ask_for_sandbox(void *arg, const struct error *err) {
    struct creation *creation = arg;
    const json_t *options = creation->spec->options;
    if (err) {
        fail(creation, err, NULL);
        return;
    }
    char attempt[17];
    random_hex(attempt, sizeof attempt - 1);
    json_object_set_new(creation->labels, E2B_LABEL_ATTEMPT, json_string(attempt));
    scoped_json json_t *body = value_pack("{sssisOsbs{sb}}", "templateID", value_get_text(options, "image"), "timeout",
                                          FIRST_TIMEOUT_S, "metadata", creation->labels, "allow_internet_access",
                                          value_get_flag(options, "network"), "network", "allowPublicTraffic", false);
    if (creation->old_route)
        json_object_set_new(body, "secure", json_true());
    struct e2b_request request = {.method = "POST",
                                  .path = creation->old_route ? "/sandboxes" : "/v2/sandboxes",
                                  .json = body,
                                  .at_most_once = true};
    e2b_send(creation->e2b, &request, on_created, creation);
}

void e2b_create(struct site *site, const struct sandbox_spec *spec, created_fn *created, void *arg) {
    struct e2b_site *e2b = (struct e2b_site *)site;
    struct creation *creation = memory_zeroed(sizeof *creation);
    *creation = (struct creation){
        .e2b = e2b,
        .spec = spec,
        .labels = value_pack("{ssssss}", E2B_LABEL_ID, spec->id, E2B_LABEL_FLEET, spec->fleet, E2B_LABEL_NAMESPACE,
                             spec->namespace),
        .old_route = e2b->old_create,
        .ref = backend_ref(site, spec->id),
        .created = created,
        .arg = arg,
    };
    ask_for_sandbox(creation, NULL);
}
