#include "worker/gateway/hub.h"

#include <string.h>
#include <utlist.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/reply.h"
#include "worker/gateway/scope.h"

#define CENSUS_MS 1000
#define HELD_MAX_BYTES (32 * MIB)

struct tenant {
    struct hub *hub;
    char *namespace;
    struct settings settings; /* The hub's, with this namespace alone. */
    struct client *client;    /* NULL once stopped. */
    struct view_query *census;
    bool vacant, unknown; /* The latter if Redis did not answer. */
    struct order *held;   /* Until a new census, because a worker may have come since the last. */
    size_t held_bytes;
    struct tenant *next;
};

struct order {
    struct tenant *tenant;
    const struct identity *identity;
    struct order **slot, *own_slot;
    news_fn *on_news;
    void *arg;
    char *id, hash[65], trace[TRACE_SIZE];
    enum op op;
    struct buffer held;    /* The job, while it is in the tenant's list. */
    struct client *client; /* The call's, which the tenant forgets before it is closed. */
    struct client_call *call;
    struct order *prev, *next;
};

static struct tenant *tenant_of(const struct hub *hub, const char *namespace) {
    struct tenant *tenant = hub->tenants;
    while (tenant && strcmp(tenant->namespace, namespace) != 0)
        tenant = tenant->next;
    return tenant;
}

static struct buffer unhold(struct order *order) {
    struct buffer job = order->held;
    order->held = (struct buffer){0};
    if (job.len)
        DL_DELETE(order->tenant->held, order);
    order->tenant->held_bytes -= job.len;
    return job;
}

/* With news, which is the last. */
static void order_end(struct order *order, struct news *news) {
    free(unhold(order).data);
    *order->slot = NULL;
    order->tenant->hub->orders--;
    if (news && order->on_news) {
        news->id = order->id;
        order->on_news(order->arg, news);
    }
    free(order->id);
    free(order);
}

static void order_fail(struct order *order, int status, const char *name, const char *message) {
    order_end(order, &(struct news){.fault = &(struct fault){status, name, message}});
}

static void order_fail_with(struct order *order, const struct error *err, struct client_failure failure) {
    struct fault fault = {503, failure.lacks_workers ? "NoWorker" : "QueueUnavailable", err->message};
    if (err->kind == ERROR_FULL)
        fault = (struct fault){429, "TooManyRequests", err->message};
    else if (err->kind == ERROR_INVALID)
        fault = (struct fault){400, "InvalidJob", err->message};
    order_end(order, &(struct news){.fault = &fault, .was_sent = failure.was_sent});
}

static void on_reply(void *arg, const struct client_reply *reply, const struct error *err) {
    struct order *order = arg;
    if (err) {
        order_fail_with(order, err, client_failure_of(order->client));
        return;
    }
    struct client_reply scoped = *reply;
    scope_reply(order->identity, scoped.body, order->id, order->op == OP_HISTORY);
    scoped.bytes = *order->identity->user ? NULL : scoped.bytes;
    struct news news = {.id = order->id, .hash = order->hash, .reply = &scoped};
    if (reply->is_result)
        order_end(order, &news);
    else if (order->on_news)
        order->on_news(order->arg, &news);
}

static void on_accepted(void *arg) {
    struct order *order = arg;
    if (order->on_news)
        order->on_news(order->arg, &(struct news){.id = order->id, .hash = order->hash});
}

static void follow_call(struct order *order) {
    order->client = order->tenant->client;
    client_on_accepted(order->call, on_accepted);
    client_set_trace(order->call, order->trace);
}

static void order_send(struct order *order, const struct buffer *job) {
    struct error err;
    if (!order->tenant->client)
        order_fail(order, 503, "QueueUnavailable", "the gateway is stopping; the job was not sent");
    else if ((order->call = client_submit(order->tenant->client, job->data, job->len, on_reply, order, &err)))
        follow_call(order);
    else
        order_fail_with(order, &err, (struct client_failure){0});
}

static void release_held(struct tenant *tenant) {
    scoped_text char *message =
        text_format("no worker of the namespace %s is alive; the job was not sent", tenant->namespace);
    while (tenant->held) {
        struct order *order = tenant->held;
        scoped_buffer struct buffer job = unhold(order); // NOLINT(clang-analyzer-unix.Malloc): each leaves the list.
        if (tenant->vacant)
            order_fail(order, 503, "NoWorker", message);
        else
            order_send(order, &job);
    }
}

/* If Redis cannot say, jobs go out, and the client's own patience bounds the wait. */
static void on_census(void *arg, json_t *answer, const struct error *err) {
    struct tenant *tenant = arg;
    tenant->census = NULL;
    tenant->unknown = err != NULL;
    tenant->vacant = !err && !json_array_size(value_get(answer, "workers"));
    release_held(tenant);
}

static void take_census(struct tenant *tenant) {
    if (!tenant->census)
        tenant->census = view_fleet(tenant->hub->view, tenant->namespace, on_census, tenant);
}

static void on_census_due(uv_timer_t *timer) {
    for (struct tenant *tenant = ((struct hub *)timer->data)->tenants; tenant; tenant = tenant->next)
        take_census(tenant);
}

bool hub_is_vacant(struct hub *hub, const char *namespace) {
    return tenant_of(hub, namespace)->vacant;
}

const struct fault *hub_readiness(struct hub *hub) {
    static const struct fault no_worker = {503, "NoWorker", "no worker is alive"};
    static const struct fault no_redis = {503, "RedisUnavailable", "Redis does not answer"};
    static const struct fault no_kafka = {503, "QueueUnavailable", "Kafka does not answer, or lacks the topics"};
    const struct fault *fault = NULL;
    for (const struct tenant *tenant = hub->tenants; tenant; tenant = tenant->next) {
        fault = tenant->unknown                                     ? &no_redis
                : tenant->vacant                                    ? &no_worker
                : tenant->client && client_is_ready(tenant->client) ? NULL
                                                                    : &no_kafka;
        if (!fault)
            break;
    }
    return fault;
}

/* Encodes the job into `bytes`, and reads it as a worker will. */
static enum job_reading read_job(struct job *read, const struct order *order, const json_t *job, enum encoding encoding,
                                 struct buffer *bytes, struct error *err) {
    bytes->len = 0;
    codec_encode(encoding, job, bytes);
    const json_t *session = value_get(job, "session");
    scoped_text char *digits =
        json_is_integer(session) ? text_format("%" JSON_INTEGER_FORMAT, json_integer_value(session)) : NULL;
    const char *key = digits ? digits : value_get_text(job, "session");
    struct job_source source = {.namespace = order->tenant->namespace,
                                .control = op_is_for_control(job),
                                .key = key,
                                .key_len = key ? strlen(key) : 0,
                                .value = bytes->data,
                                .value_len = bytes->len};
    return job_read(read, &source, err);
}

/* With the result that a worker would give. */
static void reject(struct order *order, const struct job *read, const char *name, const char *message) {
    scoped_json json_t *result = result_failure("rejected", name, message);
    scoped_buffer struct buffer bytes = {0};
    reply_encode_result(read, result, &bytes);
    scoped_json json_t *body = must(codec_decode(read->encoding, bytes.data, bytes.len, &(struct error){0}));
    order_end(order, &(struct news){.reply = &(struct client_reply){true, bytes.data, bytes.len, body}});
}

/* Leaves in `bytes` what is to be sent, or ends the order and returns false. */
static bool prepare(struct order *order, json_t *job, enum encoding encoding, struct buffer *bytes) {
    const char *user = order->identity->user;
    struct error err;
    __attribute__((cleanup(job_clear))) struct job read, scoped = {0};
    enum job_reading reading = read_job(&read, order, job, encoding, bytes, &err);
    order->id = reading == JOB_UNREADABLE ? NULL : text_copy(read.id);
    order->op = read.op;
    if (bytes->len > RECORD_MAX_BYTES)
        order_fail(order, 413, "TooLarge", "the job is larger than the limit of 900 KiB");
    else if (reading == JOB_UNREADABLE)
        order_fail(order, 400, "InvalidJob", err.message);
    else if (reading == JOB_REJECTED)
        reject(order, &read, "InvalidJob", err.message);
    else if (read.reply_to && value_get(job, "reply_to"))
        reject(order, &read, "InvalidJob", "reply_to: the gateway reads the replies itself");
    else if (*user && read.user && strcmp(read.user, user) != 0)
        reject(order, &read, "WrongUser", "user: the key is another user's");
    else if (scope_job(order->identity, job, &read, &err) < 0 ||
             (*user && read_job(&scoped, order, job, encoding, bytes, &err) != JOB_VALID))
        reject(order, &read, err.kind == ERROR_GONE ? "InvalidUri" : "InvalidJob", err.message);
    else {
        memcpy(order->hash, *user ? scoped.hash : read.hash, sizeof order->hash);
        return true;
    }
    return false;
}

void hub_order(struct hub *hub, const struct identity *identity, const char *trace, json_t *job, enum encoding encoding,
               struct order **slot, news_fn *on_news, void *arg) {
    struct tenant *tenant = tenant_of(hub, identity->namespace);
    struct order *order = memory_zeroed(sizeof *order);
    *order = (struct order){
        .tenant = tenant, .identity = identity, .slot = slot ? slot : &order->own_slot, .on_news = on_news, .arg = arg};
    *order->slot = order;
    hub->orders++;
    trace_read(order->trace, trace, trace ? strlen(trace) : 0);
    if (!value_get(job, "id")) {
        char id[33];
        random_hex(id, sizeof id - 1);
        json_object_set_new(job, "id", json_string(id));
    }
    scoped_buffer struct buffer bytes = {0};
    if (!prepare(order, job, encoding, &bytes))
        return;
    /* Control jobs have room on top, since the others may be waiting for them. */
    size_t most = (size_t)hub->settings->max_requests * (op_traits(order->op)->control ? 2 : 1);
    if (hub->orders > most || tenant->held_bytes > HELD_MAX_BYTES) {
        scoped_text char *message = text_format("%zu jobs are waiting, which is the limit", hub->orders - 1);
        order_fail(order, 429, "TooManyRequests", message);
    } else if (tenant->vacant) {
        order->held = bytes;
        tenant->held_bytes += bytes.len;
        bytes = (struct buffer){0};
        DL_APPEND(tenant->held, order);
        take_census(tenant);
    } else {
        order_send(order, &bytes);
    }
}

void order_abandon(struct order **slot) {
    if (*slot && (*slot)->call)
        client_abandon((*slot)->call);
    if (*slot)
        order_end(*slot, NULL);
}

void order_cancel(struct order **slot) {
    if (!*slot)
        return;
    struct hub *hub = (*slot)->tenant->hub;
    const struct identity *identity = (*slot)->identity;
    scoped_json json_t *job = value_pack("{ssss}", "op", op_name(OP_CANCEL), "target", (*slot)->id);
    order_abandon(slot);
    hub_order(hub, identity, NULL, job, ENCODING_JSON, NULL, NULL, NULL);
}

static void on_waiting(void *arg, const char *reason) {
    log_warn("waiting", "{ssss}", "namespace", ((struct tenant *)arg)->namespace, "reason", reason);
}

int hub_add_namespace(struct hub *hub, const char *namespace, struct error *err) {
    if (tenant_of(hub, namespace))
        return 0;
    struct tenant *tenant = memory_zeroed(sizeof *tenant);
    *tenant = (struct tenant){.hub = hub, .namespace = text_copy(namespace), .settings = *hub->settings};
    tenant->settings.namespaces = (struct text_list){&tenant->namespace, 1};
    tenant->vacant = uv_is_active((uv_handle_t *)&hub->census);
    LL_APPEND(hub->tenants, tenant);
    struct client_options options = {.wait_ms = hub->wait_ms,
                                     .max_jobs = (size_t)hub->settings->max_requests,
                                     .forgetful = true,
                                     .waiting = on_waiting,
                                     .arg = tenant};
    if (!(tenant->client = client_open(hub->loop, &tenant->settings, &options, err)))
        return -1;
    client_is_ready(tenant->client); /* So that the first job need not wait for the look-ups. */
    return 0;
}

struct hub *hub_open(uv_loop_t *loop, const struct settings *settings, int64_t wait_ms, struct error *err) {
    struct hub *hub = memory_zeroed(sizeof *hub);
    *hub = (struct hub){.loop = loop, .settings = settings, .wait_ms = wait_ms};
    uv_timer_init(loop, &hub->census);
    hub->census.data = hub;
    if (!(hub->store = store_open(loop, settings, err)) ||
        (settings->redis && !(hub->view = view_open(loop, settings->redis, err)))) {
        hub_close(hub);
        return NULL;
    }
    if (hub->view && !settings->embedded)
        uv_timer_start(&hub->census, on_census_due, 0, CENSUS_MS);
    return hub;
}

void hub_stop(struct hub *hub) {
    uv_timer_stop(&hub->census);
    for (struct tenant *tenant = hub->tenants; tenant; tenant = tenant->next) {
        struct client *client = tenant->client;
        view_abandon(tenant->census);
        tenant->census = NULL;
        tenant->client = NULL;
        tenant->vacant = false;
        release_held(tenant);
        if (client)
            client_close(client);
    }
}

static void on_closed(uv_handle_t *census) {
    struct hub *hub = census->data;
    for (struct tenant *tenant = hub->tenants, *next; tenant; tenant = next) {
        next = tenant->next;
        free(tenant->namespace);
        free(tenant);
    }
    free(hub);
}

void hub_close(struct hub *hub) {
    hub_stop(hub);
    if (hub->view)
        view_close(hub->view);
    if (hub->store)
        store_close(hub->store);
    uv_close((uv_handle_t *)&hub->census, on_closed);
}
