/* Cutting a file into JSON values, however it was saved. */

#include "common/base/buffer.h"
#include "common/wire/json_stream.h"
#include "tests/unit/check.h"

/* Each item as LINE/ARRAY:BYTES, and each fault as LINE!. The same however the input is cut into chunks. */
static void expect_bytes(const char *input, size_t len, const char *expected) {
    for (size_t chunk = 1; chunk <= len + 1; chunk++) {
        struct json_stream *stream = json_stream_open(40);
        scoped_buffer struct buffer seen = {0};
        struct json_item item;
        struct error err;
        size_t at = 0;
        for (enum json_stream_step step; (step = json_stream_next(stream, &item, &err)) != JSON_STREAM_END;) {
            size_t next = len - at < chunk ? len - at : chunk;
            if (step == JSON_STREAM_ITEM)
                buffer_printf(&seen, "%d/%d:%.*s ", (int)item.line, (int)item.array, (int)item.len, item.bytes);
            else if (step == JSON_STREAM_FAULT)
                buffer_printf(&seen, "%d! ", (int)item.line);
            else if (next)
                json_stream_feed(stream, input + at, next);
            else
                json_stream_end(stream);
            at += step == JSON_STREAM_MORE ? next : 0;
        }
        json_stream_close(stream);
        assert_string_equal(seen.data ? seen.data : "", expected);
    }
}

#define EXPECT(input, expected) expect_bytes(input, sizeof(input) - 1, expected)

static void files_are_read_however_they_were_saved(void **state) {
    EXPECT("", "");
    EXPECT("\xEF\xBB\xBF{}\r\n\r\n  {\"a\":\"}\\\"\"}\r\xEF\xBB\xBF{}", "1/0:{} 3/0:{\"a\":\"}\\\"\"} 4/0:{} ");
    EXPECT("[\n  {\n    \"a\": [1]\n  },\n  {}\n]\n[[{}]]", "2/1:{\n    \"a\": [1]\n  } 5/1:{} 7/2:[{}] ");
    EXPECT("{\n\"a\": [\n{},\n{}\n]\n}", "1/0:{\n\"a\": [\n{},\n{}\n]\n} ");
    EXPECT("\xFF\xFE{\0\"\0\xE9\0\"\0}\0", "1/0:{\"\\u00e9\"} ");
    EXPECT("\0{\0}", "1/0:{} ");
}

static void a_fault_costs_only_its_own_item(void **state) {
    EXPECT("{\"a\":\"cut\n{}", "1! 2/0:{} ");
    EXPECT("{\"a\":1\n{}", "1! 2/0:{} ");
    EXPECT("{\"a\":[\n{\"b\":1}\n{}\n", "1! 2/0:{\"b\":1} 3/0:{} ");
    EXPECT("{\"a\":\n{}", "1! 2/0:{} ");
    EXPECT("hello\n{}\n7", "1! 2/0:{} 3! ");
    EXPECT("[\n {\"a\n },\n {}\n]", "2! 4/1:{} ");
    EXPECT("[{},{\"a\n[{}]", "1/1:{} 1! 2/2:{} ");
    EXPECT("\n[{},", "2/1:{} 2! ");
    EXPECT("{\"a\":\"0123456789012345678901234567890123456789\"}\n{}", "1! 2/0:{} ");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(files_are_read_however_they_were_saved),
        cmocka_unit_test(a_fault_costs_only_its_own_item),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
