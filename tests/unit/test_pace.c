/* The pace of Kafka requests, on a clock that the tests move, and a producer that keeps to it. The producer's broker is
 * librdkafka's in-process one. */
#include "common/base/memory.h"
#include "common/net/kafka/pace.h"
#include "common/net/kafka/producer.h"
#include "tests/unit/check.h"

#define RECORDS 100

static int64_t now_us;

int64_t __wrap_clock_steady_us(void);  // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
int64_t __wrap_clock_steady_us(void) { // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
    return now_us;
}

struct load {
    int64_t jobs_per_s, took_us, ran_us;
    int64_t quick_us; /* If set, every twentieth job takes this long instead. */
};

static int64_t pace_under(struct load load) {
    scoped_json json_t *result = value_pack("{sf}", "execution_time", (double)load.ran_us / 1e6);
    for (int64_t i = 0; i < load.jobs_per_s; i++, now_us += 1000000 / load.jobs_per_s)
        pace_note_result(result, load.quick_us && i % 20 == 0 ? load.quick_us : load.took_us);
    return pace_us();
}

static void records_gather_only_while_frequent_jobs_wait_anyway(void **state) {
    assert_int_equal(pace_under((struct load){.jobs_per_s = 2000, .took_us = 12000}), 4000);
    assert_int_equal(pace_under((struct load){.jobs_per_s = 2000, .took_us = 60000000}), PACE_MAX_US);
    assert_int_equal(pace_under((struct load){.jobs_per_s = 500, .took_us = 2000}), 0);
    assert_int_equal(pace_under((struct load){.jobs_per_s = 100, .took_us = 60000000}), 0);
    assert_int_equal(pace_under((struct load){.jobs_per_s = 2000, .took_us = 1002000, .ran_us = 1000000}), 0);
    assert_int_equal(pace_under((struct load){.jobs_per_s = 2000, .took_us = 60000000, .quick_us = 2000}), 0);
    assert_int_equal(pace_under((struct load){.jobs_per_s = 2000, .took_us = 9000, .ran_us = INT64_MAX}), 0);
}

static void the_pace_ends_with_the_load(void **state) {
    assert_int_not_equal(pace_under((struct load){.jobs_per_s = 2000, .took_us = 12000}), 0);
    now_us += 100000;
    assert_int_equal(pace_us(), 0);
}

static struct {
    size_t ended, failed;
    char places[RECORDS];
} sends;

static void on_sent(void *place, const struct error *err) {
    assert_ptr_equal(place, &sends.places[sends.ended++]);
    sends.failed += err != NULL;
}

static void send_records(struct producer *producer, size_t from, size_t to, size_t bytes) {
    for (size_t i = from; i < to; i++) {
        scoped_text char *topic = text_copy("paced"), *value = memory_zeroed(bytes);
        struct message message = {topic, "key", value, 3, bytes, &(struct header){"name", value, 1}, 1};
        producer_send(producer, &message, on_sent, &sends.places[i]);
    }
}

static void records_that_wait_keep_their_order_and_end_with_the_producer(void **state) {
    uv_loop_t *loop = uv_default_loop();
    struct settings settings = {.kafka_options = {(char *[]){"test.mock.num.brokers=1"}, 1}, .embedded = true};
    struct producer *producer = producer_open(loop, &settings, SEND_PACED, &(struct error){0});
    pace_under((struct load){.jobs_per_s = 2000, .took_us = 12000});
    send_records(producer, 0, 40, 10);
    send_records(producer, 40, 41, 500 * KIB); /* Too large to wait. */
    send_records(producer, 41, 90, 10);
    while (sends.ended < 90)
        uv_run(loop, UV_RUN_ONCE);
    assert_int_equal(sends.failed, 0);
    assert_int_equal(producer_pending_bytes(producer), 0);

    send_records(producer, 90, RECORDS, 10);
    producer_close(producer);
    assert_int_equal(sends.failed, RECORDS - 90);
    uv_run(loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(loop), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(records_gather_only_while_frequent_jobs_wait_anyway),
        cmocka_unit_test(the_pace_ends_with_the_load),
        cmocka_unit_test(records_that_wait_keep_their_order_and_end_with_the_producer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
