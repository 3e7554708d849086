/* The parts of common/net's Kafka code that need no broker. */
#include <string.h>

#include "common/base/memory.h"
#include "common/net/kafka.h"
#include "common/net/missing_topics.h"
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

static int64_t value_given(const char *options, const char *name) {
    struct settings settings = {0};
    for (const char *at = options; *at; at += strspn(at, " ")) {
        text_list_add(&settings.kafka_options, at, strcspn(at, " "));
        at += strcspn(at, " ");
    }
    rd_kafka_conf_t *conf = kafka_configure(&settings, RD_KAFKA_CONSUMER, &(struct error){0});
    assert_non_null(conf);
    int64_t value = kafka_get_number(conf, name);
    rd_kafka_conf_destroy(conf);
    text_list_free(&settings.kafka_options);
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_topic_is_missing_only_after_its_grace_period),
        cmocka_unit_test(an_outage_does_not_use_up_the_grace_period),
        cmocka_unit_test(the_table_of_missing_topics_is_bounded),
        cmocka_unit_test(a_preset_moves_to_fit_an_option_and_an_option_never_moves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
