#include "worker/fleet/capacity/sandbox_queue.h"

#include <assert.h>

#include "common/base/clock.h"

/* A job is fastest on the worker that read it. So a worker counts as much busier than another only if it runs at least
 * this many jobs, and the other's vacancy exceeds its own by more than this. */
#define FEW_JOBS 4
#define NEVER INT32_MAX

struct sandbox_queue *sandbox_queue_of(struct sandbox_queue **table, const struct room *room,
                                       const struct tenant *tenant, const struct sandbox_kind *kind, bool placed) {
    scoped_text char *name = text_format("%s %lld %d %d %s", kind->backend, (long long)kind->memory_mb,
                                         kind->fits_spares, placed, kind->image ? kind->image : "");
    size_t len = strlen(name), backend_len = strlen(kind->backend);
    struct sandbox_queue *queue;
    HASH_FIND(hh, *table, name, len, queue);
    if (queue)
        return queue;
    queue = memory_zeroed(sizeof *queue + len + 1 + backend_len + 1);
    *queue = (struct sandbox_queue){
        .room = room, .tenant = tenant, .kind = *kind, .placed = placed, .accepted_at_ms = clock_steady_ms()};
    memcpy(queue->name, name, len + 1);
    queue->kind.backend = memcpy(queue->name + len + 1, kind->backend, backend_len + 1);
    queue->kind.image = kind->image ? queue->name + len - strlen(kind->image) : NULL;
    HASH_ADD_KEYPTR(hh, *table, queue->name, len, queue);
    return queue;
}

void sandbox_queue_close(struct sandbox_queue **table, struct sandbox_queue *queue) {
    assert(!queue->tickets.length);
    HASH_DEL(*table, queue);
    free(queue);
}

static bool has_image(const struct sandbox_queue *queue) {
    size_t index;
    const json_t *image;
    json_array_foreach (sandboxes_images(queue->tenant->context->io.sandboxes), index, image)
        if (queue->kind.image && value_equals_text(image, queue->kind.image))
            return true;
    return !queue->kind.image;
}

int64_t sandbox_queue_much_more(const struct room *room, int64_t vacancy) {
    return room_used(room, NULL, USAGE_SLOTS) < FEW_JOBS ? NEVER : vacancy + FEW_JOBS;
}

struct vacancies sandbox_queue_thresholds(const struct sandbox_queue *queue) {
    int64_t vacancy = room_vacancy(queue->room, queue->tenant, &queue->kind);
    if (!vacancy)
        return (struct vacancies){0, 0};
    int64_t much_more = sandbox_queue_much_more(queue->room, vacancy);
    return has_image(queue) ? (struct vacancies){much_more, NEVER} : (struct vacancies){0, much_more};
}

bool sandbox_queue_prefers_others(const struct sandbox_queue *queue) {
    if (queue->placed || queue->tenant->context->settings->embedded)
        return false;
    struct vacancies above = sandbox_queue_thresholds(queue), best = queue->best;
    if (!queue->asked)
        best = (struct vacancies){NEVER, NEVER};
    return best.with_image > above.with_image || best.without_image > above.without_image;
}

bool sandbox_queue_may_wait_elsewhere(const struct sandbox_queue *queue) {
    const struct fair_entry *first = fair_queue_first(&queue->tickets);
    return first && !queue->placed && first->user->held < queue->tenant->context->settings->concurrency &&
           !room_accepts(queue->room, queue->tenant, &queue->kind);
}

bool sandbox_queue_may_suspend_elsewhere(const struct sandbox_queue *queue) {
    return queue->asked && !room_vacancy(queue->room, queue->tenant, &queue->kind) &&
           !(queue->accepted_here && room_vacancy_by_suspending(queue->room, queue->tenant));
}

/* An unhealthy backend is tried if no other worker accepts the job, so that the caller hears what is wrong with it. */
bool sandbox_queue_stays(const struct sandbox_queue *queue) {
    bool healthy = sandboxes_capacity(queue->tenant->context->io.sandboxes, queue->kind.backend).healthy;
    return !sandbox_queue_prefers_others(queue) && (healthy || (!queue->placed && !queue->accepted_elsewhere));
}

bool sandbox_queue_has_room(const struct sandbox_queue *queue) {
    return (queue->kind.fits_spares && room_used(queue->room, queue->tenant, USAGE_READY_SPARES)) ||
           room_left(queue->room, queue->tenant, &queue->kind);
}
