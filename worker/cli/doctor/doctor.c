#include "worker/cli/doctor/doctor.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/policy.h"
#include "worker/cli/answer.h"
#include "worker/cli/embedded.h"
#include "worker/cli/terminal.h"
#include "worker/egress/outbound.h"
#include "worker/store/store.h"

static struct doctor_flags { bool json, strict; } flags;

static const struct setting own_flags[] = {
    {"json", SETTING_FLAG, offsetof(struct doctor_flags, json), .help = "Print a JSON line for each finding"},
    {"strict", SETTING_FLAG, offsetof(struct doctor_flags, strict), .help = "Exit 1 after a warning too"},
};

void doctor_report(struct doctor *doctor, const char *check, enum verdict verdict, const char *remedy,
                   const char *format, ...) {
    static const char *const names[] = {"ok", "skip", "warn", "fail"};
    char detail[1024];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(detail, sizeof detail, format, args);
    va_end(args);
    doctor->counts[verdict]++;
    scoped_buffer struct buffer out = {0};
    if (doctor->json) {
        scoped_json json_t *finding = value_pack("{sisssssoso?}", "v", 1, "check", check, "verdict", names[verdict],
                                                 "detail", value_text(detail, strlen(detail)), "remedy",
                                                 remedy ? value_text(remedy, strlen(remedy)) : NULL);
        terminal_json(&out, finding);
    } else {
        buffer_printf(&out, "%-6s%-19s", names[verdict], check);
        terminal_line(&out, detail);
        if (remedy) {
            buffer_printf(&out, "%25s", "mend: ");
            terminal_line(&out, remedy);
        }
    }
    /* A failed write is ignored, so that the doctor goes on and cleans up what it has created. */
    command_write(STDOUT_FILENO, out.data, out.len, &(struct error){0});
}

static void on_stored(void *answer, const char *uri, const struct error *err) {
    scoped_json json_t *value = err ? NULL : value_binary(uri, strlen(uri));
    answer_value(answer, value, err);
}

static void on_loaded(void *answer, const void *bytes, size_t len, const struct error *err) {
    scoped_json json_t *value = err ? NULL : value_binary(bytes, len);
    answer_value(answer, value, err);
}

static int try_store(struct doctor *doctor, struct store *store, const char *namespace, struct error *err) {
    char sample[33];
    random_hex(sample, sizeof sample - 1);
    struct answer answer = {0};
    size_t len;
    store_put(store, namespace, sample, strlen(sample), on_stored, &answer);
    scoped_json json_t *stored = answer_await(&answer, doctor->loop, err);
    if (!stored)
        return error_wrap(err, "write");
    const char *uri = value_bytes(stored, &len);
    store_get(store, namespace, uri, sizeof sample, on_loaded, &answer);
    scoped_json json_t *loaded = answer_await(&answer, doctor->loop, err);
    struct error left;
    store_delete(store, namespace, uri, answer_done, &answer);
    bool deleted = answer_await(&answer, doctor->loop, &left) != NULL;
    if (!loaded)
        return error_wrap(err, "read");
    if (strcmp(value_bytes(loaded, &len), sample) != 0)
        return error_set(err, ERROR_SYSTEM, "it gave back other bytes than were written");
    return deleted ? 0 : error_set(err, left.kind, "delete: %s", left.message);
}

static void check_store(struct doctor *doctor) {
    const struct settings *settings = doctor->settings;
    bool s3 = settings->store && strncmp(settings->store, "s3://", 5) == 0;
    struct error err;
    struct store *store = store_open(doctor->loop, settings, &err);
    bool works = store != NULL;
    for (size_t i = 0; works && i < settings->namespaces.count; i++)
        works = try_store(doctor, store, settings->namespaces.items[i], &err) == 0;
    bool doomed = false, keyless = store && store_why_not_ready(store);
    const char *source = store ? store_credentials_source(store, &doomed) : NULL;
    if (store)
        store_close(store);
    if (!works)
        doctor_report(doctor, "store", VERDICT_FAIL,
                      keyless ? "give AWS_* keys that S3 knows, or a token and a role that its issuer accepts"
                      : s3 ? "create the bucket, and set AWS_* to credentials that may put, get, list and delete in it"
                           : "set --store to a directory that this user may write to, on a disk with room",
                      "%s", err.message);
    else if (doomed)
        doctor_report(doctor, "store", VERDICT_WARN,
                      "use web identity, container credentials, or a credentials file that something keeps fresh",
                      "S3 works, but the keys that go with AWS_SESSION_TOKEN will expire, and nothing can renew them");
    else if (source)
        doctor_report(doctor, "store", VERDICT_OK, NULL,
                      "wrote, read and deleted an object on S3, with credentials from %s", source);
    else
        doctor_report(doctor, "store", VERDICT_OK, NULL,
                      "wrote, read and deleted an object in a directory, which all workers and gateways must share");
}

static void check_embedded(struct doctor *doctor) {
    doctor_report(doctor, "kafka", VERDICT_SKIP, NULL, "there are no --brokers, so commands use the embedded stack");
    const char *path = getenv("PATH");
    scoped_text char *folders = text_copy(path ? path : "/bin:/usr/bin");
    for (char *rest = folders, *folder; (folder = strsep(&rest, ":"));) {
        scoped_text char *program = text_format("%s/redis-server", *folder ? folder : ".");
        if (access(program, X_OK) == 0) {
            doctor_report(doctor, "redis", VERDICT_OK, NULL, "the embedded stack will start %s", program);
            return;
        }
    }
    doctor_report(doctor, "redis", VERDICT_FAIL, "install the package redis-server, or give --brokers and --redis",
                  "there is no redis-server on PATH");
}

static void check_image(struct doctor *doctor) {
    struct error err;
    if (policy_check_default_image(doctor->settings, &err) < 0)
        doctor_report(doctor, "image", VERDICT_WARN, "correct --image, or choose a --backend that can run it", "%s",
                      err.message);
}

/* Checks only the egress settings, and opens no connection. */
static void check_egress(struct doctor *doctor) {
    const struct settings *settings = doctor->settings;
    struct upstreams upstreams;
    struct error err;
    bool valid =
        upstreams_read(&upstreams, settings->egress.upstreams_file, &err) == 0 && outbound_check(settings, &err) == 0;
    size_t covered = 0;
    while (valid && covered < upstreams.count && hosts_cover(&settings->allowed_hosts, &upstreams.items[covered].host))
        covered++;
    if (!valid)
        doctor_report(doctor, "egress", VERDICT_FAIL, "correct that setting, with which no worker starts", "%s",
                      err.message);
    else if (covered < upstreams.count)
        doctor_report(doctor, "egress", VERDICT_WARN, "add it to --allowed-hosts", "no job may name the upstream %s",
                      upstreams.items[covered].host.name);
    else if (settings->allowed_hosts.count)
        doctor_report(doctor, "egress", VERDICT_OK, NULL, "allowed hosts: %zu, upstreams: %zu, dialled %s",
                      settings->allowed_hosts.count, upstreams.count,
                      outbound_proxy(settings) ? "through a proxy" : "directly");
    upstreams_clear(&upstreams);
}

static int examine(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    struct doctor doctor = {.settings = settings, .loop = loop, .json = flags.json};
    if (settings->brokers) {
        doctor_check_kafka(&doctor);
        uv_update_time(loop);
        doctor_check_redis(&doctor);
    } else {
        embedded_choose_backend(settings);
        check_embedded(&doctor);
    }
    check_image(&doctor);
    doctor_check_backend(&doctor, settings->backend);
    for (size_t i = 0; i < settings->allowed_backends.count; i++)
        if (strcmp(settings->allowed_backends.items[i], settings->backend) != 0)
            doctor_check_backend(&doctor, settings->allowed_backends.items[i]);
    check_egress(&doctor);
    check_store(&doctor);
    uv_run(loop, UV_RUN_DEFAULT);
    const size_t *counts = doctor.counts;
    if (!flags.json)
        dprintf(STDOUT_FILENO, "\n%zu ok, %zu skipped, %zu to look at, %zu failed\n", counts[VERDICT_OK],
                counts[VERDICT_SKIP], counts[VERDICT_WARN], counts[VERDICT_FAIL]);
    return counts[VERDICT_FAIL] || (flags.strict && counts[VERDICT_WARN]) ? EXIT_FAILURE : EXIT_SUCCESS;
}

struct subcommand doctor_command = {
    .name = "doctor",
    .brief = "Check the set-up, and say how to mend it",
    .line = {.command = COMMAND_DOCTOR,
             .usage = "sandfleet doctor [options]",
             .summary = "Checks Kafka, Redis, each backend and the store, and exits 1 if a check fails. Run it where\n"
                        "a worker runs, as its user and with its settings. It makes and removes one sandbox on each\n"
                        "backend and an object in the store. It creates no topic, and pulls no image.",
             .own = own_flags,
             .own_count = COUNT_OF(own_flags),
             .own_values = &flags},
    .failure_status = EXIT_FAILURE,
    .run = examine,
};
