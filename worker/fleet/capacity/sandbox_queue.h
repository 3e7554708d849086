/* The jobs of one namespace that wait for one kind of new sandbox, and the rule for whether the next of them stays on
 * this worker. The scheduler fills and empties the queue, and placement.c tells it what the other workers have free. */
#pragma once

#include "worker/fleet/capacity/fair_queue.h"
#include "worker/fleet/capacity/room.h"

/* A vacancy is the number of new sandboxes that a worker could start at once. */
struct vacancies {
    int64_t with_image, without_image;
};

struct sandbox_queue {
    const struct room *room;
    const struct tenant *tenant;
    struct sandbox_kind kind;
    bool placed; /* Other workers have placed these jobs here. */
    struct fair_queue tickets;
    bool accepted_here;     /* As of the last tick. */
    int64_t accepted_at_ms; /* When any worker last accepted this kind. */

    /* What Redis last said of the other workers. */
    bool asked, accepted_elsewhere;
    struct vacancies best; /* The highest that one of them has. */
    bool must_ask;         /* That may be out of date. */

    UT_hash_handle hh;
    char name[]; /* Tells the kinds apart, and holds the text of this one. */
};

/* Finds the queue in the table, or adds it. Copies kind. */
struct sandbox_queue *sandbox_queue_of(struct sandbox_queue **table, const struct room *room,
                                       const struct tenant *tenant, const struct sandbox_kind *kind, bool placed);
void sandbox_queue_close(struct sandbox_queue **table, struct sandbox_queue *queue); /* It must be empty. */

/* A worker whose vacancy is above this is much less busy than this one, which has `vacancy`. */
int64_t sandbox_queue_much_more(const struct room *room, int64_t vacancy);
/* The vacancies that another worker must have more than, to be a better place for the next job than this one. */
struct vacancies sandbox_queue_thresholds(const struct sandbox_queue *queue);
bool sandbox_queue_prefers_others(const struct sandbox_queue *queue); /* Or may, since Redis has not been asked. */
/* Whether the next job may wait on a worker that has no vacancy, because it would wait here in vain. */
bool sandbox_queue_may_wait_elsewhere(const struct sandbox_queue *queue);
/* Whether another worker should suspend idle sessions for these jobs, if none has a vacancy. */
bool sandbox_queue_may_suspend_elsewhere(const struct sandbox_queue *queue);
bool sandbox_queue_stays(const struct sandbox_queue *queue); /* Whether the next job should start here, once it can. */
bool sandbox_queue_has_room(const struct sandbox_queue *queue); /* Or a spare. */
