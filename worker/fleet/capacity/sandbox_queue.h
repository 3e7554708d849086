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
    struct vacancies best; /* The highest vacancies among the other workers. */
    bool must_ask;         /* Redis's last answer may be out of date. */

    UT_hash_handle hh;
    char name[]; /* The hash key. It also stores the strings that `kind` points to. */
};

/* Finds the queue in the table, or adds it. Copies kind. */
struct sandbox_queue *sandbox_queue_of(struct sandbox_queue **table, const struct room *room,
                                       const struct tenant *tenant, const struct sandbox_kind *kind, bool placed);
void sandbox_queue_close(struct sandbox_queue **table, struct sandbox_queue *queue); /* It must be empty. */

/* Given this worker's vacancy, returns the vacancy above which another worker counts as much less busy. */
int64_t sandbox_queue_much_more(const struct room *room, int64_t vacancy);
/* Another worker is a better place for the next job if its vacancy exceeds these thresholds. */
struct vacancies sandbox_queue_thresholds(const struct sandbox_queue *queue);
/* Whether another worker is a better place for the next job, or might be because Redis has not been asked yet. */
bool sandbox_queue_prefers_others(const struct sandbox_queue *queue);
/* Whether the next job may wait on a worker that has no vacancy, because it would wait here in vain. */
bool sandbox_queue_may_wait_elsewhere(const struct sandbox_queue *queue);
/* Whether another worker should suspend idle sessions for these jobs, if none has a vacancy. */
bool sandbox_queue_may_suspend_elsewhere(const struct sandbox_queue *queue);
bool sandbox_queue_stays(const struct sandbox_queue *queue); /* Whether the next job should start here, once it can. */
bool sandbox_queue_has_room(const struct sandbox_queue *queue); /* Whether a new sandbox fits, or a spare is ready. */
