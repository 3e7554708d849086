/* The formats that the E2B backend reads and writes. */
#include "tests/unit/check.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/wire/connect.h"
#include "worker/sandbox/e2b/wire.h"

static void assert_urls(struct e2b_variables variables, const char *given_domain, const char *api, const char *envd) {
    struct e2b_account account;
    struct error err;
    variables.api_key = "e2b_00";
    assert_int_equal(e2b_account_read(&account, &variables, &err), 0);
    scoped_text char *url = e2b_envd_url(&account, "iabc", given_domain);
    assert_string_equal(account.api_url, api);
    assert_string_equal(url ? url : "none", envd);
    e2b_account_free(&account);
}

static void urls_follow_the_sdks(void **state) {
    assert_urls((struct e2b_variables){0}, NULL, "https://api.e2b.app", "https://sandbox.e2b.app");
    assert_urls((struct e2b_variables){.domain = "", .api_url = "", .sandbox_url = ""}, "", "https://api.e2b.app",
                "https://sandbox.e2b.app");
    assert_urls((struct e2b_variables){.domain = "own.test"}, NULL, "https://api.own.test",
                "https://49983-iabc.own.test");
    assert_urls((struct e2b_variables){0}, "eu.own.test", "https://api.e2b.app", "https://49983-iabc.eu.own.test");
    assert_urls((struct e2b_variables){.domain = "own.test", .api_url = "http://a.test:3000/x//"}, "e2b.dev",
                "http://a.test:3000/x", "https://sandbox.e2b.dev");
    assert_urls((struct e2b_variables){.sandbox_url = "http://b.test/"}, "eu.own.test", "https://api.e2b.app",
                "http://b.test");
    assert_urls((struct e2b_variables){0}, "own.test/@other.test", "https://api.e2b.app", "none");
}

static void a_handle_cannot_change_a_url_or_a_header(void **state) {
    assert_true(e2b_handle_is_valid("i0123abc"));
    const char *const bad[] = {NULL, "", "..", "a/b", "a.b", "a?b", "a\r\nb", "a b"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(e2b_handle_is_valid(bad[i]));
}

static void a_bad_variable_is_named_and_not_quoted(void **state) {
    const struct {
        struct e2b_variables variables;
        const char *name;
    } cases[] = {
        {{0}, "E2B_API_KEY"},
        {{.api_key = ""}, "E2B_API_KEY"},
        {{.api_key = "hush\n"}, "E2B_API_KEY"},
        {{.api_key = "hush\xc2\xa0"}, "E2B_API_KEY"},
        {{.api_key = "k", .domain = "https://hush.test"}, "E2B_DOMAIN"},
        {{.api_key = "k", .api_url = "hush.test"}, "E2B_API_URL"},
        {{.api_key = "k", .api_url = "http:///"}, "E2B_API_URL"},
        {{.api_key = "k", .sandbox_url = "https://a.test/?hush"}, "E2B_SANDBOX_URL"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct e2b_account account;
        struct error err;
        assert_int_equal(e2b_account_read(&account, &cases[i].variables, &err), -1);
        assert_int_equal(err.kind, ERROR_INVALID);
        assert_non_null(strstr(err.message, cases[i].name));
        assert_null(strstr(err.message, "hush"));
        e2b_account_free(&account);
    }
}

static void metadata_is_encoded_three_times(void **state) {
    scoped_json json_t *metadata = value_pack("{ssss}", "a", "x y", "b&", "");
    scoped_buffer struct buffer query = {0};
    e2b_metadata_query(&query, metadata);
    assert_string_equal(query.data, "a%3Dx%252520y%26b%252526%3D");
}

static void add_frame(struct buffer *out, char flags, const char *payload) {
    size_t len = strlen(payload);
    buffer_append(out, (char[]){flags, 0, 0, (char)(len >> 8), (char)len}, 5);
    buffer_append(out, payload, len);
}

static void events_are_the_same_however_the_bytes_are_split(void **state) {
    static const struct {
        const char *payload, *bytes;
        int64_t number;
        enum e2b_event_kind kind;
    } frames[] = {
        {"{\"event\":{\"start\":{\"pid\":42}}}", "", 42, E2B_EVENT_START},
        {"{ \"event\": {\"data\": {\"stdout\": \"aGkK\"}}, \"new\": 1}", "hi\n", 0, E2B_EVENT_STDOUT},
        {"{\"event\":{\"data\":{\"stderr\":\"/w==\"}}}", "\xff", 0, E2B_EVENT_STDERR},
        {"{\"event\":{\"keepalive\":{}}}", "", 0, E2B_EVENT_OTHER},
        {"{\"event\":{\"end\":{\"exited\":true,\"status\":\"exit status 0\"}}}", "", 0, E2B_EVENT_END},
        {"{\"event\":{\"end\":{\"exitCode\":3,\"exited\":true,\"error\":\"exit status 3\"}}}", "", 3, E2B_EVENT_END},
        {"{\"event\":{\"end\":{\"exitCode\":-1,\"status\":\"signal: killed\"}}}", "", -1, E2B_EVENT_END},
        {"{\"event\":{\"end\":{}}}", "", -1, E2B_EVENT_END},
        {"{}", "", 0, E2B_EVENT_CLOSE},
        {"{\"error\":{\"code\":\"unavailable\",\"message\":\"bye\"}}", "unavailable: bye", 0, E2B_EVENT_CLOSE},
    };
    scoped_buffer struct buffer all = {0};
    for (size_t i = 0; i < COUNT_OF(frames); i++)
        add_frame(&all, frames[i].kind == E2B_EVENT_CLOSE ? 2 : 0, frames[i].payload);
    for (size_t step = 1; step <= all.len; step++) {
        scoped_buffer struct buffer in = {0};
        struct e2b_event event;
        struct error err;
        size_t seen = 0;
        for (size_t at = 0; at < all.len; at += step) {
            buffer_append(&in, all.data + at, all.len - at < step ? all.len - at : step);
            for (; e2b_event_decode(&in, &event, &err) == 1; seen++) {
                assert_int_equal(event.kind, frames[seen].kind);
                assert_int_equal(event.number, frames[seen].number);
                assert_string_equal(event.bytes.len ? event.bytes.data : "", frames[seen].bytes);
                buffer_free(&event.bytes);
            }
        }
        assert_int_equal(seen, COUNT_OF(frames));
        assert_int_equal(in.len, 0);
    }
}

static void assert_refused(struct buffer *in) {
    struct e2b_event event;
    struct error err;
    assert_int_equal(e2b_event_decode(in, &event, &err), -1);
    assert_int_equal(err.kind, ERROR_TRANSIENT);
    buffer_free(in);
}

static void a_bad_frame_says_nothing_of_the_sandbox(void **state) {
    const char *const payloads[] = {"",
                                    "[]",
                                    "{",
                                    "{\"event\":{\"start\":{}}}",
                                    "{\"event\":{\"data\":{\"stdout\":\"*\"}}}",
                                    "{\"event\":{\"data\":{\"stdout\":1}}}"};
    struct buffer in = {0};
    for (size_t i = 0; i < COUNT_OF(payloads); i++) {
        add_frame(&in, 0, payloads[i]);
        assert_refused(&in);
    }
    add_frame(&in, 1, "{}"); /* Compressed, which we never ask for. */
    assert_refused(&in);
    buffer_append(&in, "\0\x7f\0\0\0", 5);
    assert_refused(&in);
}

static void a_request_is_framed(void **state) {
    scoped_json json_t *message = value_pack("{sb}", "a", true);
    scoped_buffer struct buffer out = {0};
    connect_frame_write(&out, message, false);
    assert_int_equal(out.len, 15);
    assert_memory_equal(out.data, "\0\0\0\0\x0a{\"a\":true}", 15);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(urls_follow_the_sdks),
        cmocka_unit_test(a_handle_cannot_change_a_url_or_a_header),
        cmocka_unit_test(a_bad_variable_is_named_and_not_quoted),
        cmocka_unit_test(metadata_is_encoded_three_times),
        cmocka_unit_test(events_are_the_same_however_the_bytes_are_split),
        cmocka_unit_test(a_bad_frame_says_nothing_of_the_sandbox),
        cmocka_unit_test(a_request_is_framed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
