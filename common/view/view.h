/* What Redis knows of a namespace, for those who are not workers. It writes nothing but the tickets of forwarded
 * ports. Loop thread only.
 *
 * It connects for a namespace when it is first asked about it, and again after a fault. Under Sentinel or on a cluster,
 * a query waits through a failover for as long as it may. Times are milliseconds since 1970. */
#pragma once

#include <uv.h>

#include "common/base/value.h"

struct view;
struct view_query;

/* Runs once, within 6 s, never before the call returns, and not after view_abandon(). The answer is lent, and
 * may be changed. */
typedef void view_fn(void *arg, json_t *answer, const struct error *err);

/* ERROR_INVALID for a bad URL, which is never quoted. */
struct view *view_open(uv_loop_t *loop, const char *url, struct error *err);

/* `workers`: those whose lease is running, each with `id`, `sites` and maybe `draining`, `unhealthy` and the `room`
 * that it last reported. `sessions`, `sandboxes`: how many there are. `demand`: against the capacity, as a ratio.
 * `busy_workers`: how many run a job and do not drain. */
struct view_query *view_fleet(struct view *view, const char *namespace, view_fn *done, void *arg);

struct session_filter {
    const char *prefix, *after; /* Of the names. Each may be NULL. */
    int limit;                  /* 1 to 1000. */
    const json_t *labels;       /* A map of texts, all of which a session must have. Or NULL. */
    const char *user;           /* NULL for any. */
    enum { SESSIONS_ALL, SESSIONS_ACTIVE, SESSIONS_SUSPENDED } which; /* The last are those with `suspended_by`. */
    bool descending;
};

/* `sessions`: those that pass the filter, in the order of their names, without the lost ones. `next`: the `after` of
 * the next page, if there may be one. A call examines 5000 sessions or 1 MiB of labels at most, so even a short page
 * can have it. Each has `session`, `state` (`idle`, `busy`, `suspended` or `lost`) and, where they apply, `user`,
 * `sandbox` (its options), `job`, `worker`, `idle_at`, `cause`, `labels`, `created_at`, `deadline_at`, `on_deadline`,
 * `suspended_at` and `suspended_by` (`request` or `deadline`). */
struct view_query *view_sessions(struct view *view, const char *namespace, const struct session_filter *filter,
                                 view_fn *done, void *arg);
/* The same with that one session, lost or not, or with none. */
struct view_query *view_session(struct view *view, const char *namespace, const char *name, view_fn *done, void *arg);
/* `job`, if the id is taken or used up: `hash`, `running`, `caption` (`op`, `session`, `meta`) and maybe `result`,
 * which if it is large has only `stored`, its uri in the store. `refusal`, if a record with that id got a result that
 * did not use it up: the same of the latest, with the record's `time`. */
struct view_query *view_job(struct view *view, const char *namespace, const char *id, view_fn *done, void *arg);
/* Chooses a worker for a connection to a session's port, and leaves it a ticket that lasts 30 s. `wanted` is taken, and
 * has the session's `name`, its `user` (empty for any), the `port`, the `ticket`'s id and `key`, and the workers
 * already `tried`. The answer has the session's `state` (or `absent`), and maybe the `cause` of its loss. With a
 * sandbox, it has a `worker` (`id`, `address`) if there is one, and `unaddressed` if one was passed over for want of an
 * address. */
struct view_query *view_ticket(struct view *view, const char *namespace, json_t *wanted, view_fn *done, void *arg);

void view_abandon(struct view_query *query); /* Takes it, or NULL. */
void view_close(struct view *view);          /* Takes it. Pending queries fail before this returns. */
