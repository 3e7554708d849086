#include "worker/fleet/capacity/placement.h"

#include <assert.h>

#include "common/base/clock.h"
#include "worker/fleet/redis/call.h"
#include "worker/fleet/redis/mail.h"

#define REPORTS_PER_LEASE 5
#define REPORTS_PER_IMAGE_LIST 30 /* The list is sent when it changes, and again in case Redis has lost it. */
#define MAX_TOKENS 64             /* In one call. */
#define MAX_POLLS_PER_TICK 8      /* Calls for queues that have no other reason to ask. */

struct placement {
    const struct tenant *tenant;
    struct scheduler *scheduler;
    const struct room *room;
    struct sandbox_kind usual; /* With the default options. */
    json_t *spent;             /* Tokens that Redis has yet to hear of. */
    bool calling, failed;
    char *asked_for; /* The name of the queue that the last call was for. */
    int64_t best;    /* The highest vacancy of another worker, on the default backend. */
    int64_t workers;
    unsigned calls, polls;

    /* What Redis was last told. */
    json_t *report, *images;
    int64_t vacancy; /* On the default backend, less the tokens that have come since. */
    int64_t report_at_ms;
    /* Periodic reports since the full image list was sent, counting that call. 0 when the full list is due again. */
    unsigned reports;
};

struct placement *placement_open(const struct tenant *tenant, struct scheduler *scheduler) {
    const struct settings *settings = tenant->context->settings;
    struct placement *placement = memory_zeroed(sizeof *placement);
    *placement = (struct placement){.tenant = tenant,
                                    .scheduler = scheduler,
                                    .room = scheduler_room(scheduler),
                                    .usual = {.backend = settings->backend, .memory_mb = settings->defaults.memory_mb},
                                    .spent = must(json_array())};
    return placement;
}

void placement_close(struct placement *placement) {
    assert(!placement->calling);
    json_decref(placement->spent);
    json_decref(placement->report);
    json_decref(placement->images);
    free(placement->asked_for);
    free(placement);
}

static int64_t count_waiting(const struct placement *placement) {
    return scheduler_waiting(placement->scheduler, placement->tenant, NEED_SLOT) +
           scheduler_waiting(placement->scheduler, placement->tenant, NEED_SANDBOX);
}

/* A worker with no vacancy gives the length of its queue, negated. One that accepts no sandbox leaves the backend out.
 */
static void describe_backend(const struct placement *placement, const char *backend, json_t *vacancies) {
    struct sandbox_kind kind = {.backend = backend, .memory_mb = placement->usual.memory_mb};
    int64_t vacancy = room_vacancy(placement->room, placement->tenant, &kind);
    kind.memory_mb = SANDBOX_MIN_MEMORY_MB;
    if (placement->tenant->context->draining || !room_accepts(placement->room, placement->tenant, &kind))
        return;
    json_object_set_new(vacancies, backend, json_integer(vacancy ? vacancy : -count_waiting(placement)));
    int64_t by_suspending = room_vacancy_by_suspending(placement->room, placement->tenant) - count_waiting(placement);
    if (!vacancy && by_suspending > 0) {
        scoped_text char *name = text_format("%s:suspending", backend);
        json_object_set_new(vacancies, name, json_integer(by_suspending));
    }
}

int64_t placement_free_sandboxes(const struct placement *placement) {
    return room_left_at_most(placement->room, placement->tenant, &placement->usual) +
           room_used(placement->room, placement->tenant, USAGE_SPARES);
}

/* For other workers, and for `sandfleet status`. */
static json_t *describe(const struct placement *placement) {
    const struct tenant *tenant = placement->tenant;
    const struct settings *settings = tenant->context->settings;
    const struct room *room = placement->room;
    json_t *vacancies = must(json_object());
    describe_backend(placement, settings->backend, vacancies);
    for (size_t i = 0; i < settings->allowed_backends.count; i++)
        describe_backend(placement, settings->allowed_backends.items[i], vacancies);
    int64_t spares = room_used(room, tenant, USAGE_SPARES);
    return value_pack("{so sI sI sI sI sI sI sI}", "vacancies", vacancies, "largest_mb",
                      (json_int_t)room_largest_mb(room, tenant), "running",
                      (json_int_t)room_used(room, tenant, USAGE_SLOTS), "free_slots",
                      (json_int_t)room_free_slots(room, tenant), "waiting", (json_int_t)count_waiting(placement),
                      "sandboxes", (json_int_t)(room_used(room, tenant, USAGE_SANDBOXES) - spares), "free_sandboxes",
                      (json_int_t)placement_free_sandboxes(placement), "wanted_sandboxes",
                      (json_int_t)scheduler_waiting(placement->scheduler, tenant, NEED_SANDBOX));
}

static json_t *describe_request(const struct sandbox_queue *queue) {
    struct vacancies above = sandbox_queue_thresholds(queue);
    int64_t count = queue->placed ? 0 : queue->tickets.length < MAX_TOKENS ? queue->tickets.length : MAX_TOKENS;
    return value_pack("{ss ss* sI sI sI sI sb sb}", "backend", queue->kind.backend, "image", queue->kind.image,
                      "memory_mb", (json_int_t)queue->kind.memory_mb, "count", (json_int_t)count, "with_image",
                      (json_int_t)above.with_image, "without_image", (json_int_t)above.without_image, "may_wait",
                      sandbox_queue_may_wait_elsewhere(queue), "may_suspend",
                      sandbox_queue_may_suspend_elsewhere(queue));
}

static struct sandbox_queue *last_asked(const struct placement *placement) {
    struct sandbox_queue *queue = NULL;
    if (placement->asked_for)
        HASH_FIND_STR(scheduler_sandbox_queues(placement->scheduler, placement->tenant), placement->asked_for, queue);
    return queue;
}

static void take_grants(struct placement *placement, const json_t *found) {
    struct sandbox_queue *queue = last_asked(placement);
    size_t index;
    const json_t *grant;
    json_array_foreach (value_get(found, "grants"), index, grant) {
        const char *worker = value_get_text(grant, "worker"), *token = value_get_text(grant, "token");
        if (queue && queue->tickets.length)
            scheduler_place_first(queue, worker, token);
        else /* No job waits any more, so give the token back. */
            mail_send(placement->tenant, worker, value_pack("{ssss}", "type", "unused", "token", token));
    }
    if (!queue)
        return;
    queue->asked = !value_get_flag(found, "more");
    queue->accepted_elsewhere = value_get_flag(found, "accepted");
    queue->best = (struct vacancies){value_get_int(found, "with_image", 0), value_get_int(found, "without_image", 0)};
}

static void on_answer(void *arg, const struct script_reply *reply, const struct error *err) {
    struct placement *placement = arg;
    placement->calling = false;
    placement->failed = !script_says(reply, "noted");
    if (placement->failed) {
        placement->report_at_ms = placement->reports = 0;
        return;
    }
    if (placement->tenant->context->stopped || placement->tenant->context->leaving)
        return;
    placement->best = value_get_int(reply->answer, "best", 0);
    placement->workers = value_get_int(reply->answer, "workers", 0);
    size_t index;
    const json_t *reader;
    json_array_foreach (value_get(reply->answer, "wake"), index, reader)
        mail_send(placement->tenant, json_string_value(reader), value_pack("{ss}", "type", "vacancy"));
    if (value_get(reply->answer, "found"))
        take_grants(placement, value_get(reply->answer, "found"));
    scheduler_run(placement->scheduler);
}

static json_t *names_missing_from(const json_t *names, const json_t *others) {
    scoped_json json_t *known = must(json_object());
    json_t *missing = must(json_array()), *name;
    size_t index;
    json_array_foreach (others, index, name)
        json_object_set(known, json_string_value(name), name);
    json_array_foreach (names, index, name)
        if (!json_object_get(known, json_string_value(name)))
            json_array_append(missing, name);
    return missing;
}

/* A worker may hold thousands of images, so it usually sends only the changes. */
static json_t *images_to_send(struct placement *placement) {
    const json_t *images = sandboxes_images(placement->tenant->context->io.sandboxes);
    bool repeats_all = placement->reports == 0;
    placement->reports += repeats_all;
    if (!repeats_all && json_equal(images, placement->images))
        return NULL;
    json_t *change = value_pack("{soso}", "held", names_missing_from(images, repeats_all ? NULL : placement->images),
                                "gone", names_missing_from(placement->images, images));
    json_decref(placement->images);
    placement->images = must(json_copy((json_t *)images));
    return change;
}

/* Takes report. queue may be NULL. */
static void call(struct placement *placement, json_t *report, struct sandbox_queue *queue) {
    const struct context *context = placement->tenant->context;
    json_decref(placement->report);
    placement->report = report;
    placement->vacancy = room_vacancy(placement->room, placement->tenant, &placement->usual);
    int64_t free_mb = context_site(context).free_mb;
    json_t *args = value_pack("{sOsIsssoso*so*so*}", "report", report, "serial", (json_int_t)placement->calls++,
                              "backend", placement->usual.backend, "spent", placement->spent, "free_mb",
                              free_mb < 0 ? NULL : json_integer(free_mb), "images", images_to_send(placement),
                              "request", queue ? describe_request(queue) : NULL);
    placement->spent = must(json_array());
    if (clock_steady_ms() >= placement->report_at_ms) {
        placement->report_at_ms = clock_steady_ms() + context->settings->lease_ms / REPORTS_PER_LEASE;
        placement->reports = (placement->reports + 1) % REPORTS_PER_IMAGE_LIST;
    }
    if (queue) {
        queue->must_ask = false;
        text_replace(&placement->asked_for, queue->name);
    }
    placement->calling = true;
    script_call(placement->tenant, SCRIPT_PLACE, args, NULL, 0, on_answer, placement);
}

static bool can_call(const struct placement *placement) {
    const struct tenant *tenant = placement->tenant;
    return !placement->calling && !placement->failed && tenant->joined && script_can_call(tenant);
}

/* The queues take turns. */
static struct sandbox_queue *next_to_ask(struct placement *placement) {
    struct sandbox_queue *queues = scheduler_sandbox_queues(placement->scheduler, placement->tenant);
    struct sandbox_queue *queue = queues ? last_asked(placement) : NULL;
    for (unsigned left = HASH_COUNT(queues); left; left--) {
        queue = queue && queue->hh.next ? queue->hh.next : queues;
        if (!queue->tickets.length)
            continue;
        if (!queue->asked || sandbox_queue_prefers_others(queue) ||
            (queue->accepted_elsewhere && sandbox_queue_may_wait_elsewhere(queue)))
            return queue;
        if (queue->must_ask && placement->polls < MAX_POLLS_PER_TICK) {
            placement->polls++;
            return queue;
        }
    }
    return NULL;
}

/* Calls Redis at once if a queue needs an answer, or if this worker has a vacancy and Redis believes that it has none.
 * Other changes wait for the tick. */
void placement_update(struct placement *placement) {
    if (!can_call(placement))
        return;
    struct sandbox_queue *queue = next_to_ask(placement);
    if (queue || (placement->vacancy <= 0 && placement->workers > 1 &&
                  room_vacancy(placement->room, placement->tenant, &placement->usual)))
        call(placement, describe(placement), queue);
}

void placement_tick(struct placement *placement) {
    placement->failed = false;
    placement->polls = 0;
    placement_update(placement);
    if (!can_call(placement))
        return;
    json_t *report = describe(placement);
    bool changed = json_array_size(placement->spent) || !json_equal(report, placement->report);
    if (changed || clock_steady_ms() >= placement->report_at_ms)
        call(placement, report, NULL);
    else
        json_decref(report);
}

bool placement_read_mail(struct placement *placement, const json_t *message) {
    if (value_has_text(message, "type", "unused") && value_get_text(message, "token")) {
        placement_spend_token(placement, value_get_text(message, "token"));
        return true;
    }
    if (!value_has_text(message, "type", "vacancy"))
        return false;
    placement->polls = 0;
    for (struct sandbox_queue *queue = scheduler_sandbox_queues(placement->scheduler, placement->tenant); queue;
         queue = queue->hh.next)
        queue->must_ask = true;
    return true;
}

void placement_spend_token(struct placement *placement, const char *token) {
    if (json_array_size(placement->spent) < (size_t)MAX_TOKENS * 16) /* Unreported tokens expire in a second. */
        json_array_append_new(placement->spent, json_string(token));
    placement->vacancy--;
}

bool placement_may_adopt(const struct placement *placement) {
    const struct tenant *tenant = placement->tenant;
    int64_t vacancy = room_free_slots(placement->room, tenant);
    return placement->best <= sandbox_queue_much_more(placement->room, vacancy) &&
           room_left(placement->room, tenant, &placement->usual) && context_site(tenant->context).healthy;
}
