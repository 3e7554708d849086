/* Questions to the engine that block until it answers, for commands that are not yet running a worker: the checks of
 * `sandfleet doctor`, and the embedded stack's test of whether Docker can be used. */
#include "common/base/memory.h"
#include "worker/sandbox/docker/docker.h"
#include "worker/sandbox/sandboxes.h"

#define READY_TIMEOUT_MS 1000

/* The first answer to a request. All zeroes is one that has not come. */
struct awaited {
    bool came;
    int status;
    json_t *json;
    struct error err; /* Its kind is 0 on success. */
};

static void on_answer(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct awaited *awaited = arg;
    if (!awaited->came)
        *awaited = (struct awaited){true, answer->status, json_incref(answer->json), err ? *err : (struct error){0}};
}

/* Returns the answer's body, which the caller owns, or NULL. */
static json_t *await(uv_loop_t *loop, struct awaited *awaited) {
    while (!awaited->came)
        uv_run(loop, UV_RUN_ONCE);
    return awaited->json;
}

static void check_engine_limits(const struct findings *findings, const json_t *info) {
    static const char *const limits[][2] = {
        {"MemoryLimit", "memory_mb"}, {"CpuCfsQuota", "cpus"}, {"PidsLimit", "max_processes"}};
    scoped_buffer struct buffer lacking = {0};
    for (size_t i = 0; i < COUNT_OF(limits); i++)
        if (!value_get_flag(info, limits[i][0]))
            buffer_printf(&lacking, "%s%s", lacking.len ? ", " : "", limits[i][1]);
    if (lacking.len)
        findings_add(
            findings, "docker.cgroups", VERDICT_WARN,
            "enable the memory, cpu and pids controllers on the engine's machine; if it is rootless, delegate them",
            "the engine cannot enforce %s", lacking.data);
    else if (json_is_false(value_get(info, "SwapLimit")))
        findings_add(findings, "docker.cgroups", VERDICT_WARN,
                     "boot the engine's machine with swapaccount=1, or give it no swap",
                     "the engine cannot limit swap, so a sandbox may use swap beyond its memory_mb");
    else
        findings_add(findings, "docker.cgroups", VERDICT_OK, NULL, "the engine limits memory, CPU and processes");
}

static bool check_engine(struct docker_site *docker, const struct findings *findings) {
    struct awaited answer = {0};
    docker_send(docker, &(struct docker_request){.path = "/info"}, on_answer, &answer);
    scoped_json json_t *info = await(docker->site.context->loop, &answer);
    if (answer.err.kind) {
        findings_add(findings, "docker.engine", VERDICT_FAIL,
                     "start Docker, set DOCKER_HOST, or join the group that owns its socket; or use --backend bwrap",
                     "%s", answer.err.message);
        return false;
    }
    findings_add(findings, "docker.engine", VERDICT_OK, NULL, "%s speaks API %s", docker->endpoint.name,
                 docker->version);
    check_engine_limits(findings, info);
    return true;
}

static bool check_image(struct docker_site *docker, const char *image, const struct findings *findings) {
    struct awaited answer = {0};
    docker_find_image(docker, image, false, on_answer, &answer);
    json_decref(await(docker->site.context->loop, &answer));
    scoped_text char *pull = text_format("docker pull %s, and check again", image);
    if (answer.status == 404)
        findings_add(findings, "docker.image", VERDICT_WARN, pull, "the engine lacks %s; a worker would try to pull it",
                     image);
    else if (answer.err.kind)
        findings_add(findings, "docker.image", VERDICT_FAIL, "correct --image", "%s", answer.err.message);
    else
        findings_add(findings, "docker.image", VERDICT_OK, NULL, "the engine has %s", image);
    return !answer.err.kind;
}

bool docker_check(struct site *site, const char *image, const struct findings *findings) {
    struct docker_site *docker = (struct docker_site *)site;
    return check_engine(docker, findings) && check_image(docker, image, findings);
}

static void on_late(void *arg, const struct error *closing) {
    on_answer(arg, &(struct docker_answer){0},
              &(struct error){ERROR_TRANSIENT, "the Docker engine did not answer within a second"});
}

bool sandboxes_docker_is_ready(const char *image, struct error *why) {
    uv_loop_t loop;
    if (uv_loop_init(&loop) < 0)
        return error_errno(why, "start an event loop") == 0;
    struct backend_context context = {.loop = &loop, .http = http_open(&loop)};
    struct site *site = docker_backend.open(&context, NULL, why);
    struct awaited answer = {0};
    if (site) {
        backend_after(&context, READY_TIMEOUT_MS, on_late, &answer);
        docker_find_image((struct docker_site *)site, image, false, on_answer, &answer);
        json_decref(await(&loop, &answer));
        *why = answer.err;
    }
    backend_fail_waits(&context);
    http_close(context.http);
    if (site)
        docker_backend.close(site);
    uv_run(&loop, UV_RUN_DEFAULT);
    uv_loop_close(&loop);
    return !why->kind;
}
