/* What a backend needs, piece by piece, and then a real sandbox. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/policy.h"
#include "worker/cli/answer.h"
#include "worker/cli/doctor/doctor.h"
#include "worker/sandbox/bwrap/start.h"
#include "worker/sandbox/docker/docker.h"
#include "worker/sandbox/link.h"
#include "worker/sandbox/sites.h"

#define CELL_TIMEOUT_MS 15000
#define RESULT_TIMEOUT_MS (CELL_TIMEOUT_MS + 45000)
#define TRIAL_IDLE_S 30.0 /* So that it soon ends itself if the doctor is stopped. */

struct trial {
    struct doctor *doctor;
    struct sandboxes *sandboxes;
    json_t *options;
    const char *image;
    struct answer answer;
    struct sandbox_ref ref;
    struct backend_wait *deadline;
};

static json_t *await(struct trial *trial, struct error *err) {
    return answer_await(&trial->answer, trial->doctor->loop, err);
}

static void on_docker_answer(void *answer, const struct docker_answer *reply, const struct error *err) {
    bool absent = err && reply->status == 404;
    answer_value(answer, reply->json && !absent ? reply->json : json_null(), absent ? NULL : err);
}

static void check_engine_limits(struct doctor *doctor, const json_t *info) {
    static const char *const limits[][2] = {
        {"MemoryLimit", "memory_mb"}, {"CpuCfsQuota", "cpus"}, {"PidsLimit", "max_processes"}};
    scoped_buffer struct buffer lacking = {0};
    for (size_t i = 0; i < COUNT_OF(limits); i++)
        if (!value_get_flag(info, limits[i][0]))
            buffer_printf(&lacking, "%s%s", lacking.len ? ", " : "", limits[i][1]);
    if (lacking.len)
        doctor_report(
            doctor, "docker.cgroups", VERDICT_WARN,
            "enable the memory, cpu and pids controllers on the engine's machine; if it is rootless, delegate them",
            "the engine cannot enforce %s", lacking.data);
    else
        doctor_report(doctor, "docker.cgroups", VERDICT_OK, NULL, "the engine limits memory, CPU and processes");
}

static bool check_engine(struct trial *trial, struct docker_site *docker) {
    struct doctor *doctor = trial->doctor;
    struct error err;
    docker_send(docker, &(struct docker_request){.path = "/info"}, on_docker_answer, &trial->answer);
    scoped_json json_t *info = await(trial, &err);
    if (!info) {
        doctor_report(doctor, "docker.engine", VERDICT_FAIL,
                      "start Docker, set DOCKER_HOST, or join the group that owns its socket; or use --backend bwrap",
                      "%s", err.message);
        return false;
    }
    doctor_report(doctor, "docker.engine", VERDICT_OK, NULL, "%s speaks API %s", docker->endpoint.name,
                  docker->version);
    check_engine_limits(doctor, info);
    docker_find_image(docker, trial->image, false, on_docker_answer, &trial->answer);
    scoped_json json_t *image = await(trial, &err);
    scoped_text char *pull = text_format("docker pull %s, and check again", trial->image);
    if (!image)
        doctor_report(doctor, "docker.image", VERDICT_FAIL, "correct --image", "%s", err.message);
    else if (json_is_null(image))
        doctor_report(doctor, "docker.image", VERDICT_WARN, pull, "the engine lacks %s; a worker would try to pull it",
                      trial->image);
    else
        doctor_report(doctor, "docker.image", VERDICT_OK, NULL, "the engine has %s", trial->image);
    return json_is_object(image);
}

static bool check_docker(struct trial *trial) {
    struct error err;
    /* sandboxes_open() has read the same variables. */
    struct site *site = must(docker_backend.open(sandboxes_context(trial->sandboxes), NULL, &err));
    bool ready = check_engine(trial, (struct docker_site *)site);
    docker_backend.close(site);
    return ready;
}

static void check_cgroups(struct doctor *doctor, const struct cgroup_parent *parent) {
    bool rlimits = !parent->folders[CONTROLLER_MEMORY] || !parent->folders[CONTROLLER_PIDS];
    if (rlimits || !parent->folders[CONTROLLER_CPU])
        doctor_report(doctor, "bwrap.cgroups", VERDICT_WARN,
                      "run the worker in a cgroup that it may write to, as systemd's Delegate=yes gives", "%s",
                      rlimits ? "it may make no cgroups: memory is limited only for each process"
                              : "cpus cannot be enforced");
    else
        doctor_report(doctor, "bwrap.cgroups", VERDICT_OK, NULL, "version %d limits memory, CPU and processes",
                      parent->version);
}

/* The host's own files first, which tells a fault of the machine from one of the image. */
static bool check_bwrap(struct trial *trial) {
    struct doctor *doctor = trial->doctor;
    struct settings plain = *doctor->settings;
    plain.backend = "bwrap";
    plain.image = DEFAULT_IMAGE;
    scoped_json json_t *on_host = policy_options(&plain, NULL);
    __attribute__((cleanup(bwrap_machine_free))) struct bwrap_machine machine = {0}, with_image = {0};
    struct error err;
    if (bwrap_machine_find(&machine, value_get_text(on_host, "image"), &err) < 0) {
        doctor_report(doctor, "bwrap.namespaces", VERDICT_FAIL,
                      machine.program
                          ? "sysctl user.max_user_namespaces must be over 0, and AppArmor and any container's "
                            "seccomp profile must allow user namespaces; or use --backend docker"
                          : "install the package bubblewrap",
                      "%s", err.message);
        return false;
    }
    doctor_report(doctor, "bwrap.namespaces", VERDICT_OK, NULL, "%s makes user namespaces", machine.program);
    check_cgroups(doctor, &machine.cgroups);
    bool usable = bwrap_machine_find(&with_image, trial->image, &err) == 0;
    doctor_report(doctor, "bwrap.image", usable ? VERDICT_OK : VERDICT_FAIL,
                  usable ? NULL : "set --image to a readable root directory, or leave it out for the host's /usr", "%s",
                  usable ? trial->image : err.message);
    return usable;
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
                                  &(struct link_hello){.epoch = 1, .options = trial->options}, &hooks, &trial->answer);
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
    char id[32] = "sandfleet-doctor-";
    random_hex(id + strlen(id), 12);
    struct sandbox_spec spec = {id, "doctor", trial->doctor->settings->namespaces.items[0], trial->options, NULL};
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

void doctor_check_backend(struct doctor *doctor, const char *backend) {
    static const struct {
        const char *name, *remedy;
        bool (*check)(struct trial *trial);
    } kinds[] = {
        {"docker", "check DOCKER_*, --docker-runtime, --nested-bwrap and the limits; the engine's log says more",
         check_docker},
        {"bwrap", "set --run-dir to a short path that only this user may write to, and check the limits", check_bwrap},
        {"e2b", "check E2B_API_KEY, and that --image names a template of that account", NULL},
    };
    size_t kind = 0;
    while (kind < COUNT_OF(kinds) - 1 && strcmp(kinds[kind].name, backend) != 0)
        kind++;
    scoped_json json_t *stated = value_pack("{sssf}", "backend", backend, "idle_timeout_s", TRIAL_IDLE_S);
    scoped_json json_t *options = policy_options(doctor->settings, stated);
    struct settings alone = *doctor->settings;
    alone.backend = (char *)backend;
    alone.image = strcmp(backend, doctor->settings->backend) == 0 ? alone.image : DEFAULT_IMAGE;
    alone.allowed_backends = (struct text_list){0};
    scoped_text char *check = text_format("%s.sandbox", backend);
    struct error err;
    uv_update_time(doctor->loop);
    struct trial trial = {doctor, sandboxes_open(doctor->loop, &alone, &err), options,
                          .image = value_get_text(options, "image")};
    if (!trial.sandboxes) {
        doctor_report(doctor, check, VERDICT_FAIL, kinds[kind].remedy, "%s", err.message);
        return;
    }
    if (!kinds[kind].check || kinds[kind].check(&trial))
        check_sandbox(&trial, check, kinds[kind].remedy);
    else
        doctor_report(doctor, check, VERDICT_SKIP, NULL, "none was made, because of the above");
    sandboxes_close(trial.sandboxes);
    uv_run(doctor->loop, UV_RUN_DEFAULT); /* What is still closing has borrowed the settings. */
}
