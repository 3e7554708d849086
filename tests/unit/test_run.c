/* What the worker makes of a guest's frames, including those that only the first release's guest sends. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "worker/run/events.h"
#include "worker/run/result/draft.h"

static void assert_status(const char *stated, bool handed_over, const char *install_refusal, const char *expected) {
    scoped_json json_t *frame = value_pack("{sssss{ss}so*}", "id", "a", "status", stated, "error", "name", "Stated",
                                           "execution_time", handed_over ? json_real(0.001) : NULL);
    struct draft draft;
    struct error err;
    assert_int_equal(
        draft_read(&draft, frame, &(struct draft_order){.id = "a", .install_refusal = install_refusal}, &err), 0);
    assert_string_equal(value_get_text(draft.result, "status"), expected);
    assert_int_equal(value_get_int(draft.result, "exit_code", -1),
                     value_has_text(draft.result, "status", "error") ? 1 : -1);
    draft_clear(&draft);
}

static void a_job_that_reached_its_kernel_is_never_refused(void **state) {
    assert_status("rejected", true, NULL, "error");
    assert_status("unavailable", true, NULL, "error");
    assert_status("unavailable", true, "rejected", "error");
}

static void a_refusal_by_the_guest_or_the_worker_stands(void **state) {
    assert_status("rejected", false, NULL, "rejected");
    assert_status("unavailable", false, NULL, "unavailable");
    assert_status("rejected", true, "rejected", "rejected");
}

static void output_before_each_of_many_quick_calls_is_passed_on(void **state) {
    scoped_json json_t *body = value_pack("{sbs[s]}", "stream", true, "tools", "ask");
    struct events events = {.job = &(struct job){.body = body}};
    for (int seq = 1; seq < 2000; seq += 2) {
        scoped_json json_t *output = value_pack("{sssiss}", "event", "stdout", "seq", seq, "text", "a");
        scoped_json json_t *call = value_pack("{sssiss}", "call", "1", "seq", seq + 1, "name", "ask");
        scoped_json json_t *event = events_read_output(&events, output, 0);
        assert_non_null(event);
        assert_null(events_read_call(&events, call, 0));
        json_decref(events_answer(&events, call));
    }
    events_clear(&events);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_that_reached_its_kernel_is_never_refused),
        cmocka_unit_test(a_refusal_by_the_guest_or_the_worker_stands),
        cmocka_unit_test(output_before_each_of_many_quick_calls_is_passed_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
