/* The parts of common/net's Kafka code that need no broker. */
#include <string.h>

#include "common/base/memory.h"
#include "common/net/http/oidc.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/missing_topics.h"
#include "tests/unit/check.h"

#define scoped_missing __attribute__((cleanup(missing_topics_free)))

static void a_topic_is_missing_only_after_its_grace_period(void **state) {
    scoped_missing struct missing_topics missing = {.grace_ms = 3000};
    assert_int_equal(missing_topics_denied(&missing, "a", 0), TOPIC_FIRST_DENIED);
    assert_int_equal(missing_topics_denied(&missing, "a", 1500), TOPIC_STILL_DENIED);
    assert_int_equal(missing_topics_denied(&missing, "a", 2999), TOPIC_STILL_DENIED);
    assert_int_equal(missing_topics_denied(&missing, "a", 3000), TOPIC_MISSING);
    assert_int_equal(missing_topics_denied(&missing, "b", 3000), TOPIC_FIRST_DENIED);
    missing_topics_found(&missing, "a");
    assert_int_equal(missing_topics_denied(&missing, "a", 3001), TOPIC_FIRST_DENIED);
}

static void an_outage_does_not_use_up_the_grace_period(void **state) {
    scoped_missing struct missing_topics missing = {.grace_ms = 3000};
    missing_topics_denied(&missing, "a", 0);
    assert_int_equal(missing_topics_denied(&missing, "a", 50000), TOPIC_STILL_DENIED);
    assert_int_equal(missing_topics_denied(&missing, "a", 51000), TOPIC_MISSING);
    assert_int_equal(missing_topics_denied(&missing, "a", 51001 + MISSING_TOPIC_FORGET_MS), TOPIC_FIRST_DENIED);
}

static void the_table_of_missing_topics_is_bounded(void **state) {
    scoped_missing struct missing_topics missing = {.grace_ms = 3000};
    for (int i = 0; i <= MISSING_TOPICS_MAX; i++) {
        scoped_text char *name = text_format("t%d", i);
        assert_int_equal(missing_topics_denied(&missing, name, 0),
                         i < MISSING_TOPICS_MAX ? TOPIC_FIRST_DENIED : TOPIC_MISSING);
    }
    assert_int_equal(missing_topics_denied(&missing, "later", MISSING_TOPIC_FORGET_MS + 1), TOPIC_FIRST_DENIED);
}

static rd_kafka_conf_t *configure(const char *options, struct error *err) {
    struct settings settings = {0};
    for (const char *at = options; *at; at += strspn(at, " ")) {
        text_list_add(&settings.kafka_options, at, strcspn(at, " "));
        at += strcspn(at, " ");
    }
    rd_kafka_conf_t *conf = kafka_configure(&settings, RD_KAFKA_CONSUMER, err);
    text_list_free(&settings.kafka_options);
    return conf;
}

static int64_t value_given(const char *options, const char *name) {
    rd_kafka_conf_t *conf = configure(options, &(struct error){0});
    assert_non_null(conf);
    int64_t value = kafka_get_number(conf, name);
    rd_kafka_conf_destroy(conf);
    return value;
}

static void a_preset_moves_to_fit_an_option_and_an_option_never_moves(void **state) {
    assert_int_equal(value_given("", "session.timeout.ms"), 6000);
    assert_int_equal(value_given("heartbeat.interval.ms=7000", "session.timeout.ms"), 21000);
    assert_int_equal(value_given("session.timeout.ms=900", "heartbeat.interval.ms"), 300);
    assert_int_equal(value_given("session.timeout.ms=900 heartbeat.interval.ms=800", "heartbeat.interval.ms"), 800);
    assert_int_equal(value_given("session.timeout.ms=900 heartbeat.interval.ms=800", "session.timeout.ms"), 900);
    assert_int_equal(value_given("message.max.bytes=200000000", "receive.message.max.bytes"), 200000512);
}

#define OAUTH " sasl.oauthbearer."
#define BEARER "security.protocol=SASL_SSL sasl.mechanism=OAUTHBEARER"
#define LOGIN                                                                                                          \
    BEARER OAUTH "method=oidc" OAUTH "client.id=a" OAUTH "client.secret=hunter2" OAUTH                                 \
                 "token.endpoint.url=https://127.0.0.1/"

/* No client is made, so nothing is contacted. A NULL cause means that the options are good. */
static void assert_login(const char *options, const char *cause) {
    struct error err = {0};
    rd_kafka_conf_t *conf = configure(options, &err);
    if (conf)
        rd_kafka_conf_destroy(conf);
    if (cause ? !strstr(err.message, cause) || strstr(err.message, "hunter2") : !conf)
        fail_msg("%s gave: %s", options, err.message);
}

static void a_login_by_token_must_be_whole(void **state) {
    static const char *const rows[][2] = {
        {LOGIN, NULL},
        {LOGIN OAUTH "grant.type=client_credentials" OAUTH "extensions=a=b=c,d=", NULL},
        {LOGIN OAUTH "client.id=" OAUTH "client.credentials.client.id=a", NULL},
        {BEARER " enable.sasl.oauthbearer.unsecure.jwt=true", NULL},
        {BEARER, "needs sasl.oauthbearer.method=oidc"},
        {LOGIN OAUTH "method=hunter2", "must be oidc or default"},
        {LOGIN " security.protocol=SSL", "needs sasl.mechanism=OAUTHBEARER"},
        {LOGIN " sasl.mechanism=PLAIN", "needs sasl.mechanism=OAUTHBEARER"},
        {LOGIN OAUTH "client.secret=", "needs sasl.oauthbearer.client.secret"},
        {LOGIN OAUTH "client.secret=hunter2\xFF", "not UTF-8"},
        {LOGIN OAUTH "token.endpoint.url=file:///hunter2", "http or https"},
        {LOGIN OAUTH "extensions=hunter2", "NAME=VALUE"},
        {LOGIN OAUTH "extensions=auth=hunter2", "NAME=VALUE"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        assert_login(rows[i][0], rows[i][1]);
}

static void another_grant_needs_a_librdkafka_that_has_it(void **state) {
    static const char grant[] = "urn:ietf:params:oauth:grant-type:jwt-bearer";
    rd_kafka_conf_t *conf = rd_kafka_conf_new();
    bool able = rd_kafka_conf_set(conf, "sasl.oauthbearer.grant.type", grant, NULL, 0) == RD_KAFKA_CONF_OK;
    rd_kafka_conf_destroy(conf);
    scoped_text char *options = text_format(LOGIN OAUTH "grant.type=%s", grant);
    assert_login(options, able ? NULL : "cannot get tokens this way");
}

/* Its `exp` is 1700000060. */
#define JWT "\"e30.eyJleHAiOjE3MDAwMDAwNjB9.c2ln\""

static void a_token_lasts_as_long_as_its_answer_says(void **state) {
    static const struct {
        const char *body;
        int64_t now_s, lifetime_s; /* 0 if it is refused. */
    } rows[] = {
        {"{\"access_token\":" JWT "}", 1700000000, 60},
        {"{\"access_token\":" JWT ",\"expires_in\":300}", 1700000000, 60},
        {"{\"access_token\":" JWT ",\"expires_in\":30}", 1700000000, 30},
        {"{\"access_token\":" JWT ",\"expires_in\":60}", 1700009999, 60},
        {"{\"access_token\":" JWT "}", 1700009999, 0},
        {"{\"access_token\":\"opaque\",\"expires_in\":\"90\"}", 1700000000, 90},
        {"{\"access_token\":\"opaque\",\"expires_in\":1e300}", 1700000000, 31536000},
        {"{\"access_token\":\"opaque\"}", 1700000000, 0},
        {"{\"access_token\":\"a b\",\"expires_in\":90}", 1700000000, 0},
        {"", 1700000000, 0},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        scoped_buffer struct buffer body = {0};
        buffer_printf(&body, "%s", rows[i].body);
        struct oidc_token token = {0};
        bool read = oidc_read_answer(200, &body, rows[i].now_s * 1000, &token, &(struct error){0}) == 0;
        free(token.value);
        assert_int_equal(read, rows[i].lifetime_s > 0);
        assert_int_equal(read ? token.expires_ms / 1000 - rows[i].now_s : 0, rows[i].lifetime_s);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_topic_is_missing_only_after_its_grace_period),
        cmocka_unit_test(an_outage_does_not_use_up_the_grace_period),
        cmocka_unit_test(the_table_of_missing_topics_is_bounded),
        cmocka_unit_test(a_preset_moves_to_fit_an_option_and_an_option_never_moves),
        cmocka_unit_test(a_login_by_token_must_be_whole),
        cmocka_unit_test(another_grant_needs_a_librdkafka_that_has_it),
        cmocka_unit_test(a_token_lasts_as_long_as_its_answer_says),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
