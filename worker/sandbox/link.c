#include "worker/sandbox/link.h"

#include <assert.h>
#include <sys/param.h>
#include <utlist.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "worker/sandbox/evicted.h"
#include "worker/sandbox/proof.h"
#include "worker/sandbox/sites.h"

#define TICK_MIN_MS 20
#define TICK_MAX_MS 5000
#define SILENCE_MIN_MS 5000
#define WELCOME_MIN_MS 20000
#define UNPINGED_MAX_MS 30000
#define EXTEND_MAX_MS 60000
#define ACK_HOLD_MS 200
#define UNSENT_MAX_BYTES (8 * FRAME_MAX_BYTES)
#define IDLE_BUFFER_BYTES (16 * KIB)

struct route {
    int64_t number;
    frame_fn *listener;
    void *arg;
    struct route *next;
};

struct snapshot_call {
    struct link *link; /* NULL once that is closed. */
    snapshot_fn *done;
    void *arg;
};

struct link {
    struct site *site;
    struct sandbox_ref ref;
    struct stream *stream;       /* NULL once broken or closed. */
    struct buffer in, held_acks; /* Acks go out with the next frame, or else from `ack_timer`. */
    uv_timer_t ack_timer;
    bool ready, sent;            /* `sent`: since the last tick. */
    bool extends, has_journal;   /* `extends`: it knows how long the sandbox should live. */
    struct error deferred_error; /* Found inside a call to the link, so the timer reports it. */

    /* Time is counted in ticks, so that a worker that was itself frozen does not blame the guest. */
    uv_timer_t timer;
    int64_t tick_ms, silent_ms, unpinged_ms, max_silence_ms, lifetime_ms, extend_in_ms;

    const struct link_hooks *hooks;
    void *arg;
    frame_fn *listener;
    void *listener_arg;
    struct route *routes;
    int64_t last_route;
    struct link_service *service;
    void *served;       /* NULL unless the service takes this link's channels. */
    frame_fn *recalled; /* While a recall is under way. */
    void *recalled_arg;
    int64_t recalling_ms;
    struct snapshot_call *snapshot; /* Set while the guest is paused for a snapshot. */
};

static void end_recall(struct link *link, json_t *journal) {
    frame_fn *recalled = link->recalled;
    link->recalled = NULL;
    if (recalled)
        recalled(link->recalled_arg, journal);
}

static void send_acks(uv_timer_t *timer) {
    struct link *link = timer->data;
    if (link->stream && link->held_acks.len)
        link->stream->write(link->stream, link->held_acks.data, link->held_acks.len);
    buffer_free(&link->held_acks);
}

static void stop(struct link *link) {
    if (link->stream)
        link->stream->close(link->stream);
    link->stream = NULL;
    uv_timer_stop(&link->timer);
}

static void on_ended(void *arg, const struct error *err) {
    struct link *link = arg;
    assert(err->kind);
    struct error copy = *err; /* The error may belong to the stream, which stop() closes. */
    stop(link);
    link->hooks->broken(link->arg, &copy);
}

static void report_deferred_error(uv_timer_t *timer) {
    struct link *link = timer->data;
    on_ended(link, &link->deferred_error);
}

/* False if the link is broken, or breaks now. */
static bool may_write(struct link *link) {
    if (!link->stream)
        return false;
    if (link->stream->unsent_bytes(link->stream) > UNSENT_MAX_BYTES) {
        error_set(&link->deferred_error, ERROR_TRANSIENT, "the sandbox does not read what it is sent");
        stop(link);
        uv_timer_start(&link->timer, report_deferred_error, 0, 0);
        return false;
    }
    return true;
}

int link_send(struct link *link, const json_t *frame, struct error *err) {
    scoped_buffer struct buffer bytes = {0};
    if (frame_encode(frame, &bytes, err) < 0)
        return -1;
    if (!may_write(link))
        return 0;
    /* Hold an ack for the next frame. Writing it alone would wake every process between here and the guest. */
    if (value_has_text(frame, "type", "ack")) {
        buffer_append(&link->held_acks, bytes.data, bytes.len);
        uv_timer_start(&link->ack_timer, send_acks, ACK_HOLD_MS, 0);
        return 0;
    }
    if (link->stream->begin_job && value_has_text(frame, "type", "run"))
        link->stream->begin_job(link->stream);
    if (link->held_acks.len)
        buffer_append(&link->held_acks, bytes.data, bytes.len);
    const struct buffer *out = link->held_acks.len ? &link->held_acks : &bytes;
    link->stream->write(link->stream, out->data, out->len);
    buffer_free(&link->held_acks);
    uv_timer_stop(&link->ack_timer);
    link->sent = true;
    link->unpinged_ms = 0;
    return 0;
}

void link_send_encoded(struct link *link, const char *frame, size_t len) {
    if (may_write(link))
        link->stream->write(link->stream, frame, len);
}

static void on_extended(void *arg, const struct error *err) {
    if (err && err->kind != ERROR_GONE)
        log_warn("extend_failed", "{ss}", "error", err->message);
}

/* Asks for two periods more than the lifetime, so that the sandbox survives one failed extension. */
static void extend_if_due(struct link *link) {
    if (!link->site->backend->extend || link->extend_in_ms > 0 || !link->extends)
        return;
    link->extend_in_ms = MIN(link->lifetime_ms / 4, EXTEND_MAX_MS);
    link->site->backend->extend(link->site, &link->ref, link->lifetime_ms + 2 * link->extend_in_ms, on_extended, NULL);
}

static void on_tick(uv_timer_t *timer);

/* On a coarse grid, so that hundreds of idle links share a few wake-ups. */
static void schedule_tick(struct link *link) {
    uint64_t tick_ms = (uint64_t)link->tick_ms, due_ms = uv_now(link->timer.loop) + tick_ms;
    uv_timer_start(&link->timer, on_tick, tick_ms - due_ms % (tick_ms / TICK_MIN_MS), 0);
}

/* Between jobs, a guest that has answered is pinged less often, unless the timeouts are short. */
static bool may_skip_ping(const struct link *link) {
    return link->ready && !link->listener && !link->routes && !link->silent_ms && link->tick_ms == TICK_MAX_MS &&
           link->unpinged_ms + link->tick_ms <= MIN(UNPINGED_MAX_MS, link->lifetime_ms / 4);
}

static void on_tick(uv_timer_t *timer) {
    struct link *link = timer->data;
    struct error err;
    schedule_tick(link);
    if (link->snapshot)
        return;
    if (link->silent_ms >= (link->ready ? link->max_silence_ms : MAX(link->max_silence_ms, WELCOME_MIN_MS))) {
        error_set(&err, ERROR_TRANSIENT, "the sandbox has not answered for %lld s", (long long)link->silent_ms / 1000);
        on_ended(link, &err);
        return;
    }
    if (link->recalled && (link->recalling_ms += link->tick_ms) > link->max_silence_ms) {
        error_set(&err, ERROR_TRANSIENT, "the sandbox has not sent its journal");
        on_ended(link, &err);
        return;
    }
    bool both_heard = link->sent && link->silent_ms == 0; /* Each end has just heard from the other. */
    if (may_skip_ping(link))
        link->unpinged_ms += link->tick_ms;
    else
        link->silent_ms += link->tick_ms;
    if (!link->ready)
        return;
    link->extend_in_ms -= link->tick_ms;
    extend_if_due(link);
    if (!both_heard && link->silent_ms) {
        scoped_json json_t *ping = value_pack("{ss}", "type", "ping");
        link_send(link, ping, &err);
    }
    link->sent = false;
}

static struct route *find_route(const struct link *link, int64_t number) {
    struct route *route;
    LL_SEARCH_SCALAR(link->routes, route, number, number);
    return route;
}

static void pass_on_frame(struct link *link, json_t *frame) {
    int64_t number = value_get_int(frame, "route", 0);
    const struct route *route = find_route(link, number);
    if (route)
        route->listener(route->arg, frame);
    else if (!number && link->listener)
        link->listener(link->listener_arg, frame);
    else if (number < 0 && link->served && value_has_text(frame, "type", "channel_open"))
        link->service->accept(link->served, number, frame);
}

static int take_frame(struct link *link, json_t *frame, struct error *err) {
    bool refused = value_has_text(frame, "type", "refused");
    if (value_has_text(frame, "type", "replaced") || (refused && value_has_text(frame, "reason", "stale")))
        return error_set(err, ERROR_STALE, "a later owner has the sandbox");
    if (refused)
        return error_set(err, ERROR_INVALID, "the guest does not speak version %d", GUEST_PROTOCOL_VERSION);
    if (link->ready) {
        if (value_has_text(frame, "type", "journal"))
            end_recall(link, frame);
        else if (value_has_text(frame, "type", "stopping"))
            evicted_note_signal(link->site->context, link->ref.id);
        else if (!value_has_text(frame, "type", "pong"))
            pass_on_frame(link, frame);
        return 0;
    }
    if (!value_has_text(frame, "type", "welcome"))
        return error_set(err, ERROR_INVALID, "the guest did not answer the hello");
    link->ready = true;
    link->has_journal = value_get_flag(frame, "journal");
    extend_if_due(link);
    link->hooks->ready(link->arg);
    return 0;
}

static void on_data(void *arg, const char *bytes, size_t len) {
    struct link *link = arg;
    link->silent_ms = 0;
    buffer_append(&link->in, bytes, len);
    while (link->stream) {
        scoped_json json_t *frame = NULL;
        struct error err;
        int found = frame_decode(&link->in, &frame, &err);
        if (found == 0)
            break;
        if (found < 0 || take_frame(link, frame, &err) < 0)
            on_ended(link, &err);
    }
    if (link->in.len == 0 && link->in.capacity > IDLE_BUFFER_BYTES)
        buffer_free(&link->in);
}

void links_serve(struct sandboxes *all, struct link_service *service) {
    sandboxes_context(all)->link_service = service;
}

struct link *link_open(struct sandboxes *all, const struct sandbox_ref *ref, const struct link_hello *hello,
                       const struct link_hooks *hooks, void *arg) {
    static const struct stream_hooks stream_hooks = {.data = on_data, .ended = on_ended};
    const struct backend_context *context = sandboxes_context(all);
    const struct settings *settings = context->settings;
    struct link *link = memory_zeroed(sizeof *link);
    *link = (struct link){.ref = *ref,
                          .extends = !hello->observer || hello->options,
                          .max_silence_ms = MAX(settings->unreachable_timeout_ms, SILENCE_MIN_MS),
                          .lifetime_ms = backend_lifetime_ms(settings, hello->options),
                          .hooks = hooks,
                          .arg = arg};
    uv_timer_init(context->loop, &link->timer);
    uv_timer_init(context->loop, &link->ack_timer);
    link->timer.data = link->ack_timer.data = link;
    link->site = sandboxes_find(all, ref, &link->deferred_error);
    if (!link->site) {
        uv_timer_start(&link->timer, report_deferred_error, 0, 0);
        return link;
    }
    int64_t shortest_ms = MIN(link->lifetime_ms, link->max_silence_ms);
    link->tick_ms = MAX(TICK_MIN_MS, MIN(TICK_MAX_MS, shortest_ms / 4));
    schedule_tick(link);
    link->stream = proof_connect(link->site, ref, hello->secret, &stream_hooks, link);
    scoped_json json_t *frame =
        value_pack("{sssisIsO?sIsbsb}", "type", "hello", "version", GUEST_PROTOCOL_VERSION, "epoch",
                   (json_int_t)hello->epoch, "options", hello->options, "linger_ms", (json_int_t)link->lifetime_ms,
                   "ephemeral", settings->embedded, "journal", true);
    if (hello->observer) /* An old guest that does not know `observer` refuses the epoch -1. */
        json_object_update_new(frame, value_pack("{sbsi}", "observer", true, "epoch", -1));
    if (hello->restoring)
        json_object_set_new(frame, "restoring", json_true());
    if (hello->preload)
        json_object_set_new(frame, "preload", text_list_value(&settings->preload));
    if ((link->service = context->link_service))
        link->served = link->service->open(link->service, link, ref->id, frame);
    if (link_send(link, frame, &link->deferred_error) < 0)
        uv_timer_start(&link->timer, report_deferred_error, 0, 0);
    return link;
}

void link_listen(struct link *link, frame_fn *listener, void *arg) {
    link->listener = listener;
    link->listener_arg = arg;
}

void link_accept_route(struct link *link, int64_t route, frame_fn *listener, void *arg) {
    struct route *added = memory_zeroed(sizeof *added);
    *added = (struct route){.number = route, .listener = listener, .arg = arg};
    LL_PREPEND(link->routes, added);
}

int64_t link_add_route(struct link *link, frame_fn *listener, void *arg) {
    link_accept_route(link, ++link->last_route, listener, arg);
    return link->last_route;
}

void link_remove_route(struct link *link, int64_t route) {
    struct route *found = find_route(link, route);
    assert(found);
    LL_DELETE(link->routes, found);
    free(found);
}

bool link_recall(struct link *link, int64_t era, int64_t after, frame_fn *done, void *arg) {
    assert(link->ready && !link->recalled);
    if (!link->has_journal)
        return false;
    link->recalled = done;
    link->recalled_arg = arg;
    link->recalling_ms = 0;
    scoped_json json_t *frame =
        value_pack("{sssIsI}", "type", "recall", "era", (json_int_t)era, "after", (json_int_t)after);
    link_send(link, frame, &(struct error){0});
    return true;
}

bool link_can_snapshot(const struct link *link) {
    return link->site && link->site->backend->snapshot;
}

static void on_snapshot(void *arg, struct snapshot *snapshot, const struct error *err) {
    struct snapshot_call call = *(struct snapshot_call *)arg;
    free(arg);
    if (call.link)
        call.link->snapshot = NULL;
    call.done(call.arg, snapshot, err);
}

void link_snapshot(struct link *link, int64_t count, snapshot_fn *done, void *arg) {
    if (link->snapshot) /* An earlier snapshot is still under way, but its caller has abandoned it. */
        link->snapshot->link = NULL;
    link->snapshot = memory_zeroed(sizeof *link->snapshot);
    *link->snapshot = (struct snapshot_call){.link = link, .done = done, .arg = arg};
    link->site->backend->snapshot(link->site, &link->ref, count, on_snapshot, link->snapshot);
}

static void free_link(uv_handle_t *timer) {
    struct link *link = timer->data;
    assert(!link->routes);
    buffer_free(&link->in);
    buffer_free(&link->held_acks);
    free(link);
}

static void close_last_timer(uv_handle_t *ack_timer) {
    struct link *link = ack_timer->data;
    uv_close((uv_handle_t *)&link->timer, free_link);
}

/* The memory lasts until the loop's next turn, so on_data() can still look at `stream`. */
void link_close(struct link *link) {
    send_acks(&link->ack_timer);
    stop(link);
    if (link->served)
        link->service->close(link->served);
    end_recall(link, NULL);
    if (link->snapshot)
        link->snapshot->link = NULL;
    uv_close((uv_handle_t *)&link->ack_timer, close_last_timer);
}
