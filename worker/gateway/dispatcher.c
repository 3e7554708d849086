#include "worker/gateway/dispatcher.h"

#include <assert.h>
#include <string.h>
#include <utlist.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/reply.h"
#include "worker/gateway/scope.h"

#define WORKER_CHECK_MS 1000

/* One namespace that the dispatcher serves. */
struct tenant {
    struct dispatcher *dispatcher;
    char *namespace;
    struct settings settings; /* The dispatcher's, with this namespace alone. */
    struct client *client;    /* NULL once stopped. */
    struct view_query *worker_check;
    bool lacks_workers, redis_failed; /* What the last check for workers found. */
    struct submission *held; /* Jobs that wait for a new check, since a worker may have started after the last. */
    struct tenant *next;
};

struct submission {
    struct tenant *tenant;
    const struct identity *identity;
    struct submission **slot, *own_slot;
    update_fn *on_update;
    void *arg;
    char *id, hash[65], trace[TRACE_SIZE];
    enum op op;
    struct holding place, bytes;
    struct buffer held;    /* The job, while it is in the tenant's list. */
    struct client *client; /* The client that has the call. tenant->client is cleared before that client closes. */
    struct client_call *call;
    struct submission *prev, *next;
};

static struct tenant *tenant_of(const struct dispatcher *dispatcher, const char *namespace) {
    struct tenant *tenant = dispatcher->tenants;
    while (tenant && strcmp(tenant->namespace, namespace) != 0)
        tenant = tenant->next;
    return tenant;
}

static struct buffer take_held_job(struct submission *submission) {
    struct buffer job = submission->held;
    submission->held = (struct buffer){0};
    if (job.len)
        DL_DELETE(submission->tenant->held, submission);
    return job;
}

/* Frees the submission, after passing on its last update if there is one. */
static void submission_end(struct submission *submission, struct job_update *update) {
    free(take_held_job(submission).data);
    assert(*submission->slot == submission && submission->tenant->dispatcher->submissions);
    limits_give_back(&submission->place);
    limits_give_back(&submission->bytes);
    *submission->slot = NULL;
    submission->tenant->dispatcher->submissions--;
    if (update && submission->on_update) {
        update->id = submission->id;
        submission->on_update(submission->arg, update);
    }
    free(submission->id);
    free(submission);
}

static void submission_fail(struct submission *submission, int status, const char *name, const char *message) {
    submission_end(submission, &(struct job_update){.error = &(struct dispatch_error){status, name, message}});
}

static void submission_fail_with(struct submission *submission, const struct error *err,
                                 struct client_failure failure) {
    struct dispatch_error error = {503, failure.lacks_workers ? "NoWorker" : "QueueUnavailable", err->message};
    if (err->kind == ERROR_FULL)
        error = (struct dispatch_error){429, "TooManyRequests", err->message};
    else if (err->kind == ERROR_INVALID)
        error = (struct dispatch_error){400, "InvalidJob", err->message};
    submission_end(submission, &(struct job_update){.error = &error, .was_sent = failure.was_sent});
}

static void on_reply(void *arg, const struct client_reply *reply, const struct error *err) {
    struct submission *submission = arg;
    if (err) {
        submission_fail_with(submission, err, client_failure_of(submission->client));
        return;
    }
    struct client_reply scoped = *reply;
    scope_reply(submission->identity, scoped.body, submission->id, submission->op == OP_HISTORY);
    scoped.bytes = *submission->identity->user ? NULL : scoped.bytes;
    struct job_update update = {.id = submission->id, .hash = submission->hash, .reply = &scoped};
    if (reply->is_result)
        submission_end(submission, &update);
    else if (submission->on_update)
        submission->on_update(submission->arg, &update);
}

static void on_accepted(void *arg) {
    struct submission *submission = arg;
    if (submission->on_update)
        submission->on_update(submission->arg, &(struct job_update){.id = submission->id, .hash = submission->hash});
}

static void follow_call(struct submission *submission) {
    submission->client = submission->tenant->client;
    client_on_accepted(submission->call, on_accepted);
    client_set_trace(submission->call, submission->trace);
}

static void submission_send(struct submission *submission, const struct buffer *job) {
    struct error err;
    if (!submission->tenant->client)
        submission_fail(submission, 503, "QueueUnavailable", "the gateway is stopping; the job was not sent");
    else if ((submission->call =
                  client_submit(submission->tenant->client, job->data, job->len, on_reply, submission, &err)))
        follow_call(submission);
    else
        submission_fail_with(submission, &err, (struct client_failure){0});
}

static void release_held(struct tenant *tenant) {
    scoped_text char *message =
        text_format("no worker of the namespace %s is alive; the job was not sent", tenant->namespace);
    while (tenant->held) {
        struct submission *submission = tenant->held;
        scoped_buffer struct buffer job =
            take_held_job(submission); // NOLINT(clang-analyzer-unix.Malloc): each leaves the list.
        if (tenant->lacks_workers)
            submission_fail(submission, 503, "NoWorker", message);
        else
            submission_send(submission, &job);
    }
}

/* If Redis cannot say, jobs go out, and the client's own timeout bounds the wait. */
static void on_workers_listed(void *arg, json_t *answer, const struct error *err) {
    struct tenant *tenant = arg;
    tenant->worker_check = NULL;
    tenant->redis_failed = err != NULL;
    tenant->lacks_workers = !err && !json_array_size(value_get(answer, "workers"));
    client_note_workers(tenant->client, err ? WORKERS_UNKNOWN : tenant->lacks_workers ? WORKERS_ABSENT : WORKERS_ALIVE);
    release_held(tenant);
}

static void check_workers(struct tenant *tenant) {
    if (!tenant->worker_check)
        tenant->worker_check = view_fleet(tenant->dispatcher->view, tenant->namespace, on_workers_listed, tenant);
}

static void on_worker_check_due(uv_timer_t *timer) {
    for (struct tenant *tenant = ((struct dispatcher *)timer->data)->tenants; tenant; tenant = tenant->next)
        check_workers(tenant);
}

bool dispatcher_lacks_workers(struct dispatcher *dispatcher, const char *namespace) {
    return tenant_of(dispatcher, namespace)->lacks_workers;
}

const struct dispatch_error *dispatcher_readiness(struct dispatcher *dispatcher) {
    static const struct dispatch_error no_worker = {503, "NoWorker", "no worker is alive"};
    static const struct dispatch_error no_redis = {503, "RedisUnavailable", "Redis does not answer"};
    static const struct dispatch_error no_kafka = {503, "QueueUnavailable",
                                                   "Kafka does not answer, or lacks the topics"};
    const struct dispatch_error *error = NULL;
    for (const struct tenant *tenant = dispatcher->tenants; tenant; tenant = tenant->next) {
        error = tenant->redis_failed                                ? &no_redis
                : tenant->lacks_workers                             ? &no_worker
                : tenant->client && client_is_ready(tenant->client) ? NULL
                                                                    : &no_kafka;
        if (!error)
            break;
    }
    return error;
}

/* Encodes the job into `bytes`, and reads it as a worker will. */
static enum job_reading read_job(struct job *read, const struct submission *submission, const json_t *job,
                                 enum encoding encoding, struct buffer *bytes, struct error *err) {
    bytes->len = 0;
    codec_encode(encoding, job, bytes);
    const json_t *session = value_get(job, "session");
    scoped_text char *digits =
        json_is_integer(session) ? text_format("%" JSON_INTEGER_FORMAT, json_integer_value(session)) : NULL;
    const char *key = digits ? digits : value_get_text(job, "session");
    struct job_source source = {.namespace = submission->tenant->namespace,
                                .control = op_is_for_control(job),
                                .key = key,
                                .key_len = key ? strlen(key) : 0,
                                .value = bytes->data,
                                .value_len = bytes->len};
    return job_read(read, &source, err);
}

/* Ends the submission with the rejection that a worker would give. */
static void reject(struct submission *submission, const struct job *read, const char *name, const char *message) {
    scoped_json json_t *result = result_failure("rejected", name, message);
    scoped_buffer struct buffer bytes = {0};
    reply_encode_result(read, result, &bytes);
    scoped_json json_t *body = must(codec_decode(read->encoding, bytes.data, bytes.len, &(struct error){0}));
    submission_end(submission,
                   &(struct job_update){.reply = &(struct client_reply){true, bytes.data, bytes.len, body}});
}

/* Leaves in `bytes` what is to be sent, or ends the submission and returns false. */
static bool prepare(struct submission *submission, json_t *job, enum encoding encoding, struct buffer *bytes) {
    const char *user = submission->identity->user;
    struct error err;
    __attribute__((cleanup(job_clear))) struct job read, scoped = {0};
    enum job_reading reading = read_job(&read, submission, job, encoding, bytes, &err);
    submission->id = reading == JOB_UNREADABLE ? NULL : text_copy(read.id);
    submission->op = read.op;
    if (bytes->len > RECORD_MAX_BYTES)
        submission_fail(submission, 413, "TooLarge", "the job is larger than the limit of 900 KiB");
    else if (reading == JOB_UNREADABLE)
        submission_fail(submission, 400, "InvalidJob", err.message);
    else if (reading == JOB_REJECTED)
        reject(submission, &read, "InvalidJob", err.message);
    else if (read.reply_to && value_get(job, "reply_to"))
        reject(submission, &read, "InvalidJob", "reply_to: the gateway reads the replies itself");
    else if (*user && read.user && strcmp(read.user, user) != 0)
        reject(submission, &read, "WrongUser", "user: the key is another user's");
    else if (scope_job(submission->identity, job, &read, &err) < 0 ||
             (*user && read_job(&scoped, submission, job, encoding, bytes, &err) != JOB_VALID))
        reject(submission, &read, err.kind == ERROR_GONE ? "InvalidUri" : "InvalidJob", err.message);
    else {
        memcpy(submission->hash, *user ? scoped.hash : read.hash, sizeof submission->hash);
        return true;
    }
    return false;
}

void dispatcher_submit(struct dispatcher *dispatcher, const struct identity *identity, const char *trace, json_t *job,
                       enum encoding encoding, struct submission **slot, update_fn *on_update, void *arg) {
    struct tenant *tenant = tenant_of(dispatcher, identity->namespace);
    assert(tenant && !(slot && *slot));
    struct submission *submission = memory_zeroed(sizeof *submission);
    *submission = (struct submission){.tenant = tenant,
                                      .identity = identity,
                                      .slot = slot ? slot : &submission->own_slot,
                                      .on_update = on_update,
                                      .arg = arg};
    *submission->slot = submission;
    dispatcher->submissions++;
    trace_read(submission->trace, trace, trace ? strlen(trace) : 0);
    if (!value_get(job, "id")) {
        char id[33];
        random_hex(id, sizeof id - 1);
        json_object_set_new(job, "id", json_string(id));
    }
    scoped_buffer struct buffer bytes = {0};
    if (!prepare(submission, job, encoding, &bytes))
        return;
    struct limits *limits = &dispatcher->limits;
    bool control = op_traits(submission->op)->signal;
    enum limit places = control ? LIMIT_CONTROL_JOBS : LIMIT_JOBS,
               room = control ? LIMIT_CONTROL_BYTES : LIMIT_JOB_BYTES;
    struct error err;
    if (limits_take(limits, identity, places, 1, &submission->place, &err) < 0 ||
        limits_take(limits, identity, room, bytes.len, &submission->bytes, &err) < 0) {
        submission_fail_with(submission, &err, (struct client_failure){0});
    } else if (tenant->lacks_workers && on_update) {
        submission->held = bytes;
        bytes = (struct buffer){0};
        DL_APPEND(tenant->held, submission);
        check_workers(tenant);
    } else {
        submission_send(submission, &bytes);
    }
}

void submission_abandon(struct submission **slot) {
    if (*slot && (*slot)->call)
        client_abandon((*slot)->call);
    if (*slot)
        submission_end(*slot, NULL);
}

void dispatcher_cancel(struct dispatcher *dispatcher, const struct identity *identity, const char *id) {
    scoped_json json_t *job = value_pack("{ssss}", "op", op_name(OP_CANCEL), "target", id);
    dispatcher_submit(dispatcher, identity, NULL, job, ENCODING_JSON, NULL, NULL, NULL);
}

void submission_cancel(struct submission **slot) {
    if (!*slot)
        return;
    struct dispatcher *dispatcher = (*slot)->tenant->dispatcher;
    const struct identity *identity = (*slot)->identity;
    scoped_text char *id = text_copy((*slot)->id);
    submission_abandon(slot);
    dispatcher_cancel(dispatcher, identity, id);
}

static void on_waiting(void *arg, const char *reason) {
    log_warn("waiting", "{ssss}", "namespace", ((struct tenant *)arg)->namespace, "reason", reason);
}

int dispatcher_add_namespace(struct dispatcher *dispatcher, const char *namespace, struct error *err) {
    if (tenant_of(dispatcher, namespace))
        return 0;
    struct tenant *tenant = memory_zeroed(sizeof *tenant);
    *tenant =
        (struct tenant){.dispatcher = dispatcher, .namespace = text_copy(namespace), .settings = *dispatcher->settings};
    tenant->settings.namespaces = (struct text_list){&tenant->namespace, 1};
    tenant->lacks_workers = uv_is_active((uv_handle_t *)&dispatcher->worker_check);
    LL_APPEND(dispatcher->tenants, tenant);
    struct client_options options = {
        .wait_ms = dispatcher->wait_ms, .unlimited = true, .forgetful = true, .waiting = on_waiting, .arg = tenant};
    if (!(tenant->client = client_open(dispatcher->loop, &tenant->settings, &options, err)))
        return -1;
    client_is_ready(tenant->client); /* So that the first job need not wait for the look-ups. */
    return 0;
}

struct dispatcher *dispatcher_open(uv_loop_t *loop, const struct settings *settings, int64_t wait_ms,
                                   struct error *err) {
    struct dispatcher *dispatcher = memory_zeroed(sizeof *dispatcher);
    *dispatcher = (struct dispatcher){.loop = loop, .settings = settings, .wait_ms = wait_ms};
    limits_init(&dispatcher->limits, settings);
    uv_timer_init(loop, &dispatcher->worker_check);
    dispatcher->worker_check.data = dispatcher;
    if (!(dispatcher->store = store_open(loop, settings, err)) ||
        (settings->redis && !(dispatcher->view = view_open(loop, settings->redis, err)))) {
        dispatcher_close(dispatcher);
        return NULL;
    }
    store_start_watch(dispatcher->store);
    if (dispatcher->view && !settings->embedded)
        uv_timer_start(&dispatcher->worker_check, on_worker_check_due, 0, WORKER_CHECK_MS);
    return dispatcher;
}

void dispatcher_stop(struct dispatcher *dispatcher) {
    uv_timer_stop(&dispatcher->worker_check);
    for (struct tenant *tenant = dispatcher->tenants; tenant; tenant = tenant->next) {
        struct client *client = tenant->client;
        view_abandon(tenant->worker_check);
        tenant->worker_check = NULL;
        tenant->client = NULL;
        tenant->lacks_workers = false;
        release_held(tenant);
        if (client)
            client_close(client);
    }
}

static void on_closed(uv_handle_t *worker_check) {
    struct dispatcher *dispatcher = worker_check->data;
    for (struct tenant *tenant = dispatcher->tenants, *next; tenant; tenant = next) {
        next = tenant->next;
        free(tenant->namespace);
        free(tenant);
    }
    limits_free(&dispatcher->limits);
    free(dispatcher);
}

void dispatcher_close(struct dispatcher *dispatcher) {
    dispatcher_stop(dispatcher);
    if (dispatcher->view)
        view_close(dispatcher->view);
    if (dispatcher->store)
        store_close(dispatcher->store);
    uv_close((uv_handle_t *)&dispatcher->worker_check, on_closed);
}
