/* The doctor's checks of one backend. It runs the backend's own checks, and then makes a real sandbox, runs a Python
 * cell in it and destroys it. Nothing here is particular to any backend. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/policy.h"
#include "worker/cli/answer.h"
#include "worker/cli/doctor/doctor.h"
#include "worker/sandbox/link.h"
#include "worker/sandbox/local/free_memory.h"
#include "worker/sandbox/proof.h"
#include "worker/sandbox/sites.h"

#define CELL_TIMEOUT_MS 15000
#define RESULT_TIMEOUT_MS (CELL_TIMEOUT_MS + 45000)
/* If free memory cannot be measured, warn when the sandboxes' limits exceed this multiple of the machine's memory. */
#define MAX_OVERCOMMIT 2
#define TRIAL_IDLE_S 30.0 /* Short, so that the trial sandbox soon exits if the doctor is killed. */

struct trial {
    struct doctor *doctor;
    struct sandboxes *sandboxes;
    json_t *options;
    struct answer answer;
    struct sandbox_ref ref;
    char secret[33];
    struct backend_wait *deadline;
};

static json_t *await(struct trial *trial, struct error *err) {
    return answer_await(&trial->answer, trial->doctor->loop, err);
}

static void on_created(void *arg, const struct sandbox_ref *ref, const struct error *err) {
    struct trial *trial = arg;
    if (!err)
        trial->ref = *ref;
    answer_done(&trial->answer, err);
}

static void on_ready(void *answer) {
    answer_done(answer, NULL);
}

static void on_frame(void *answer, json_t *frame) {
    if (value_has_text(frame, "type", "result"))
        answer_value(answer, frame, NULL);
}

static void on_late(void *arg, const struct error *closing) {
    struct trial *trial = arg;
    trial->deadline = NULL;
    answer_done(&trial->answer, &(struct error){ERROR_TRANSIENT, "the sandbox gave no result"});
}

static json_t *run_cell(struct trial *trial, struct error *err) {
    static const struct link_hooks hooks = {.ready = on_ready, .broken = answer_done};
    struct link *link = link_open(trial->sandboxes, &trial->ref,
                                  &(struct link_hello){.epoch = 1, .options = trial->options, .secret = trial->secret},
                                  &hooks, &trial->answer);
    scoped_json json_t *frame =
        value_pack("{sssisisssis{ssssssss}}", "type", "run", "count", 1, "epoch", 1, "id", "doctor", "timeout_ms",
                   CELL_TIMEOUT_MS, "job", "id", "doctor", "op", "execute", "language", "python", "code", "6 * 7");
    link_listen(link, on_frame, &trial->answer);
    json_t *result = NULL;
    if (await(trial, err) && link_send(link, frame, err) == 0) {
        trial->deadline = backend_after(sandboxes_context(trial->sandboxes), RESULT_TIMEOUT_MS, on_late, trial);
        result = await(trial, err);
        backend_wait_cancel(trial->deadline);
    }
    link_close(link);
    return result;
}

static json_t *try_sandbox(struct trial *trial, struct error *err) {
    sandboxes_prepare(trial->sandboxes, answer_done, &trial->answer);
    if (!await(trial, err))
        return NULL;
    char id[sizeof trial->ref.id] = "sandfleet-doctor-";
    random_hex(id + strlen(id), 12);
    proof_mark_id(id, sizeof id, trial->doctor->settings, trial->options);
    random_hex(trial->secret, sizeof trial->secret - 1);
    struct sandbox_spec spec = {.id = id,
                                .fleet = "doctor",
                                .namespace = trial->doctor->settings->namespaces.items[0],
                                .options = trial->options,
                                .secret = trial->secret};
    sandboxes_create(trial->sandboxes, &spec, on_created, trial);
    if (!await(trial, err))
        return NULL;
    scoped_json json_t *result = run_cell(trial, err);
    struct error left;
    sandboxes_destroy(trial->sandboxes, &trial->ref, answer_done, &trial->answer);
    if (await(trial, &left) || !result)
        return json_incref(result);
    error_set(err, left.kind, "destroy %s: %s", id, left.message);
    return NULL;
}

static void check_sandbox(struct trial *trial, const char *check, const char *remedy) {
    int64_t began_ms = clock_steady_ms();
    struct error err;
    uv_update_time(trial->doctor->loop);
    scoped_json json_t *result = try_sandbox(trial, &err);
    const char *why = value_get_text(value_get(result, "error"), "message");
    if (!result)
        doctor_report(trial->doctor, check, VERDICT_FAIL, remedy, "%s", err.message);
    else if (value_get_int(result, "value", 0) == 42)
        doctor_report(trial->doctor, check, VERDICT_OK, NULL, "made one, ran Python and destroyed it in %lld ms",
                      (long long)(clock_steady_ms() - began_ms));
    else
        doctor_report(trial->doctor, check, VERDICT_WARN,
                      "unless jobs use only other languages, put python3 in the image, or raise --memory-mb",
                      "a sandbox starts, but Python does not run in it: %s", why ? why : "the result is wrong");
}

/* After the trial, from which the site has learnt the cgroup that holds its sandboxes. */
static void check_memory(struct doctor *doctor, const struct site *site) {
    const struct settings *settings = doctor->settings;
    scoped_text char *check = text_format("%s.memory", site->backend->name);
    long long free_mb = site->local ? free_memory_mb(PROC_FOLDER, site->cgroup) : -1, total_mb = site->total_mb;
    long long limits_mb = settings->max_sandboxes * settings->defaults.memory_mb;
    if (free_mb >= settings->memory_headroom_mb)
        doctor_report(doctor, check, VERDICT_OK, NULL, "sandboxes could use %lld MB more", free_mb);
    else if (free_mb >= 0)
        doctor_report(doctor, check, VERDICT_WARN,
                      "free some memory, raise the limit of the cgroup around the sandboxes, or lower "
                      "--memory-headroom-mb",
                      "sandboxes could use %lld MB more, which is under the headroom of %lld MB", free_mb,
                      (long long)settings->memory_headroom_mb);
    else if (total_mb && !settings->total_memory_mb && limits_mb > MAX_OVERCOMMIT * total_mb)
        doctor_report(doctor, check, VERDICT_WARN, "set --total-memory-mb, or lower --max-sandboxes or --memory-mb",
                      "free memory cannot be measured from here, and the sandboxes' limits may add up to %lld MB on a "
                      "machine of %lld MB",
                      limits_mb, total_mb);
    else if (total_mb)
        doctor_report(doctor, check, VERDICT_OK, NULL,
                      "free memory cannot be measured from here; the sandboxes' machine has %lld MB", total_mb);
}

static void on_finding(void *doctor, const char *check, enum verdict verdict, const char *remedy, const char *detail) {
    doctor_report(doctor, check, verdict, remedy, "%s", detail);
}

void doctor_check_backend(struct doctor *doctor, const char *name) {
    const struct backend *backend = sandboxes_backend(name);
    scoped_json json_t *stated = value_pack("{sssf}", "backend", name, "idle_timeout_s", TRIAL_IDLE_S);
    scoped_json json_t *options = policy_options(doctor->settings, stated);
    const char *image = value_get_text(options, "image");
    struct settings alone = *doctor->settings;
    alone.backend = (char *)name;
    alone.image = (char *)image;
    alone.allowed_backends = (struct text_list){0};
    scoped_text char *check = text_format("%s.sandbox", name);
    struct error err;
    uv_update_time(doctor->loop);
    struct trial trial = {
        .doctor = doctor, .sandboxes = sandboxes_open(doctor->loop, &alone, &err), .options = options};
    if (!trial.sandboxes) {
        doctor_report(doctor, check, VERDICT_FAIL, backend->remedy, "%s", err.message);
        return;
    }
    struct findings findings = {on_finding, doctor};
    struct site *site = sandboxes_own_site(trial.sandboxes, name);
    if (!backend->check || backend->check(site, image, &findings))
        check_sandbox(&trial, check, backend->remedy);
    else
        doctor_report(doctor, check, VERDICT_SKIP, NULL, "none was made, because of the above");
    check_memory(doctor, site);
    sandboxes_close(trial.sandboxes);
    uv_run(doctor->loop, UV_RUN_DEFAULT); /* Let the closing finish here, since it still uses the settings. */
}
