/* The helpers of common/base. */
#include <errno.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/backoff.h"
#include "common/base/base64.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/utf8.h"
#include "common/base/value.h"
#include "tests/unit/check.h"
#include "tests/unit/dice.h"

static void an_error_gains_context_and_keeps_its_kind(void **state) {
    struct error err;
    assert_int_equal(error_set(&err, ERROR_GONE, "no %s", "sandbox"), -1);
    assert_int_equal(error_wrap(&err, "attach %d", 7), -1);
    assert_string_equal(err.message, "attach 7: no sandbox");
    assert_int_equal(err.kind, ERROR_GONE);
    error_set(&err, ERROR_INVALID, "(%s)", err.message);
    assert_string_equal(err.message, "(attach 7: no sandbox)");
    errno = ENOENT;
    error_errno(&err, "open");
    assert_string_equal(err.message, "open: No such file or directory");
    assert_int_equal(err.kind, ERROR_SYSTEM);
}

static void a_message_is_utf8_wherever_it_is_cut(void **state) {
    struct error err;
    for (int pad = 500; pad < 520; pad++) {
        error_set(&err, ERROR_INVALID, "\xFF%*s\xF0\x9F\x98\x80\xF0\x9F\x98\x80", pad, "");
        assert_true(utf8_is_valid(err.message, strlen(err.message)));
        error_wrap(&err, "x");
        assert_true(utf8_is_valid(err.message, strlen(err.message)));
        assert_memory_equal(err.message, "x: ? ", 5);
    }
}

static void a_buffer_behaves_as_a_queue_of_bytes(void **state) {
    static char stream[200000];
    struct dice dice = {1};
    dice_fill(&dice, stream, sizeof stream);
    scoped_buffer struct buffer buffer = {0};
    for (size_t in = 0, out = 0; in < sizeof stream - 1000;) {
        size_t added = dice_below(&dice, 1000), taken = dice_below(&dice, buffer.len + 1);
        buffer_append(&buffer, stream + in, added);
        buffer_consume(&buffer, taken);
        in += added;
        out += taken;
        assert_int_equal(buffer.len, in - out);
        assert_memory_equal(buffer.data, stream + out, buffer.len);
        assert_int_equal(buffer.data[buffer.len], 0);
    }
}

static void base64_matches_openssl_and_comes_back(void **state) {
    struct dice dice = {2};
    for (size_t len = 0; len < 200; len++) {
        unsigned char bytes[200] = {0}, expected[300];
        dice_fill(&dice, bytes, len);
        EVP_EncodeBlock(expected, bytes, (int)len);
        scoped_buffer struct buffer text = {0}, back = {0};
        base64_encode(&text, bytes, len);
        assert_string_equal(text.data, (char *)expected);
        assert_true(base64_decode(&back, text.data, len % 2 ? text.len : strcspn(text.data, "=")));
        assert_int_equal(back.len, len);
        assert_memory_equal(back.data, bytes, len);
    }
}

static void bad_base64_adds_nothing(void **state) {
    static const char *const bad[] = {"A",        "AAAAA", "AA=",  "AA===", "A=AA",
                                      "AA==AA==", "AA A",  "AA-_", "=",     "\xC3\xA9"};
    scoped_buffer struct buffer out = {0};
    assert_true(base64_decode(&out, "aG\r\nk=\n", 7));
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        if (base64_decode(&out, bad[i], strlen(bad[i])))
            fail_msg("took %s", bad[i]);
        assert_string_equal(out.data, "hi");
    }
}

/* Mostly the bytes at which UTF-8's rules change. */
static size_t awkward_bytes(struct dice *dice, char out[8]) {
    static const char edges[] = "a\x7F\x80\x8F\x90\x9F\xA0\xBF\xC1\xC2\xDF\xE0\xE1\xED\xEF\xF0\xF1\xF4\xF5\xFF";
    size_t len = dice_below(dice, 7);
    for (size_t i = 0; i < len; i++)
        out[i] = edges[dice_below(dice, sizeof edges)];
    return len;
}

static void utf8_agrees_with_jansson_and_repairs_only_what_is_wrong(void **state) {
    struct dice dice = {3};
    for (int round = 0; round < 100000; round++) {
        char bytes[8] = {0};
        size_t len = awkward_bytes(&dice, bytes);
        scoped_json json_t *checked = json_stringn(bytes, len), *repaired = value_text(bytes, len);
        assert_int_equal(utf8_is_valid(bytes, len), checked != NULL);
        assert_true(value_is_text(repaired));
        assert_true(utf8_is_valid(json_string_value(repaired), json_string_length(repaired)));
        assert_memory_equal(json_string_value(repaired), bytes, utf8_valid_prefix(bytes, len));
        assert_true(!checked || json_equal(checked, repaired));
    }
}

static void a_cut_character_is_known_as_unfinished(void **state) {
    const char *text = "a\xC3\xA9\xE2\x82\xAC\xF0\x9F\x98\x80";
    static const size_t expected[] = {0, 0, 1, 0, 1, 2, 0, 1, 2, 3, 0};
    for (size_t len = 0; len <= strlen(text); len++)
        assert_int_equal(utf8_unfinished_suffix(text, len), expected[len]);
    assert_int_equal(utf8_unfinished_suffix("\xED\xA0", 2), 0); /* A surrogate, which nothing completes. */
}

static void times_are_rfc_3339(void **state) {
    static const struct {
        const char *text;
        int64_t ms;
    } good[] = {
        {"1970-01-01T00:00:00Z", 0},
        {"1970-01-01t01:00:00.5+01:00", 500},
        {"1969-12-31 23:30:00.123999-00:30", 123},
        {"2024-02-29T00:00:00z", 1709164800000},
        {"2016-12-31T23:59:60Z", 1483228800000},
    };
    static const char *const bad[] = {
        "",
        "2024-01-01",
        "2024-01-01T00:00:00",
        "2023-02-29T00:00:00Z",
        "2024-00-10T00:00:00Z",
        "2024-01-00T00:00:00Z",
        "2024-01-01T24:00:00Z",
        "2024-01-01T00:00:00.Z",
        "2024-01-01T00:00:00+0100",
        "2024-01-01T00:00:00Z ",
    };
    int64_t ms;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(clock_parse(good[i].text, &ms));
        assert_int_equal(ms, good[i].ms);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        if (clock_parse(bad[i], &ms))
            fail_msg("took %s", bad[i]);
    struct dice dice = {4};
    for (int round = 0; round < 2000; round++) {
        char text[CLOCK_TEXT_SIZE];
        int64_t written = ((int64_t)dice_next(&dice) - 1000000000) * 1009;
        clock_format(text, written);
        assert_true(clock_parse(text, &ms));
        assert_int_equal(ms, written);
    }
}

static void backoff_doubles_up_to_its_limit(void **state) {
    assert_in_range(backoff_ms(0, 5000), 75, 100);
    assert_in_range(backoff_ms(3, 5000), 600, 800);
    assert_in_range(backoff_ms(4000000000U, 5000), 3750, 5000);
}

static void binary_data_never_passes_for_text(void **state) {
    scoped_json json_t *map = value_pack("{sosososn}", "binary", value_binary("ok", 2), "text", value_text("ok\0x", 4),
                                         "forged", value_text("\xFFok", 3), "null");
    size_t len;
    assert_null(value_get_text(map, "binary"));
    assert_memory_equal(value_bytes(value_get(map, "binary"), &len), "ok", 2);
    assert_int_equal(len, 2);
    assert_false(value_has_text(map, "text", "ok"));
    assert_false(value_is_binary(value_get(map, "forged")));
    assert_null(value_get(map, "null"));
    assert_null(value_bytes(NULL, &len));
    assert_int_equal(value_get_int(NULL, "x", 9), 9);
}

static void a_log_entry_is_one_line_of_json_whatever_it_quotes(void **state) {
    scoped_fd int file = memfd_create("log", MFD_CLOEXEC), saved = dup(STDERR_FILENO);
    dup2(file, STDERR_FILENO);
    log_debug("hidden", "{so}", "taken", json_object());
    log_warn("seen", "{ss}", "name", "a\nb\"");
    log_error("broken", "{ss}", "name", "\xFF");
    dup2(saved, STDERR_FILENO);
    char text[1000] = {0};
    assert_true(pread(file, text, sizeof text - 1, 0) > 0);
    size_t first_len = strcspn(text, "\n");
    scoped_json json_t *first = json_loadb(text, first_len, 0, NULL), *second = json_loads(text + first_len, 0, NULL);
    assert_true(value_has_text(first, "event", "seen") && value_has_text(first, "level", "warn"));
    assert_true(value_has_text(first, "name", "a\nb\""));
    assert_true(value_has_text(second, "event", "broken") && value_get(second, "fields_lost"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_error_gains_context_and_keeps_its_kind),
        cmocka_unit_test(a_message_is_utf8_wherever_it_is_cut),
        cmocka_unit_test(a_buffer_behaves_as_a_queue_of_bytes),
        cmocka_unit_test(base64_matches_openssl_and_comes_back),
        cmocka_unit_test(bad_base64_adds_nothing),
        cmocka_unit_test(utf8_agrees_with_jansson_and_repairs_only_what_is_wrong),
        cmocka_unit_test(a_cut_character_is_known_as_unfinished),
        cmocka_unit_test(times_are_rfc_3339),
        cmocka_unit_test(backoff_doubles_up_to_its_limit),
        cmocka_unit_test(binary_data_never_passes_for_text),
        cmocka_unit_test(a_log_entry_is_one_line_of_json_whatever_it_quotes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
