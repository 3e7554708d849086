/* Forks a sandbox: one job copies its session, and then one for each copy starts it with a deadline of its own.
 * A copy whose id the caller does not get is closed, since it may have no deadline. */
#include <string.h>

#include "common/base/clock.h"
#include "worker/gateway/e2b/routes.h"

#define COPIES_MAX 64 /* The limit of a job's `into`. */
#define DEFAULT_TIMEOUT_S 15

struct forking {
    char *template;
    const char *on_deadline;
    double timeout_s;
    size_t count, pending;
    bool is_forked;
    struct copy {
        struct request *request;
        char id[E2B_ID_SIZE];
        struct submission *submission;
        json_t *outcome;
    } copies[COPIES_MAX];
};

static void free_forking(void *state) {
    struct forking *forking = state;
    for (size_t i = 0; i < forking->count; i++) {
        submission_abandon(&forking->copies[i].submission);
        json_decref(forking->copies[i].outcome);
    }
    free(forking->template);
    free(forking);
}

static void close_copy(struct dispatcher *dispatcher, const struct identity *identity, const char *id) {
    scoped_json json_t *job = value_pack("{ssss}", "op", "close", "session", id);
    dispatcher_submit(dispatcher, identity, NULL, job, ENCODING_MSGPACK, NULL, NULL, NULL);
}

/* A `fork` job whose request has ended. */
struct abandoned {
    struct dispatcher *dispatcher;
    const struct identity *identity;
    json_t *job;
};

static void close_copies(const struct abandoned *fork) {
    size_t i;
    json_t *name;
    json_array_foreach (value_get(fork->job, "into"), i, name)
        close_copy(fork->dispatcher, fork->identity, json_string_value(name));
}

static void on_abandoned_update(void *arg, const struct job_update *update) {
    struct abandoned *fork = arg;
    if (update->error)
        dispatcher_cancel(fork->dispatcher, fork->identity, value_get_text(fork->job, "id"));
    else if (!update->reply || !update->reply->is_result)
        return;
    if (update->error || value_has_text(update->reply->body, "status", "ok"))
        close_copies(fork);
    json_decref(fork->job);
    free(fork);
}

/* Closes the copies of an abandoned fork. If they may not exist yet, it first sends the same job again: the repeat has
 * no further effect, and its result shows that the fork is over. */
static void undo(struct request *request) {
    const struct forking *forking = request->e2b->state;
    struct abandoned fork = {request->gateway->dispatcher, request->identity, request->e2b->job};
    if (forking->is_forked) {
        close_copies(&fork);
        return;
    }
    struct abandoned *kept = memory_zeroed(sizeof *kept);
    *kept = fork;
    scoped_json json_t *job = must(json_deep_copy(json_incref(kept->job)));
    dispatcher_submit(fork.dispatcher, fork.identity, request->trace, job, ENCODING_MSGPACK, NULL, on_abandoned_update,
                      kept);
}

static void on_paused(struct request *request) {
    request->e2b->on_ended = NULL;
    e2b_fail_paused(request);
}

static json_t *failure(int status, const char *message) {
    return value_pack("{s{siso}}", "error", "code", status, "message", value_text(message, strlen(message)));
}

static json_t *outcome_of(const struct copy *copy, const struct job_update *update) {
    const struct forking *forking = copy->request->e2b->state;
    if (update->error)
        return failure(update->error->status, update->error->message);
    const json_t *result = update->reply->body;
    const char *message = value_get_text(value_get(result, "error"), "message");
    if (value_has_text(result, "status", "ok"))
        return value_pack("{so}", "sandbox", e2b_describe_access(copy->request, copy->id, forking->template));
    return failure(value_has_text(result, "status", "rejected") ? 400 : 503, message ? message : "");
}

static void on_opened(void *arg, const struct job_update *update) {
    struct copy *copy = arg;
    struct forking *forking = copy->request->e2b->state;
    if (copy->submission)
        return;
    copy->outcome = outcome_of(copy, update);
    if (value_get(copy->outcome, "error"))
        close_copy(copy->request->gateway->dispatcher, copy->request->identity, copy->id);
    if (--forking->pending)
        return;
    copy->request->e2b->on_ended = NULL;
    scoped_json json_t *outcomes = must(json_array());
    for (size_t i = 0; i < forking->count; i++)
        json_array_append(outcomes, forking->copies[i].outcome);
    request_send(copy->request, 201, outcomes);
}

static void on_forked(struct request *request, const struct client_reply *result) {
    struct forking *forking = request->e2b->state;
    if (e2b_refuse_failure(request, result)) {
        request->e2b->on_ended = NULL;
        return;
    }
    forking->is_forked = true;
    forking->pending = forking->count;
    for (struct copy *copy = forking->copies; copy < forking->copies + forking->count; copy++) {
        scoped_json json_t *job = value_pack("{sssssbsfss}", "op", "open", "session", copy->id, "continues", true,
                                             "deadline_s", forking->timeout_s, "on_deadline", forking->on_deadline);
        dispatcher_submit(request->gateway->dispatcher, request->identity, request->trace, job, ENCODING_MSGPACK,
                          &copy->submission, on_opened, copy);
    }
}

static void copy_session(struct request *request, json_t *session) {
    int64_t count = value_get(request->kept, "count") ? value_get_int(request->kept, "count", 0) : 1;
    double timeout_s;
    if (!e2b_read_seconds(request, request->kept, "timeout", DEFAULT_TIMEOUT_S, &timeout_s))
        return;
    if (count < 1 || count > COPIES_MAX) {
        exchange_fail(request->exchange, 400, "BadRequest", "count: must be a whole number from 1 to %d", COPIES_MAX);
        return;
    }
    struct forking *forking = request->e2b->state = memory_zeroed(sizeof *forking);
    request->e2b->free_state = free_forking;
    request->e2b->on_paused = on_paused;
    request->e2b->on_ended = undo;
    forking->template = text_copy(e2b_template_of(session));
    forking->on_deadline = value_has_text(session, "on_deadline", "suspend") ? "suspend" : "close";
    forking->timeout_s = timeout_s;
    forking->count = (size_t)count;
    json_t *names = must(json_array());
    for (struct copy *copy = forking->copies; copy < forking->copies + count; copy++) {
        copy->request = request;
        e2b_id_make(copy->id, request->identity, e2b_id_is_public(request->e2b->id), clock_wall_ms());
        json_array_append_new(names, json_string(copy->id));
    }
    e2b_submit(request, value_pack("{ssso}", "op", "fork", "into", names), on_forked);
}

void e2b_route_fork(struct request *request) {
    e2b_read_and_find(request, copy_session);
}
