/* `sandfleet serve` and `sandfleet dev` read the API keys and run the HTTP gateway until a stop signal drains it.
 * `dev` always runs it on the embedded stack. */
#include <stdio.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text_file.h"
#include "worker/cli/caller.h"
#include "worker/cli/command.h"
#include "worker/cli/embedded.h"
#include "worker/cli/embedded/admission.h"
#include "worker/gateway/gateway.h"

#define KEYS_FILE_MAX_BYTES MIB

static int64_t wait_ms;
static const struct setting flags[] = {CALLER_WAIT_FLAG_OF(0, "15s")};

struct service {
    struct gateway *gateway;
    int64_t drain_ms;
};

static void on_stop_signal(void *arg) {
    struct service *service = arg;
    log_info("draining", "{}");
    gateway_drain(service->gateway, service->drain_ms);
    service->drain_ms = 0;
}

static int read_keys(struct keys *keys, const struct settings *settings, struct error *err) {
    for (size_t i = 0; i < settings->api_keys.count; i++)
        if (keys_add(keys, settings->api_keys.items[i], err) < 0)
            return error_wrap(err, "--api-keys: entry %zu", i + 1);
    scoped_buffer struct buffer text = {0};
    const char *path = settings->api_keys_file;
    if (path && (text_file_read(path, KEYS_FILE_MAX_BYTES, &text, err) < 0 ||
                 keys_add_lines(keys, text.data ? text.data : "", err) < 0))
        return error_wrap(err, "--api-keys-file");
    /* Refuse a file without keys. Otherwise a secret that failed to mount would open the gateway to everyone. */
    if (path && !keys->count)
        return error_set(err, ERROR_INVALID, "--api-keys-file: %s has no key", path);
    keys_derive_secrets(keys, settings->link_secret);
    return 0;
}

static void print_addresses(const struct settings *settings, const char *url, bool keyed) {
    (void)printf("sandfleet is running, with %s sandboxes. Ctrl-C stops it and ends its sessions.\n\n"
                 "  HTTP     %s\n  MCP      %s/mcp\n  OpenAPI  %s/openapi.json\n  Kafka    %s\n  Redis    %s\n\n"
                 "Try:\n\n  curl %s/v1/jobs%s -d '{\"session\": \"demo\", \"code\": \"print(6 * 7)\"}'\n\n",
                 settings->backend, url, url, url, settings->brokers, settings->redis, url,
                 keyed ? " -H \"Authorization: Bearer $SANDFLEET_API_KEY\"" : "");
    (void)fflush(stdout);
}

static int serve(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    static struct service service;
    __attribute__((cleanup(keys_free))) struct keys keys = {0};
    if (!settings->listen)
        text_replace(&settings->listen, GATEWAY_DEFAULT_LISTEN);
    if (read_keys(&keys, settings, err) < 0 || embedded_start(settings, err) < 0)
        return -1;
    /* With no keys, the gateway would otherwise be a way into the stack for every user of the machine. */
    if (settings->embedded && !keys.count && admission_restrict(settings, err) < 0)
        return -1;
    service = (struct service){gateway_open(loop, settings, &keys, wait_ms, err),
                               settings->embedded ? 0 : settings->drain_timeout_ms};
    if (service.gateway) {
        command_on_stop(loop, on_stop_signal, &service);
        if (settings->embedded)
            print_addresses(settings, gateway_url(service.gateway), keys.count);
        log_info("ready", "{sssI}", "url", gateway_url(service.gateway), "keys", (json_int_t)keys.count);
    }
    uv_run(loop, UV_RUN_DEFAULT);
    if (!service.gateway)
        return -1;
    command_on_stop_end();
    gateway_free(service.gateway);
    return 0;
}

static int dev(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    if (settings->brokers)
        command_say("dev runs a stack of its own, and leaves the brokers that were given alone; serve uses them");
    text_replace(&settings->brokers, NULL);
    if (!settings->log_level_stated)
        log_set_level(LOG_LEVEL_WARN);
    return serve(settings, arguments, loop, err);
}

struct subcommand serve_command = {
    .name = "serve",
    .brief = "Serve the fleet over HTTP and MCP",
    .line = {.command = COMMAND_SERVE,
             .usage = "sandfleet serve [options]",
             .summary = "Serves HTTP and MCP on " GATEWAY_DEFAULT_LISTEN
                        ", or on --listen. Give it the workers' --brokers, --redis and\n"
                        "--store. SIGTERM or SIGINT lets requests finish within --drain-timeout; a second signal does "
                        "not wait.",
             .own = flags,
             .own_count = COUNT_OF(flags),
             .own_values = &wait_ms},
    .failure_status = 1,
    .service = true,
    .run = serve,
};

struct subcommand dev_command = {
    .name = "dev",
    .brief = "Run everything on this machine, with the HTTP gateway",
    .line = {.command = COMMAND_DEV,
             .usage = "sandfleet dev [options]",
             .summary = "Starts a broker, a Redis, a worker and the gateway, prints their addresses, and runs until "
                        "stopped."},
    .failure_status = 1,
    .run = dev,
};
