#include "common/base/utf8.h"

/* The length that the first byte announces, or 0 if the bytes present cannot begin a character. */
static size_t announced_length(const unsigned char *at, size_t present) {
    if (at[0] < 0x80)
        return 1;
    if (at[0] < 0xC2 || at[0] > 0xF4)
        return 0;
    size_t len = at[0] < 0xE0 ? 2 : at[0] < 0xF0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and anything past U+10FFFF. */
    unsigned low = at[0] == 0xE0 ? 0xA0 : at[0] == 0xF0 ? 0x90 : 0x80;
    unsigned high = at[0] == 0xED ? 0x9F : at[0] == 0xF4 ? 0x8F : 0xBF;
    for (size_t i = 1; i < len && i < present; i++, low = 0x80, high = 0xBF)
        if (at[i] < low || at[i] > high)
            return 0;
    return len;
}

size_t utf8_valid_prefix(const char *bytes, size_t len) {
    size_t at = 0;
    while (at < len) {
        size_t step = announced_length((const unsigned char *)bytes + at, len - at);
        if (!step || step > len - at)
            break;
        at += step;
    }
    return at;
}

bool utf8_is_valid(const char *bytes, size_t len) {
    return utf8_valid_prefix(bytes, len) == len;
}

size_t utf8_unfinished_suffix(const char *bytes, size_t len) {
    for (size_t back = 1; back <= 3 && back <= len; back++)
        if (announced_length((const unsigned char *)bytes + len - back, back) > back)
            return back;
    return 0;
}
