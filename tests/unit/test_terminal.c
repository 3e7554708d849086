/* Making foreign text safe to print on a terminal. */
#include <string.h>

#include "common/base/memory.h"
#include "tests/unit/check.h"
#include "worker/cli/terminal.h"

static void what_is_not_plainly_visible_is_escaped(void **state) {
    static const char *const cases[][2] = {
        {"caf\u00e9 \u65e5\u672c", "caf\u00e9 \u65e5\u672c"},
        {"\033[2J\r\n\t\x7f", "\\x1b[2J\\x0d\\x0a\\x09\\x7f"},
        {"\xc2\x9b \x9b \xe6\x97", "\\u{9b} \\x9b \\xe6\\x97"},
        {"\u202e\u202c\u200b\u2028\U000e0041", "\\u{202e}\\u{202c}\\u{200b}\\u{2028}\\u{e0041}"},
        {"\\x1b", "\\\\x1b"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        scoped_buffer struct buffer out = {0};
        terminal_text(&out, cases[i][0], strlen(cases[i][0]), SIZE_MAX);
        assert_string_equal(out.data, cases[i][1]);
    }
}

static void columns_are_counted_as_a_terminal_does(void **state) {
    scoped_buffer struct buffer out = {0};
    scoped_json json_t *rows = value_pack("[[ss][si][sn]]", "\u65e5\u672c", "x", "e\u0301", 7, "\n");
    terminal_table(&out, rows);
    assert_int_equal(terminal_text(&out, "ab\u65e5", 5, 3), 5);
    assert_string_equal(out.data, "\u65e5\u672c  x\ne\u0301     7\n\\x0a  -\nab...");
}

static void json_is_printable_ascii(void **state) {
    scoped_buffer struct buffer out = {0};
    scoped_json json_t *value = value_pack("[oo]", value_text("\0\x7f\xc2\x9b", 4), value_binary("\xff", 1));
    terminal_json(&out, value);
    assert_string_equal(out.data, "[\"\\u0000\\u007f\\u009B\",\"/w==\"]\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_not_plainly_visible_is_escaped),
        cmocka_unit_test(columns_are_counted_as_a_terminal_does),
        cmocka_unit_test(json_is_printable_ascii),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
