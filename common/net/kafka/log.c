#include "common/net/kafka/log.h"

#include <ctype.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <syslog.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/outages.h"
#include "common/base/value.h"

#define REPEAT_AFTER_MS 30000
#define GIST_SIZE 160
#define SCRAM_MENDED_IN 0x02060100 /* Earlier ones repeat their nonce, which Kafka reports as a wrong password. */

/* For the whole process, so that its several Kafka clients report one outage once. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *secrets[32];
static char latest[300];
static struct {
    char gist[GIST_SIZE];
    int64_t at_ms;
} recent[16];

static bool is_secret(const char *name) {
    static const char *const marks[] = {"password", "secret", "passphrase", "key.pem", "jaas", "oauthbearer.config"};
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (strstr(name, marks[i]))
            return true;
    return false;
}

void kafka_log_hide(const char *name, const char *value) {
    if (!*value || !is_secret(name))
        return;
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (i < COUNT_OF(secrets) && secrets[i] && strcmp(secrets[i], value) != 0)
        i++;
    if (i < COUNT_OF(secrets) && !secrets[i])
        secrets[i] = text_copy(value);
    pthread_mutex_unlock(&lock);
}

void kafka_log_scrub(char *text) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < COUNT_OF(secrets) && secrets[i]; i++) {
        size_t len = strlen(secrets[i]);
        for (char *at = text; (at = strstr(at, secrets[i])); at += len)
            memset(at, '*', len);
    }
    pthread_mutex_unlock(&lock);
}

/* Repeats differ in their numbers, and in a closing "(after 3ms in state CONNECT, ...)". */
static bool is_repeat(const char *text) {
    char gist[GIST_SIZE] = {0};
    const char *end = strstr(text, " (after ");
    for (size_t len = 0; *text && text != end && len < sizeof gist - 1; text++)
        if (!isdigit((unsigned char)*text))
            gist[len++] = *text;
    int64_t now_ms = clock_steady_ms();
    pthread_mutex_lock(&lock);
    size_t slot = 0;
    bool known = false;
    for (size_t i = 0; i < COUNT_OF(recent) && !known; i++) {
        known = strcmp(recent[i].gist, gist) == 0;
        if (known || recent[i].at_ms < recent[slot].at_ms)
            slot = i;
    }
    bool repeat = known && now_ms - recent[slot].at_ms < REPEAT_AFTER_MS;
    if (!repeat) {
        memcpy(recent[slot].gist, gist, sizeof gist);
        recent[slot].at_ms = now_ms;
    }
    pthread_mutex_unlock(&lock);
    return repeat;
}

char *kafka_log_latest(void) {
    pthread_mutex_lock(&lock);
    char *text = *latest ? text_copy(latest) : NULL;
    pthread_mutex_unlock(&lock);
    return text;
}

static void remember(const char *text) {
    const char *end = strstr(text, " (after ");
    pthread_mutex_lock(&lock);
    (void)snprintf(latest, sizeof latest, "%.*s", end ? (int)(end - text) : (int)sizeof latest, text);
    pthread_mutex_unlock(&lock);
}

static void report(enum log_level level, const char *message) {
    static const char thread_mark[] = "[thrd:";
    const char *rest = strncmp(message, thread_mark, sizeof thread_mark - 1) == 0 ? strstr(message, "]: ") : NULL;
    bool old_scram = rd_kafka_version() < SCRAM_MENDED_IN && strstr(message, "credentials with SASL mechanism SCRAM");
    scoped_text char *text =
        text_format("%s%s", old_scram ? "SCRAM with Kafka 4 needs librdkafka 2.6.1, and this is older: " : "",
                    rest ? rest + 3 : message);
    kafka_log_scrub(text);
    if (level != LOG_LEVEL_DEBUG) {
        remember(text);
        outages_count("kafka");
    }
    if (!is_repeat(text))
        log_write(level, level == LOG_LEVEL_DEBUG ? "dependency_note" : "dependency_error", "{ssso}", "dependency",
                  "kafka", "error", value_text(text, strlen(text)));
}

void kafka_log_error(const char *message) {
    report(LOG_LEVEL_WARN, message);
}

static void on_log(const rd_kafka_t *kafka, int level, const char *facility, const char *message) {
    if (level >= LOG_DEBUG) /* What -X debug prints includes credentials and records. */
        return;
    /* One list of -X options serves both kinds of client. */
    if (strcmp(facility, "CONFWARN") == 0 &&
        (strstr(message, "will be ignored by this") || strstr(message, "is experimental")))
        return;
    report(level <= LOG_WARNING ? LOG_LEVEL_WARN : LOG_LEVEL_DEBUG, message);
}

static void on_error(rd_kafka_t *kafka, int code, const char *reason, void *opaque) {
    if (code != RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN) /* Each broker's own error has said why. */
        report(LOG_LEVEL_WARN, reason);
}

void kafka_log_attach(rd_kafka_conf_t *conf) {
    rd_kafka_conf_set_log_cb(conf, on_log);
    rd_kafka_conf_set_error_cb(conf, on_error);
}
