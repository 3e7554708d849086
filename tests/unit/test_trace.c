/* Which values of `traceparent` are valid. */
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/trace.h"
#include "tests/unit/check.h"

#define TRACE "0123456789abcdef0123456789abcdef"
#define PARENT "fedcba9876543210"

static void only_a_valid_traceparent_is_read(void **state) {
    static const char *const cases[][2] = {
        {"00-" TRACE "-" PARENT "-01", "00-" TRACE "-" PARENT "-01"},
        {"01-" TRACE "-" PARENT "-00-\033[2J", "01-" TRACE "-" PARENT "-00"},
        {"00-" TRACE "-" PARENT "-01-more", ""},
        {"01-" TRACE "-" PARENT "-01x", ""},
        {"ff-" TRACE "-" PARENT "-01", ""},
        {"00-" TRACE "-" PARENT "-0A", ""},
        {"00-" TRACE "_" PARENT "-01", ""},
        {"00-" TRACE "-" PARENT "-0", ""},
        {"00-" TRACE "-0000000000000000-01", ""},
        {"00-00000000000000000000000000000000-" PARENT "-01", ""},
    };
    char out[TRACE_SIZE];
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(trace_read(out, cases[i][0], strlen(cases[i][0])), *cases[i][1] != '\0');
        assert_string_equal(out, cases[i][1]);
    }
    assert_false(trace_read(out, NULL, 0));
    assert_false(trace_read(out, "00-" TRACE "-" PARENT "-0\0", TRACE_SIZE - 1));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(only_a_valid_traceparent_is_read)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
