/* Encoding and decoding values as JSON and MessagePack. */
#include <math.h>
#include <string.h>

#include "common/base/json_text.h"
#include "common/base/memory.h"
#include "common/wire/channel_data.h"
#include "common/wire/codec.h"
#include "common/wire/frame.h"
#include "tests/unit/check.h"
#include "tests/unit/dice.h"

#define BYTES(literal) literal, sizeof(literal) - 1

static const enum encoding encodings[] = {ENCODING_JSON, ENCODING_MSGPACK};
static struct error err;

static json_t *random_text(struct dice *dice) {
    char bytes[300];
    size_t len = dice_below(dice, dice_below(dice, 8) ? 8 : sizeof bytes);
    dice_fill(dice, bytes, len);
    return value_text(bytes, len);
}

static json_t *random_value(struct dice *dice, int depth) {
    union {
        int64_t integer;
        double real;
    } bits;
    dice_fill(dice, &bits, sizeof bits);
    size_t kind = dice_below(dice, depth ? 8 : 5);
    if (kind == 0)
        return bits.integer % 3 ? json_boolean(bits.integer & 1) : json_null();
    if (kind == 1)
        return json_integer(bits.integer >> dice_below(dice, 64));
    if (kind < 4)
        return json_real(kind == 2 && isfinite(bits.real) ? bits.real : (double)(bits.integer % 1000) / 10);
    if (kind == 4)
        return random_text(dice);
    json_t *container = kind == 5 ? json_array() : json_object();
    for (size_t count = dice_below(dice, depth == 1 ? 20 : 4); count; count--) {
        scoped_json json_t *key = random_text(dice), *item = random_value(dice, depth - 1);
        if (kind == 5)
            json_array_append(container, item);
        else
            json_object_set(container, json_string_value(key), item);
    }
    return container;
}

static void plain_data_comes_back_exactly(void **state) {
    struct dice dice = {6};
    for (int round = 0; round < 2000; round++) {
        scoped_json json_t *value = random_value(&dice, 4);
        enum encoding encoding = encodings[round % 2];
        scoped_buffer struct buffer bytes = {0};
        codec_encode(encoding, value, &bytes);
        scoped_json json_t *back = codec_decode(encoding, bytes.data, bytes.len, &err);
        assert_true(json_equal(value, back));
        if (json_is_object(value)) {
            assert_int_equal(codec_detect(bytes.data, bytes.len), encoding);
            assert_null(codec_decode(encoding, bytes.data, dice_below(&dice, bytes.len), &err));
        }
    }
}

static void json_is_printed_as_jansson_prints_it(void **state) {
    struct dice dice = {7};
    char ascii[128];
    for (size_t i = 0; i < sizeof ascii; i++)
        ascii[i] = (char)i;
    for (int round = 0; round < 1000; round++) {
        scoped_json json_t *value = round ? random_value(&dice, 4) : value_text(ascii, sizeof ascii);
        scoped_text char *expected = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(17));
        scoped_buffer struct buffer text = {0};
        json_text_append(&text, value, 17);
        assert_string_equal(text.data, expected);
    }
}

static void json_is_compact_with_short_reals_and_base64(void **state) {
    scoped_json json_t *value =
        value_pack("{s[ffo]so}", "a", 0.1, 2.0, value_binary("\0\xFF", 2), "b", value_opaque(BYTES("\xD4\x01\x00")));
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, value, &text);
    assert_string_equal(text.data, "{\"a\":[0.1,2.0,\"AP8=\"],\"b\":null}");
    assert_true(value_is_binary(json_array_get(value_get(value, "a"), 2))); /* The original is untouched. */
}

static void a_real_is_exact_whatever_its_neighbours_need(void **state) {
    static const double neighbours[] = {0.1, 1.0 / 3, 0.1 + 0.2}; /* They need 15, 16 and 17 digits. */
    for (int exponent = -1022; exponent < 1024; exponent++) {
        for (size_t i = 0; i < COUNT_OF(neighbours); i++) {
            scoped_json json_t *value = value_pack("[ff]", ldexp(1, exponent), neighbours[i]);
            scoped_buffer struct buffer text = {0};
            codec_encode(ENCODING_JSON, value, &text);
            scoped_json json_t *again = codec_decode(ENCODING_JSON, text.data, text.len, &err);
            assert_true(json_equal(value, again));
        }
    }
}

static void a_nul_in_a_key_hides_nothing_from_the_json_encoder(void **state) {
    scoped_json json_t *value = codec_decode(ENCODING_MSGPACK, BYTES("\x81\xA3x\0y\xC4\x01\xFF"), &err);
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, value, &text);
    assert_string_equal(text.data, "{\"x\\u0000y\":\"/w==\"}");
}

static void what_json_cannot_hold_is_echoed_verbatim(void **state) {
    static const char packed[] = "\x96"
                                 "\xD6\xFF\x00\x00\x00\x01"             /* A timestamp. */
                                 "\xCF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF" /* 2^64 - 1 */
                                 "\xCA\x7F\xC0\x00\x00"                 /* NaN */
                                 "\xA1\xFF"                             /* Text that is not UTF-8. */
                                 "\x81\x01\x02"                         /* {1: 2} */
                                 "\xC4\x01\xFE";                        /* Binary. */
    scoped_json json_t *value = codec_decode(ENCODING_MSGPACK, BYTES(packed), &err);
    for (size_t i = 0; i < 5; i++)
        assert_true(value_is_opaque(json_array_get(value, i)));
    scoped_buffer struct buffer again = {0};
    codec_encode(ENCODING_MSGPACK, value, &again);
    assert_int_equal(again.len, sizeof packed - 1);
    assert_memory_equal(again.data, packed, again.len);
}

static void assert_refused(enum encoding encoding, const char *bytes, size_t len, const char *part) {
    assert_null(codec_decode(encoding, bytes, len, &err));
    if (err.kind != ERROR_INVALID || !strstr(err.message, part))
        fail_msg("\"%s\" lacks \"%s\"", err.message, part);
}

static void malformed_input_says_where(void **state) {
    assert_refused(ENCODING_JSON, NULL, 0, "empty");
    assert_refused(ENCODING_JSON, BYTES("{\n\"a\": nope}"), "line 2");
    assert_refused(ENCODING_JSON, BYTES("{} {}"), "end of file expected");
    assert_refused(ENCODING_JSON, BYTES("\"\\ud800\""), "invalid Unicode");
    assert_refused(ENCODING_MSGPACK, BYTES("\x80\x80"), "byte 1: more follows");
    assert_refused(ENCODING_MSGPACK, BYTES("\x91\xC1"), "byte 1: unknown type");
    assert_refused(ENCODING_MSGPACK, BYTES("\xDF\x00"), "ends too soon");
    for (const char *header = "\xDB\xC6\xC9\xDD\xDF"; *header; header++) /* Each declares 2 GB. */
        assert_refused(ENCODING_MSGPACK, (char[]){*header, 127, 0, 0, 0, 0, 0}, 7, "declares more than is there");
}

static void check_limit(json_t *at_limit, const char *part) {
    scoped_json json_t *beyond = value_pack("[o]", at_limit);
    for (size_t i = 0; i < COUNT_OF(encodings); i++) {
        scoped_buffer struct buffer fits = {0}, over = {0};
        codec_encode(encodings[i], at_limit, &fits);
        codec_encode(encodings[i], beyond, &over);
        scoped_json json_t *back = codec_decode(encodings[i], fits.data, fits.len, &err);
        assert_non_null(back);
        assert_refused(encodings[i], over.data, over.len, part);
    }
}

static void both_encodings_have_the_same_limits(void **state) {
    json_t *deep = value_pack("{ss}", "[[", "\"{[");
    for (int level = 1; level < CODEC_MAX_DEPTH; level++)
        deep = value_pack("[o]", deep);
    check_limit(deep, "more than 100 levels");
    json_t *wide = value_pack("[{sn}[]]", ",");
    while (json_array_size(wide) < CODEC_MAX_ITEMS - 2)
        json_array_append(wide, json_null());
    check_limit(wide, "more than 200000 values");
}

static void members_are_salvaged_from_around_a_fault(void **state) {
    static const char *const keys[] = {"id", "n", NULL};
    scoped_json json_t *expected = value_pack("{ssss}", "id", "j", "n", "18446744073709551616");
    scoped_json json_t *text =
        codec_salvage(ENCODING_JSON,
                      BYTES("{\"a\":[{\"id\":NaN}, \"]\\\"\"], \"id\" : \"j\",\"n\":18446744073709551616,\"cut"), keys);
    assert_true(json_equal(text, expected));
    scoped_json json_t *packed =
        codec_salvage(ENCODING_MSGPACK, BYTES("\x83\x01\x91\x80\xA2id\xA1j\xA1n\xDB\xFF"), keys);
    json_object_del(expected, "n");
    assert_true(json_equal(packed, expected));
}

static void frames_survive_any_split(void **state) {
    struct dice dice = {7};
    scoped_json json_t *sent = json_array(), *received = json_array();
    scoped_buffer struct buffer stream = {0}, in = {0};
    for (size_t i = 0; i < 200; i++) {
        json_array_append_new(sent, value_pack("{ssso}", "type", "t", "value", random_value(&dice, 2)));
        assert_int_equal(frame_encode(json_array_get(sent, i), &stream, &err), 0);
    }
    for (size_t at = 0, len; at < stream.len; at += len) {
        len = 1 + dice_below(&dice, stream.len - at < 90 ? stream.len - at : 90);
        buffer_append(&in, stream.data + at, len);
        for (json_t *frame; frame_decode(&in, &frame, &err) == 1;)
            json_array_append_new(received, frame);
    }
    assert_true(json_equal(sent, received));
    assert_int_equal(in.len, 0);
}

static void a_channels_data_is_an_ordinary_frame(void **state) {
    scoped_buffer struct buffer in = {0};
    int64_t route;
    channel_data_write_head(buffer_reserve(&in, CHANNEL_DATA_HEAD_BYTES), -7, 3);
    buffer_commit(&in, CHANNEL_DATA_HEAD_BYTES);
    buffer_append(&in, "abc", 3);
    for (size_t len = 0; len < in.len; len++)
        assert_int_equal(channel_data_read_head(in.data, len, &route), 0);
    assert_true(channel_data_read_head(in.data, in.len, &route) == 3 && route == -7);
    scoped_json json_t *frame = NULL;
    scoped_json json_t *meant =
        value_pack("{sssiso}", "type", "channel_data", "route", -7, "data", value_binary("abc", 3));
    assert_true(frame_decode(&in, &frame, &err) == 1 && json_equal(frame, meant) && !in.len);
    json_object_set_new(meant, "more", json_string("a frame that is as long as a head"));
    assert_int_equal(frame_encode(meant, &in, &err), 0);
    assert_int_equal(channel_data_read_head(in.data, in.len, &route), 0);
}

static void assert_bad_frame(const char *bytes, size_t len, const char *message) {
    scoped_buffer struct buffer in = {0};
    buffer_append(&in, bytes, len);
    json_t *frame;
    assert_int_equal(frame_decode(&in, &frame, &err), -1);
    assert_string_equal(err.message, message);
}

static void a_bad_frame_is_refused_at_both_ends(void **state) {
    assert_bad_frame(BYTES("\x00\x40\x00\x01"), "a frame of 4194305 bytes is over the limit of 4194304");
    assert_bad_frame(BYTES("\0\0\0\0"), "unreadable frame: the value is empty");
    assert_bad_frame(BYTES("\0\0\0\x01\x80"), "a frame has no type");
    scoped_text char *zeroes = memory_zeroed(FRAME_MAX_BYTES);
    scoped_json json_t *large = value_pack("{ssso}", "type", "t", "data", value_binary(zeroes, FRAME_MAX_BYTES));
    scoped_buffer struct buffer out = {0};
    buffer_append(&out, "kept", 4);
    assert_int_equal(frame_encode(large, &out, &err), -1);
    assert_int_equal(out.len, 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plain_data_comes_back_exactly),
        cmocka_unit_test(json_is_printed_as_jansson_prints_it),
        cmocka_unit_test(json_is_compact_with_short_reals_and_base64),
        cmocka_unit_test(a_real_is_exact_whatever_its_neighbours_need),
        cmocka_unit_test(a_nul_in_a_key_hides_nothing_from_the_json_encoder),
        cmocka_unit_test(what_json_cannot_hold_is_echoed_verbatim),
        cmocka_unit_test(malformed_input_says_where),
        cmocka_unit_test(both_encodings_have_the_same_limits),
        cmocka_unit_test(members_are_salvaged_from_around_a_fault),
        cmocka_unit_test(frames_survive_any_split),
        cmocka_unit_test(a_channels_data_is_an_ordinary_frame),
        cmocka_unit_test(a_bad_frame_is_refused_at_both_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
