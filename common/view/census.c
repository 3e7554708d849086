#include "common/view/census.h"

#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/offsets.h"

struct question {
    struct census *census;
    struct view_query *query;
};

struct census {
    const struct settings *settings;
    struct view *view;
    rd_kafka_t *kafka;
    uv_timer_t timer;
    struct question *questions; /* One for each namespace. */
    json_t *report;             /* NULL unless one is being taken. */
    census_fn *done;
    void *arg;

    /* Kafka is asked on a thread. If that outlasts one census, the next one uses its answer. */
    uv_work_t work;
    json_t *measured; /* Only the thread uses it while `measuring` is set. */
    bool measuring, timer_closed;
    atomic_bool closed;
};

static json_t *measure_topic(struct census *census, const char *namespace, const char *suffix, const char *group,
                             struct error *err) {
    scoped_text char *topic = text_format("%s.%s", namespace, suffix);
    int count;
    struct offset_span *spans = group ? offsets_unread(census->kafka, group, topic, &count, &census->closed, err)
                                      : offsets_spans(census->kafka, topic, &count, &census->closed, err);
    json_t *sizes = spans ? must(json_array()) : NULL;
    for (int i = 0; spans && i < count; i++)
        json_array_append_new(sizes, json_integer(spans[i].end - spans[i].first));
    free(spans);
    return sizes;
}

static json_int_t sum(const json_t *numbers) {
    json_int_t total = 0;
    for (size_t i = 0; i < json_array_size(numbers); i++)
        total += json_integer_value(json_array_get(numbers, i));
    return total;
}

static void measure(uv_work_t *work) {
    struct census *census = work->data;
    census->measured = must(json_array());
    for (size_t i = 0; i < census->settings->namespaces.count; i++) {
        const char *namespace = census->settings->namespaces.items[i];
        scoped_text char *group = text_format("%s.workers", namespace);
        struct error err;
        scoped_json json_t *lag = measure_topic(census, namespace, "jobs", group, &err);
        scoped_json json_t *dead = lag ? measure_topic(census, namespace, "dead", NULL, &err) : NULL;
        json_array_append_new(census->measured, dead ? value_pack("{sIsOsI}", "lag", sum(lag), "partition_lag", lag,
                                                                  "dead_letters", sum(dead))
                                                     : value_pack("{ss}", "kafka_error", err.message));
    }
}

static void abandon_questions(struct census *census) {
    for (size_t i = 0; i < census->settings->namespaces.count; i++) {
        view_abandon(census->questions[i].query);
        census->questions[i].query = NULL;
    }
}

static void finish(uv_timer_t *timer) {
    struct census *census = timer->data;
    scoped_json json_t *report = census->report;
    census->report = NULL;
    uv_timer_stop(timer);
    for (size_t i = 0; i < json_array_size(report); i++) {
        if (census->questions[i].query)
            json_object_set_new(json_array_get(report, i), "redis_error", json_string("Redis did not answer in time"));
        if (census->measuring)
            json_object_set_new(json_array_get(report, i), "kafka_error", json_string("Kafka did not answer in time"));
    }
    abandon_questions(census);
    census->done(census->arg, report);
}

static void finish_if_whole(struct census *census) {
    for (size_t i = 0; i < json_array_size(census->report); i++)
        if (census->questions[i].query)
            return;
    if (census->report && !census->measuring)
        finish(&census->timer);
}

static void free_if_unused(struct census *census) {
    if (census->measuring || !census->timer_closed)
        return;
    if (census->kafka)
        kafka_close(census->kafka);
    free(census->questions);
    free(census);
}

static void on_measured(uv_work_t *work, int status) {
    struct census *census = work->data;
    scoped_json json_t *measured = census->measured;
    census->measuring = false;
    for (size_t i = 0; i < json_array_size(census->report); i++)
        json_object_update(json_array_get(census->report, i), json_array_get(measured, i));
    if (census->closed)
        free_if_unused(census);
    else
        finish_if_whole(census);
}

static void on_answered(void *arg, json_t *answer, const struct error *err) {
    struct question *question = arg;
    struct census *census = question->census;
    json_t *entry = json_array_get(census->report, (size_t)(question - census->questions));
    question->query = NULL;
    if (err)
        json_object_set_new(entry, "redis_error", json_string(err->message));
    else
        json_object_update(entry, answer);
    finish_if_whole(census);
}

void census_take(struct census *census, int64_t timeout_ms, census_fn *done, void *arg) {
    census->done = done;
    census->arg = arg;
    census->report = must(json_array());
    for (size_t i = 0; i < census->settings->namespaces.count; i++) {
        const char *namespace = census->settings->namespaces.items[i];
        struct question *question = &census->questions[i];
        json_array_append_new(census->report, value_pack("{ss}", "namespace", namespace));
        *question = (struct question){census, view_fleet(census->view, namespace, on_answered, question)};
    }
    if (!census->measuring)
        uv_queue_work(census->timer.loop, &census->work, measure, on_measured);
    census->measuring = true;
    uv_timer_start(&census->timer, finish, (uint64_t)timeout_ms, 0);
}

struct view *census_view(const struct census *census) {
    return census->view;
}

struct census *census_open(uv_loop_t *loop, const struct settings *settings, struct error *err) {
    struct census *census = memory_zeroed(sizeof *census);
    census->settings = settings;
    census->questions = memory_zeroed(settings->namespaces.count * sizeof *census->questions);
    uv_timer_init(loop, &census->timer);
    census->timer.data = census->work.data = census;
    if (!settings->brokers || !settings->redis)
        error_set(err, ERROR_INVALID, "this needs the fleet's %s", settings->brokers ? "--redis" : "--brokers");
    else if ((census->view = view_open(loop, settings->redis, err)) &&
             (census->kafka = kafka_open_asker(settings, err)))
        return census;
    census_close(census);
    return NULL;
}

static void on_timer_closed(uv_handle_t *timer) {
    struct census *census = timer->data;
    census->timer_closed = true;
    if (census->view) /* Not sooner: the census may have been closed from one of the view's callbacks. */
        view_close(census->view);
    free_if_unused(census);
}

void census_close(struct census *census) {
    census->closed = true;
    abandon_questions(census);
    json_decref(census->report);
    census->report = NULL;
    uv_close((uv_handle_t *)&census->timer, on_timer_closed);
}
