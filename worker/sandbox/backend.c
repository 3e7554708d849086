#include "worker/sandbox/backend.h"

#include <string.h>
#include <utlist.h>

#include "common/base/memory.h"
#include "common/wire/digest.h"
#include "common/wire/policy.h"

struct backend_wait {
    uv_timer_t timer;
    struct backend_context *context;
    done_fn *done;
    void *arg;
    struct backend_wait *prev, *next;
};

static void free_wait(uv_handle_t *timer) {
    free(timer->data);
}

void backend_wait_cancel(struct backend_wait *wait) {
    if (!wait)
        return;
    DL_DELETE(wait->context->waits, wait);
    uv_close((uv_handle_t *)&wait->timer, free_wait);
}

static void end_wait(struct backend_wait *wait, const struct error *err) {
    backend_wait_cancel(wait);
    wait->done(wait->arg, err);
}

static void on_timer(uv_timer_t *timer) {
    end_wait(timer->data, NULL);
}

struct backend_wait *backend_after(struct backend_context *context, int64_t delay_ms, done_fn *done, void *arg) {
    struct backend_wait *wait = memory_zeroed(sizeof *wait);
    *wait = (struct backend_wait){.context = context, .done = done, .arg = arg};
    uv_timer_init(context->loop, &wait->timer);
    wait->timer.data = wait;
    uv_update_time(context->loop); /* A busy turn of the loop must not shorten the wait. */
    uv_timer_start(&wait->timer, on_timer, delay_ms > 0 ? (uint64_t)delay_ms : 0, 0);
    DL_APPEND(context->waits, wait);
    return wait;
}

size_t backend_fail_waits(struct backend_context *context) {
    struct error err;
    error_set(&err, ERROR_TRANSIENT, "shutting down");
    size_t count = 0;
    for (; context->waits; count++)
        end_wait(context->waits, &err);
    return count;
}

struct backend_call *backend_call_open(struct site *site, done_fn *done, void *arg) {
    struct backend_call *call = memory_zeroed(sizeof *call);
    *call = (struct backend_call){.site = site, .done = done, .arg = arg};
    return call;
}

void backend_call_end(struct backend_call *call, const struct error *err) {
    if (call->done)
        call->done(call->arg, err);
    free(call);
}

int64_t backend_lifetime_ms(const struct settings *settings, const json_t *options) {
    const json_t *idle_s = value_get(options, "idle_timeout_s");
    int64_t idle_ms = idle_s ? (int64_t)(json_number_value(idle_s) * 1000) : settings->defaults.idle_timeout_ms;
    return idle_ms + settings->guest_grace_ms;
}

void backend_name_site(struct site *site, const char *identity) {
    char hex[65];
    digest_sha256_hex(hex, identity, strlen(identity));
    snprintf(site->name, sizeof site->name, "%s-%.20s", site->backend->name, hex);
}

struct sandbox_ref backend_ref(const struct site *site, const char *id) {
    struct sandbox_ref ref = {0};
    snprintf(ref.id, sizeof ref.id, "%s", id);
    snprintf(ref.backend, sizeof ref.backend, "%s", site->backend->name);
    snprintf(ref.site, sizeof ref.site, "%s", site->name);
    snprintf(ref.address, sizeof ref.address, "%s", site->address);
    return ref;
}

int backend_refuse_image_path(const char *image, struct error *err) {
    if (!policy_image_is_path(image))
        return 0;
    return error_set(err, ERROR_INVALID, "image %s: a path is an image only for --backend bwrap or gvisor", image);
}

bool backend_image_is_pattern(const char *allowed) {
    return strpbrk(allowed, "*?[");
}

bool backend_id_is_valid(const char *id) {
    size_t len = id ? strspn(id, "abcdefghijklmnopqrstuvwxyz0123456789-") : 0;
    return len > 0 && len < sizeof((struct sandbox_ref){0}).id && id[len] == '\0' && id[0] != '-';
}
