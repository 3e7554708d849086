#include "common/net/kafka/kafka.h"

#include <assert.h>
#include <inttypes.h>
#include <pthread.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/net/kafka/log.h"
#include "common/net/kafka/oidc.h"

/* A queue signals only when it stops being empty, and a group member must poll even when nothing comes. */
#define WATCH_INTERVAL_MS 500
#define CLOSE_MAX_S 5

enum audience { BOTH, PRODUCERS, CONSUMERS };

struct preset {
    enum audience audience;
    const char *name, *value;
};

static const struct preset presets[] = {
    {BOTH, "client.id", "sandfleet"},
    {BOTH, "socket.nagle.disable", "true"},
    {BOTH, "socket.keepalive.enable", "true"},
    {BOTH, "socket.connection.setup.timeout.ms", "10000"},
    {BOTH, "reconnect.backoff.ms", "50"},
    {BOTH, "reconnect.backoff.max.ms", "1000"},
    {BOTH, "log.connection.close", "false"},
    {BOTH, "allow.auto.create.topics", "false"},
    {BOTH, "topic.metadata.refresh.interval.ms", "30000"},
    {BOTH, "topic.metadata.refresh.fast.interval.ms", "100"},

    {PRODUCERS, "topic.metadata.propagation.max.ms", "15000"}, /* Also the grace period of missing_topics.h. */
    {PRODUCERS, "linger.ms", "0"},
    {PRODUCERS, "enable.idempotence", "true"},
    {PRODUCERS, "partitioner", "murmur2_random"},
    {PRODUCERS, "sticky.partitioning.linger.ms", "0"}, /* Or a burst of keyless jobs would all go to one worker. */
    {PRODUCERS, "message.timeout.ms", "0"},
    {PRODUCERS, "queue.buffering.max.kbytes", "131072"},
    {PRODUCERS, "queue.buffering.max.messages", "100000"},

    {CONSUMERS, "topic.metadata.propagation.max.ms", "3000"},
    {CONSUMERS, "session.timeout.ms", "6000"}, /* The failover time, and the least that brokers allow. */
    {CONSUMERS, "heartbeat.interval.ms", "500"},
    {CONSUMERS, "partition.assignment.strategy", "range,roundrobin"}, /* Cooperative has bugs until 2.10. */
    {CONSUMERS, "auto.offset.reset", "earliest"},
    {CONSUMERS, "enable.auto.offset.store", "false"},
    {CONSUMERS, "fetch.wait.max.ms", "100"}, /* A resumed partition waits for the fetch that is under way. */
    {CONSUMERS, "fetch.error.backoff.ms", "100"},
    {CONSUMERS, "fetch.max.bytes", "2097152"},
    {CONSUMERS, "queued.max.messages.kbytes", "8192"},
    {CONSUMERS, "queued.min.messages", "30000"},
    {CONSUMERS, "fetch.queue.backoff.ms", "10"}, /* Known from 2.2. */
};

/* A command starts to read its partitions one by one, and each waits for the fetch that is under way. */
static const struct preset embedded_presets[] = {
    {CONSUMERS, "fetch.wait.max.ms", "4"},
    {CONSUMERS, "fetch.error.backoff.ms", "4"},
    {BOTH, "allow.auto.create.topics", "true"}, /* Nobody else could create a caller's own reply topic there. */
};

/* Pairs of options where `larger` must be at least factor * smaller + margin. If -X sets only one of a pair, the other
 * moves to fit it. librdkafka would do much the same, but not to an option that a preset has set. */
static const struct {
    const char *smaller, *larger;
    int64_t factor, margin;
} ordered_pairs[] = {
    {"message.max.bytes", "fetch.max.bytes", 1, 0},
    {"fetch.max.bytes", "receive.message.max.bytes", 1, 512},
    {"reconnect.backoff.ms", "reconnect.backoff.max.ms", 1, 0},
    {"heartbeat.interval.ms", "session.timeout.ms", 3, 0},
};

/* Options that librdkafka may accept, but that cannot work here with any value other than `allowed`. */
static const struct {
    const char *name, *allowed, *reason;
} unsupported[] = {
    {"group.protocol", "classic", "workers use only the classic protocol, and clients join no group"},
    {"transactional.id", "", "sandfleet does not send in transactions"},
};

static void apply_presets(rd_kafka_conf_t *conf, rd_kafka_type_t type, const struct preset *list, size_t count) {
    enum audience own = type == RD_KAFKA_PRODUCER ? PRODUCERS : CONSUMERS;
    for (size_t i = 0; i < count; i++)
        if (list[i].audience == BOTH || list[i].audience == own)
            (void)rd_kafka_conf_set(conf, list[i].name, list[i].value, NULL, 0);
}

/* librdkafka's own message is not used, because it quotes the value. */
static int apply_option(rd_kafka_conf_t *conf, const char *option, struct error *err) {
    const char *equals = strchr(option, '=');
    if (!equals || equals == option)
        return error_set(err, ERROR_INVALID, "-X takes name=value");
    scoped_text char *name = memory_copy(option, (size_t)(equals - option));
    kafka_log_hide(name, equals + 1);
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (strcmp(name, unsupported[i].name) == 0 && strcmp(equals + 1, unsupported[i].allowed) != 0)
            return error_set(err, ERROR_INVALID, "-X %s: %s, so remove this option", name, unsupported[i].reason);
    if (kafka_oidc_reads(option))
        return 0;
    rd_kafka_conf_res_t outcome = rd_kafka_conf_set(conf, name, equals + 1, NULL, 0);
    if (outcome != RD_KAFKA_CONF_OK && kafka_oidc_is_foreign(option))
        return error_set(err, ERROR_INVALID,
                         "-X %s: librdkafka %s cannot get tokens this way. Use a later one that was built with OIDC, "
                         "or the client credentials grant, which works with any",
                         name, rd_kafka_version_str());
    if (outcome == RD_KAFKA_CONF_UNKNOWN)
        return error_set(err, ERROR_INVALID, "-X %s: librdkafka %s has no such option", name, rd_kafka_version_str());
    if (outcome != RD_KAFKA_CONF_OK)
        return error_set(err, ERROR_INVALID, "-X %s: librdkafka %s does not accept that value", name,
                         rd_kafka_version_str());
    return 0;
}

int kafka_check_option(const char *option, struct error *err) {
    rd_kafka_conf_t *conf = rd_kafka_conf_new();
    int result = apply_option(conf, option, err);
    rd_kafka_conf_destroy(conf);
    return result;
}

static bool user_sets(const struct settings *settings, const char *name) {
    for (size_t i = 0; i < settings->kafka_options.count; i++) {
        const char *rest = text_after(settings->kafka_options.items[i], name);
        if (rest && *rest == '=')
            return true;
    }
    return false;
}

int64_t kafka_get_number(const rd_kafka_conf_t *conf, const char *name) {
    char value[32] = "";
    rd_kafka_conf_get(conf, name, value, &(size_t){sizeof value});
    assert(*value);
    return strtoll(value, NULL, 10);
}

/* A number that is out of range changes nothing, and kafka_open() then reports the clash. */
static void set_number(rd_kafka_conf_t *conf, const char *name, int64_t number) {
    scoped_text char *value = text_format("%" PRId64, number);
    (void)rd_kafka_conf_set(conf, name, value, NULL, 0);
}

static void fit_presets(rd_kafka_conf_t *conf, const struct settings *settings) {
    for (size_t i = 0; i < COUNT_OF(ordered_pairs); i++) {
        const char *smaller = ordered_pairs[i].smaller, *larger = ordered_pairs[i].larger;
        int64_t factor = ordered_pairs[i].factor, margin = ordered_pairs[i].margin;
        int64_t least = kafka_get_number(conf, smaller) * factor + margin, actual = kafka_get_number(conf, larger);
        if (actual < least && !user_sets(settings, larger))
            set_number(conf, larger, least);
        else if (actual < least && !user_sets(settings, smaller))
            set_number(conf, smaller, (actual - margin) / factor);
    }
}

rd_kafka_conf_t *kafka_configure(const struct settings *settings, rd_kafka_type_t type, struct error *err) {
    rd_kafka_conf_t *conf = rd_kafka_conf_new();
    kafka_log_attach(conf);
    apply_presets(conf, type, presets, COUNT_OF(presets));
    if (settings->embedded)
        apply_presets(conf, type, embedded_presets, COUNT_OF(embedded_presets));
    if (settings->brokers)
        (void)rd_kafka_conf_set(conf, "bootstrap.servers", settings->brokers, NULL, 0);
    int result = 0;
    for (size_t i = 0; result == 0 && i < settings->kafka_options.count; i++)
        result = apply_option(conf, settings->kafka_options.items[i], err);
    if (result < 0 || kafka_oidc_configure(conf, &settings->kafka_options, err) < 0) {
        rd_kafka_conf_destroy(conf);
        return NULL;
    }
    fit_presets(conf, settings);
    return conf;
}

void kafka_prefer(rd_kafka_conf_t *conf, const struct settings *settings, const char *name, const char *value) {
    if (!user_sets(settings, name))
        (void)rd_kafka_conf_set(conf, name, value, NULL, 0);
}

/* librdkafka's reason names both options of a clash, but the user may have set only one of them. */
static void name_presets(const rd_kafka_conf_t *conf, const char *reason, struct buffer *out) {
    for (size_t i = 0; i < COUNT_OF(presets); i++) {
        char value[64] = "";
        rd_kafka_conf_get(conf, presets[i].name, value, &(size_t){sizeof value});
        if (strstr(reason, presets[i].name) && strcmp(value, presets[i].value) == 0)
            buffer_printf(out, "; sandfleet sets %s=%s unless -X says otherwise", presets[i].name, value);
    }
}

rd_kafka_t *kafka_open(rd_kafka_type_t type, rd_kafka_conf_t *conf, struct error *err) {
    char reason[400];
    rd_kafka_t *kafka = rd_kafka_new(type, conf, reason, sizeof reason);
    if (!kafka) {
        kafka_log_scrub(reason);
        scoped_buffer struct buffer advice = {0};
        name_presets(conf, reason, &advice);
        rd_kafka_conf_destroy(conf);
        error_set(err, ERROR_INVALID, "Kafka options: %s%s", reason, advice.len ? advice.data : "");
    } else {
        kafka_oidc_start(kafka);
    }
    return kafka;
}

static void destroy_client(rd_kafka_t *kafka) {
    rd_kafka_destroy_flags(kafka, RD_KAFKA_DESTROY_F_NO_CONSUMER_CLOSE);
}

static void *destroy(void *kafka) {
    kafka_oidc_end(kafka, destroy_client);
    return NULL;
}

void kafka_close(rd_kafka_t *kafka) {
    pthread_t thread;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += CLOSE_MAX_S;
    if (pthread_create(&thread, NULL, destroy, kafka) != 0)
        destroy(kafka);
    else if (pthread_timedjoin_np(thread, NULL, &deadline) != 0)
        pthread_detach(thread);
}

rd_kafka_t *kafka_open_asker(const struct settings *settings, struct error *err) {
    rd_kafka_conf_t *conf = kafka_configure(settings, RD_KAFKA_PRODUCER, err);
    if (!conf)
        return NULL;
    rd_kafka_conf_set_error_cb(conf, NULL); /* Errors then go to the log, and not to a queue. */
    (void)rd_kafka_conf_set(conf, "enable.idempotence", "false", NULL, 0);
    (void)rd_kafka_conf_set(conf, "enable.gapless.guarantee", "false", NULL, 0); /* It needs idempotence. */
    return kafka_open(RD_KAFKA_PRODUCER, conf, err);
}

struct header *kafka_read_message(const rd_kafka_message_t *record, struct message *message) {
    rd_kafka_headers_t *listed = NULL;
    size_t count = rd_kafka_message_headers(record, &listed) ? 0 : rd_kafka_header_cnt(listed);
    struct header *headers = memory_zeroed(count * sizeof *headers);
    for (size_t i = 0; i < count; i++)
        rd_kafka_header_get_all(listed, i, &headers[i].name, &headers[i].value, &headers[i].len);
    *message = (struct message){.key = record->key,
                                .key_len = record->key_len,
                                .value = record->payload,
                                .value_len = record->len,
                                .headers = headers,
                                .header_count = count};
    return headers;
}

struct kafka_watch {
    uv_async_t wake;
    uv_timer_t timer;
    rd_kafka_queue_t *queue; /* NULL once closed. */
    bool (*serve)(void *arg);
    void *arg;
};

void kafka_watch_wake(struct kafka_watch *watch) {
    if (watch->queue)
        uv_async_send(&watch->wake);
}

static void watch_serve(struct kafka_watch *watch) {
    if (watch->queue && watch->serve(watch->arg))
        kafka_watch_wake(watch);
}

static void on_wake(uv_async_t *wake) {
    watch_serve(wake->data);
}

static void on_interval(uv_timer_t *timer) {
    watch_serve(timer->data);
}

/* On one of librdkafka's threads, with the queue locked. */
static void on_queued(rd_kafka_t *kafka, void *wake) {
    uv_async_send(wake);
}

struct kafka_watch *kafka_watch_open(uv_loop_t *loop, rd_kafka_queue_t *queue, bool (*serve)(void *arg), void *arg) {
    struct kafka_watch *watch = memory_zeroed(sizeof *watch);
    *watch = (struct kafka_watch){.queue = queue, .serve = serve, .arg = arg};
    uv_async_init(loop, &watch->wake, on_wake);
    uv_timer_init(loop, &watch->timer);
    watch->wake.data = watch->timer.data = watch;
    uv_timer_start(&watch->timer, on_interval, WATCH_INTERVAL_MS, WATCH_INTERVAL_MS);
    rd_kafka_queue_cb_event_enable(queue, on_queued, &watch->wake);
    kafka_watch_wake(watch);
    return watch;
}

static void on_timer_closed(uv_handle_t *timer) {
    free(timer->data);
}

static void on_wake_closed(uv_handle_t *wake) {
    struct kafka_watch *watch = wake->data;
    uv_close((uv_handle_t *)&watch->timer, on_timer_closed);
}

void kafka_watch_close(struct kafka_watch *watch) {
    rd_kafka_queue_cb_event_enable(watch->queue, NULL, NULL);
    watch->queue = NULL;
    uv_close((uv_handle_t *)&watch->wake, on_wake_closed);
}
