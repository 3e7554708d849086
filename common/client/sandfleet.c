/* The public interface: the asynchronous client on a private loop, which runs only inside these functions. */
#include "common/client/sandfleet.h"

#include <pthread.h>
#include <string.h>
#include <utlist.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/client/client.h"
#include "common/net/kafka/kafka.h"

#define UNCOLLECTED_MAX 4096
#define UNCOLLECTED_MAX_BYTES (32 * MIB) /* Past either, events are dropped and new jobs refused. */

struct sandfleet_reply {
    int kind;
    char *data;
    size_t size;
    void *tag;
    struct sandfleet_client *owner; /* While the job is under way. */
    struct sandfleet_reply *prev, *next;
};

struct sandfleet_client {
    uv_loop_t loop;
    uv_timer_t timeout;
    struct settings settings;
    struct client_options options;
    struct client *core; /* NULL until the first job. */
    struct sandfleet_reply *uncollected;
    size_t uncollected_count, uncollected_bytes, unfinished;
    struct error err;
};

const char *sandfleet_version(void) {
    return SANDFLEET_VERSION;
}

static void silence_log(void) {
    log_set_level(LOG_LEVEL_OFF);
}

sandfleet_client *sandfleet_new(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, silence_log);
    sandfleet_client *client = memory_zeroed(sizeof *client);
    text_list_add(&client->settings.namespaces, "sandfleet", strlen("sandfleet"));
    return client;
}

static void close_loop(sandfleet_client *client) {
    uv_close((uv_handle_t *)&client->timeout, NULL);
    uv_run(&client->loop, UV_RUN_DEFAULT);
    uv_loop_close(&client->loop);
}

void sandfleet_free(sandfleet_client *client) {
    if (!client)
        return;
    if (client->core) {
        client_close(client->core);
        close_loop(client);
    }
    sandfleet_reply *reply, *later;
    DL_FOREACH_SAFE (client->uncollected, reply, later)
        sandfleet_reply_free(reply);
    settings_free(&client->settings);
    free(client);
}

const char *sandfleet_error(const sandfleet_client *client) {
    return client->err.message;
}

static int status_of(const struct error *err) {
    return err->kind == ERROR_INVALID ? SANDFLEET_INVALID
           : err->kind == ERROR_FULL  ? SANDFLEET_FULL
                                      : SANDFLEET_UNAVAILABLE;
}

static int add_kafka_option(sandfleet_client *client, const char *name, const char *value) {
    scoped_text char *option = text_format("%s=%s", name, value);
    if (kafka_check_option(option, &client->err) < 0)
        return -1;
    text_list_add(&client->settings.kafka_options, option, strlen(option));
    return 0;
}

static int set_option(sandfleet_client *client, const char *name, const char *value) {
    if (client->core)
        return error_set(&client->err, ERROR_INVALID, "%s: options are set before the first job", name);
    if (strncmp(name, "kafka.", strlen("kafka.")) == 0)
        return add_kafka_option(client, name + strlen("kafka."), value);
    if (strcmp(name, "brokers") == 0) {
        free(client->settings.brokers);
        client->settings.brokers = *value ? text_copy(value) : NULL;
    } else if (strcmp(name, "namespace") == 0) {
        if (!namespace_is_valid(value))
            return error_set(&client->err, ERROR_INVALID, "namespace: expected 1 to 32 of a-z, 0-9 and -");
        text_list_free(&client->settings.namespaces);
        text_list_add(&client->settings.namespaces, value, strlen(value));
    } else if (strcmp(name, "wait") == 0) {
        int64_t wait_ms;
        if (!duration_parse(value, &wait_ms) || wait_ms < 1000)
            return error_set(&client->err, ERROR_INVALID, "wait: expected a time of at least 1s, such as 30s or 5m");
        client->options.wait_ms = wait_ms;
    } else {
        return error_set(&client->err, ERROR_INVALID, "there is no option %s", name);
    }
    return 0;
}

int sandfleet_set(sandfleet_client *client, const char *name, const char *value) {
    int outcome = name && value ? set_option(client, name, value)
                                : error_set(&client->err, ERROR_INVALID, "%s needs a value", name ? name : "an option");
    return outcome < 0 ? SANDFLEET_INVALID : SANDFLEET_OK;
}

static int connect_once(sandfleet_client *client) {
    if (client->core)
        return 0;
    if (!client->settings.brokers)
        return error_set(&client->err, ERROR_INVALID, "the option brokers is not set");
    int code = uv_loop_init(&client->loop);
    if (code < 0)
        return error_set(&client->err, ERROR_SYSTEM, "start an event loop: %s", uv_strerror(code));
    uv_timer_init(&client->loop, &client->timeout);
    client->core = client_open(&client->loop, &client->settings, &client->options, &client->err);
    if (!client->core)
        close_loop(client);
    return client->core ? 0 : -1;
}

static bool is_backed_up(const sandfleet_client *client) {
    return client->uncollected_count >= UNCOLLECTED_MAX || client->uncollected_bytes >= UNCOLLECTED_MAX_BYTES;
}

static void fill(sandfleet_reply *reply, const struct client_reply *source, const struct error *err) {
    reply->kind = err ? SANDFLEET_FAILURE : source->is_result ? SANDFLEET_RESULT : SANDFLEET_EVENT;
    reply->size = err ? strlen(err->message) : source->len;
    reply->data = memory_copy(err ? err->message : source->bytes, reply->size);
}

/* The loop stops after each ending, or it would go on to sleep when the ending came from a timer. */
static void on_call_reply(void *arg, const struct client_reply *source, const struct error *err) {
    sandfleet_reply *reply = arg;
    if (err)
        reply->owner->err = *err;
    if (err || source->is_result) {
        fill(reply, source, err);
        uv_stop(&reply->owner->loop);
    }
}

static void on_submitted_reply(void *arg, const struct client_reply *source, const struct error *err) {
    sandfleet_reply *reply = arg;
    sandfleet_client *client = reply->owner;
    if (err || source->is_result) {
        client->unfinished--;
    } else if (is_backed_up(client)) {
        return;
    } else {
        void *tag = reply->tag;
        reply = memory_zeroed(sizeof *reply);
        reply->tag = tag;
    }
    fill(reply, source, err);
    DL_APPEND(client->uncollected, reply);
    client->uncollected_count++;
    client->uncollected_bytes += reply->size;
    uv_stop(&client->loop);
}

/* The reply that will end the job. */
static sandfleet_reply *start(sandfleet_client *client, const void *job, size_t size, client_reply_fn *on_reply) {
    if (connect_once(client) < 0)
        return NULL;
    sandfleet_reply *reply = memory_zeroed(sizeof *reply);
    reply->owner = client;
    if (client_submit(client->core, job, size, on_reply, reply, &client->err))
        return reply;
    free(reply);
    return NULL;
}

int sandfleet_call(sandfleet_client *client, const void *job, size_t size, sandfleet_reply **result) {
    *result = NULL;
    sandfleet_reply *reply = start(client, job, size, on_call_reply);
    while (reply && !reply->kind)
        uv_run(&client->loop, UV_RUN_ONCE);
    if (reply && reply->kind == SANDFLEET_RESULT) {
        *result = reply;
        return SANDFLEET_OK;
    }
    sandfleet_reply_free(reply);
    return status_of(&client->err);
}

int sandfleet_submit(sandfleet_client *client, const void *job, size_t size, void *tag) {
    if (is_backed_up(client)) {
        error_set(&client->err, ERROR_FULL, "%zu replies are waiting for sandfleet_poll()", client->uncollected_count);
        return SANDFLEET_FULL;
    }
    sandfleet_reply *reply = start(client, job, size, on_submitted_reply);
    if (!reply)
        return status_of(&client->err);
    reply->tag = tag;
    client->unfinished++;
    uv_run(&client->loop, UV_RUN_NOWAIT);
    while (client_has_unsent(client->core))
        uv_run(&client->loop, UV_RUN_ONCE);
    return SANDFLEET_OK;
}

static void on_timeout(uv_timer_t *timeout) {
    uv_stop(timeout->loop);
}

int sandfleet_poll(sandfleet_client *client, int timeout_ms, sandfleet_reply **reply) {
    if (!client->uncollected && client->unfinished) {
        uv_update_time(&client->loop);
        if (timeout_ms >= 0)
            uv_timer_start(&client->timeout, on_timeout, (uint64_t)timeout_ms, 0);
        do
            uv_run(&client->loop, UV_RUN_ONCE);
        while (!client->uncollected && (timeout_ms < 0 || uv_is_active((uv_handle_t *)&client->timeout)));
        uv_timer_stop(&client->timeout);
    }
    *reply = client->uncollected;
    if (!*reply) {
        error_set(&client->err, ERROR_TRANSIENT, "%s",
                  client->unfinished ? "no reply came in time" : "no reply is expected");
        return SANDFLEET_EMPTY;
    }
    DL_DELETE(client->uncollected, *reply);
    client->uncollected_count--;
    client->uncollected_bytes -= (*reply)->size;
    return SANDFLEET_OK;
}

int sandfleet_reply_kind(const sandfleet_reply *reply) {
    return reply->kind;
}

const char *sandfleet_reply_data(const sandfleet_reply *reply) {
    return reply->data;
}

size_t sandfleet_reply_size(const sandfleet_reply *reply) {
    return reply->size;
}

void *sandfleet_reply_tag(const sandfleet_reply *reply) {
    return reply->tag;
}

void sandfleet_reply_free(sandfleet_reply *reply) {
    if (reply)
        free(reply->data);
    free(reply);
}
