#include "common/net/kafka/oidc.h"

#include <pthread.h>
#include <string.h>
#include <utlist.h>

#include "common/base/backoff.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/base/value.h"
#include "common/net/http/easy.h"
#include "common/net/http/oidc.h"
#include "common/net/kafka/log.h"

#define PREFIX "sasl.oauthbearer."
#define CA_LOCATION "https.ca.location"
#define EXTENSIONS_MAX_COUNT 16
#define ATTEMPTS 4 /* After a failure, librdkafka does not ask again for 10 s. */
#define QUICK_FAILURE_MS 2000
#define FAILURE_SHARED_MS 1000
#define TURN_POLL_US 10000

enum field { METHOD, URL, ID, SECRET, SCOPE, EXTENSIONS, CA, GRANT, SUBJECT, FIELDS };

/* Each option's name, and its alias if it has one. */
static const char *const names[FIELDS][2] = {
    [METHOD] = {PREFIX "method"},
    [URL] = {PREFIX "token.endpoint.url"},
    [ID] = {PREFIX "client.id", PREFIX "client.credentials.client.id"},
    [SECRET] = {PREFIX "client.secret", PREFIX "client.credentials.client.secret"},
    [SCOPE] = {PREFIX "scope"},
    [EXTENSIONS] = {PREFIX "extensions"},
    [CA] = {CA_LOCATION},
    [GRANT] = {PREFIX "grant.type"},
    [SUBJECT] = {PREFIX "sub.claim.name"}, /* Unused: only the broker needs a token's subject. */
};

struct closing {
    char *name;
    struct closing *prev, *next;
};

/* The process's latest token, which all its clients with the same login share. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    char *login;
    struct oidc_token token;
    struct error failure; /* Of the last request. Its kind is 0 if that succeeded. */
    int64_t ask_at_ms;    /* By the wall clock, as librdkafka's refresh is. */
    bool asking;
    struct closing *closing;
} shared;

static const char *value_for(const char *option, enum field field) {
    for (size_t i = 0; i < 2 && names[field][i]; i++) {
        const char *rest = text_after(option, names[field][i]);
        if (rest && *rest == '=')
            return rest + 1;
    }
    return NULL;
}

bool kafka_oidc_is_foreign(const char *option) {
    const char *grant = value_for(option, GRANT);
    return (grant && strcmp(grant, "client_credentials") != 0) || text_after(option, PREFIX "assertion.") ||
           text_after(option, PREFIX "metadata.") || text_after(option, "https.ca.pem=");
}

bool kafka_oidc_reads(const char *option) {
    for (enum field field = 0; field < FIELDS; field++)
        if (value_for(option, field))
            return !kafka_oidc_is_foreign(option);
    return false;
}

static bool is_closing(void *kafka) {
    pthread_mutex_lock(&lock);
    const struct closing *closing = shared.closing;
    while (closing && strcmp(closing->name, rd_kafka_name(kafka)) != 0)
        closing = closing->next;
    pthread_mutex_unlock(&lock);
    return closing;
}

void kafka_oidc_end(rd_kafka_t *kafka, void (*destroy)(rd_kafka_t *kafka)) {
    /* A client is identified by its name, because its address may be reused. */
    struct closing closing = {.name = text_copy(rd_kafka_name(kafka))};
    pthread_mutex_lock(&lock);
    DL_APPEND(shared.closing, &closing);
    pthread_mutex_unlock(&lock);
    destroy(kafka);
    pthread_mutex_lock(&lock);
    DL_DELETE(shared.closing, &closing);
    pthread_mutex_unlock(&lock);
    free(closing.name);
}

static void set_asking(bool asking) {
    pthread_mutex_lock(&lock);
    shared.asking = asking;
    pthread_mutex_unlock(&lock);
}

/* Waits until no other client is asking. The token is then this thread's alone. False if the client is closing. */
static bool take_turn(rd_kafka_t *kafka) {
    for (; !is_closing(kafka); usleep(TURN_POLL_US)) {
        pthread_mutex_lock(&lock);
        bool taken = shared.asking;
        shared.asking = true;
        pthread_mutex_unlock(&lock);
        if (!taken)
            return true;
    }
    return false;
}

static void renew(rd_kafka_t *kafka, const json_t *login) {
    struct oidc_client client = {value_get_text(login, "url"), value_get_text(login, "id"),
                                 value_get_text(login, "secret"), value_get_text(login, "scope"),
                                 value_get_text(login, "ca")};
    struct oidc_token token;
    struct error err;
    int64_t started_ms = clock_steady_ms();
    for (unsigned failures = 0; oidc_get_token(&client, is_closing, kafka, &token, &err) < 0; failures++) {
        if (is_closing(kafka))
            return;
        if (err.kind != ERROR_TRANSIENT || failures + 1 == ATTEMPTS ||
            clock_steady_ms() - started_ms > QUICK_FAILURE_MS) {
            shared.failure = err;
            shared.ask_at_ms = clock_wall_ms() + FAILURE_SHARED_MS;
            return;
        }
        usleep((useconds_t)backoff_ms(failures, QUICK_FAILURE_MS) * 1000);
    }
    free(shared.token.value);
    shared.token = token;
    shared.failure.kind = 0;
    shared.ask_at_ms = (clock_wall_ms() + token.expires_ms) / 2;
}

/* After a failure, a token that has time left is given again. librdkafka then asks again before that is up. */
static void give_token(rd_kafka_t *kafka, const json_t *login) {
    const char *extensions[2 * EXTENSIONS_MAX_COUNT];
    const json_t *listed = value_get(login, "extensions");
    for (size_t i = 0; i < json_array_size(listed); i++)
        extensions[i] = json_string_value(json_array_get(listed, i));
    char unused[1]; /* Its message could quote the token. */
    bool given =
        shared.token.value &&
        !rd_kafka_oauthbearer_set_token(kafka, shared.token.value, shared.token.expires_ms, value_get_text(login, "id"),
                                        extensions, json_array_size(listed), unused, sizeof unused);
    const char *why = shared.failure.kind ? shared.failure.message : given ? NULL : "librdkafka refused the token";
    if (!why)
        return;
    /* Use librdkafka's wording, so that the log drops its own report as a repeat. librdkafka reports the failure only
     * to a client that polls. */
    scoped_text char *report = text_format("Failed to acquire SASL OAUTHBEARER token: %s", why);
    kafka_log_error(report);
    if (!given)
        rd_kafka_oauthbearer_set_token_failure(kafka, why);
}

/* On the client's background thread, when its token has a fifth of its time left. */
static void on_token_due(rd_kafka_t *kafka, const char *config, void *opaque) {
    if (!take_turn(kafka))
        return;
    scoped_json json_t *login = must(json_loads(config, 0, NULL));
    if (!shared.login || strcmp(shared.login, config) != 0) {
        text_replace(&shared.login, config);
        text_replace(&shared.token.value, NULL);
        shared.ask_at_ms = 0;
    }
    if (clock_wall_ms() >= shared.ask_at_ms)
        renew(kafka, login);
    if (!is_closing(kafka))
        give_token(kafka, login);
    set_asking(false);
}

/* NAME=VALUE,... as a list of names and values. NULL unless RFC 7628 allows each. */
static json_t *read_extensions(const char *text) {
    scoped_json json_t *list = must(json_array());
    scoped_text char *copy = text_copy(text ? text : "");
    for (char *rest = copy, *pair; (pair = strsep(&rest, ","));) {
        if (!*(pair += strspn(pair, " ")))
            continue;
        size_t len = strspn(pair, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ");
        if (!len || pair[len] != '=' || text_after(pair, "auth=") || json_array_size(list) / 2 == EXTENSIONS_MAX_COUNT)
            return NULL;
        for (const char *at = pair; *at; at++)
            if (*at < ' ' || *at >= 0x7F)
                return NULL;
        json_array_append_new(list, json_stringn(pair, len));
        json_array_append_new(list, json_string(pair + len + 1));
    }
    return json_incref(list);
}

static bool conf_begins(const rd_kafka_conf_t *conf, const char *name, const char *start) {
    char value[32] = "";
    rd_kafka_conf_get(conf, name, value, &(size_t){sizeof value});
    return text_after(value, start);
}

static int use_own_tokens(rd_kafka_conf_t *conf, const char *const values[FIELDS], struct error *err) {
    for (enum field field = URL; field <= SECRET; field++)
        if (!values[field])
            return error_set(err, ERROR_INVALID, "-X " PREFIX "method=oidc needs %s", names[field][0]);
    if (strncasecmp(values[URL], "https://", 8) != 0 && strncasecmp(values[URL], "http://", 7) != 0)
        return error_set(err, ERROR_INVALID, "-X %s: it must be an http or https URL", names[URL][0]);
    scoped_json json_t *extensions = read_extensions(values[EXTENSIONS]);
    if (!extensions)
        return error_set(err, ERROR_INVALID,
                         "-X %s: it takes up to %d of NAME=VALUE, with commas. A name is letters, and not `auth`",
                         names[EXTENSIONS][0], EXTENSIONS_MAX_COUNT);
    const char *ca = values[CA] && strcmp(values[CA], "probe") != 0 ? values[CA] : NULL;
    scoped_json json_t *login = must(json_pack("{sO}", "extensions", extensions));
    const char *const texts[][2] = {
        {"url", values[URL]}, {"id", values[ID]}, {"secret", values[SECRET]}, {"scope", values[SCOPE]}, {"ca", ca}};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        if (texts[i][1] && json_object_set_new(login, texts[i][0], json_string(texts[i][1])) < 0)
            return error_set(err, ERROR_INVALID, "-X " PREFIX "*: a value is not UTF-8");
    /* librdkafka keeps this option for as long as the client, and passes it to the callback. */
    scoped_text char *config = must(json_dumps(login, JSON_COMPACT));
    if (rd_kafka_conf_set(conf, PREFIX "config", config, NULL, 0) != RD_KAFKA_CONF_OK)
        return error_set(err, ERROR_INVALID, "librdkafka %s was built without OAUTHBEARER", rd_kafka_version_str());
    http_easy_prepare();
    rd_kafka_conf_set_oauthbearer_token_refresh_cb(conf, on_token_due);
    rd_kafka_conf_enable_sasl_queue(conf, 1);
    return 0;
}

static int leave_to_librdkafka(rd_kafka_conf_t *conf, const char *const values[FIELDS], struct error *err) {
    for (enum field field = 0; field < FIELDS; field++)
        if (values[field] && rd_kafka_conf_set(conf, names[field][0], values[field], NULL, 0) != RD_KAFKA_CONF_OK)
            return error_set(err, ERROR_INVALID,
                             "-X %s: librdkafka %s does not accept it, and only librdkafka has this way to get tokens",
                             names[field][0], rd_kafka_version_str());
    return 0;
}

int kafka_oidc_configure(rd_kafka_conf_t *conf, const struct text_list *options, struct error *err) {
    const char *values[FIELDS] = {0};
    bool foreign = false;
    for (size_t i = 0; i < options->count; i++) {
        foreign |= kafka_oidc_is_foreign(options->items[i]);
        for (enum field field = 0; field < FIELDS; field++) {
            const char *value = value_for(options->items[i], field);
            values[field] = !value ? values[field] : *value ? value : NULL;
        }
    }
    if (foreign)
        return leave_to_librdkafka(conf, values, err);
    bool oidc = values[METHOD] && strcasecmp(values[METHOD], "oidc") == 0;
    bool bearer =
        conf_begins(conf, "security.protocol", "sasl_") && conf_begins(conf, "sasl.mechanisms", "OAUTHBEARER");
    if (values[METHOD] && !oidc && strcasecmp(values[METHOD], "default") != 0)
        return error_set(err, ERROR_INVALID, "-X " PREFIX "method: it must be oidc or default");
    if (oidc && !bearer)
        return error_set(err, ERROR_INVALID,
                         "-X " PREFIX "method=oidc needs sasl.mechanism=OAUTHBEARER and security.protocol=SASL_SSL");
    /* librdkafka would wait for a token for ever, and say nothing. */
    if (bearer && !oidc && !conf_begins(conf, "enable.sasl.oauthbearer.unsecure.jwt", "true"))
        return error_set(err, ERROR_INVALID, "-X sasl.mechanism=OAUTHBEARER needs " PREFIX "method=oidc");
    return oidc ? use_own_tokens(conf, values, err) : 0;
}

void kafka_oidc_start(rd_kafka_t *kafka) {
    rd_kafka_error_t *unneeded = rd_kafka_sasl_background_callbacks_enable(kafka); /* The client uses no tokens. */
    if (unneeded)
        rd_kafka_error_destroy(unneeded);
}
