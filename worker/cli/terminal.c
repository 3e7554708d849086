#include "worker/cli/terminal.h"

#include <locale.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"
#include "common/wire/codec.h"

#define CELL_MAX_WIDTH 200

/* What the C library calls printable, but breaks lines, takes no room or sets the direction. */
static bool is_invisible(uint32_t code) {
    static const uint32_t ranges[][2] = {{0xad, 0xad},     {0x61c, 0x61c},   {0x180e, 0x180e},
                                         {0x200b, 0x200f}, {0x2028, 0x202e}, {0x2060, 0x206f},
                                         {0xfeff, 0xfeff}, {0xfff9, 0xfffb}, {0xe0000, 0xe007f}};
    for (size_t i = 0; i < COUNT_OF(ranges); i++)
        if (code >= ranges[i][0] && code <= ranges[i][1])
            return true;
    return false;
}

/* Returns the character's width, or a negative number if it must be escaped. On a machine without the C.UTF-8 locale,
 * everything but ASCII is escaped. */
static int width_of(uint32_t code) {
    static locale_t utf8;
    if (code < 0xa0)
        return code >= ' ' && code < 0x7f ? 1 : -1;
    if (is_invisible(code) || (!utf8 && !(utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL))))
        return -1;
    locale_t before = uselocale(utf8);
    int width = wcwidth((wchar_t)code);
    uselocale(before);
    return width;
}

/* Writes how the first character is shown, and returns how many bytes it has. */
static size_t show_first(const char *bytes, size_t len, char shown[16], size_t *width) {
    const unsigned char *at = (const unsigned char *)bytes;
    size_t size = *at < 0x80 ? 1 : *at < 0xe0 ? 2 : *at < 0xf0 ? 3 : 4;
    bool valid = size <= len && utf8_is_valid(bytes, size);
    size = valid ? size : 1;
    uint32_t code = size == 1 ? *at : *at & (0x7fU >> size);
    for (size_t i = 1; i < size; i++)
        code = code << 6 | (at[i] & 0x3fU);
    int columns = valid ? width_of(code) : -1;
    if (code == '\\')
        columns = snprintf(shown, 16, "\\\\");
    else if (columns >= 0)
        (void)snprintf(shown, 16, "%.*s", (int)size, bytes);
    else
        columns = size == 1 ? snprintf(shown, 16, "\\x%02x", code) : snprintf(shown, 16, "\\u{%x}", code);
    *width = (size_t)columns;
    return size;
}

size_t terminal_text(struct buffer *out, const char *bytes, size_t len, size_t max_width) {
    size_t taken = 0;
    buffer_append(out, "", 0);
    for (size_t at = 0, width; at < len; taken += width) {
        char shown[16];
        at += show_first(bytes + at, len - at, shown, &width);
        if (width > max_width - taken) {
            buffer_printf(out, "...");
            return taken + 3;
        }
        buffer_append(out, shown, strlen(shown));
    }
    return taken;
}

void terminal_line(struct buffer *out, const char *text) {
    terminal_text(out, text, strlen(text), SIZE_MAX);
    buffer_append(out, "\n", 1);
}

void terminal_json(struct buffer *out, const json_t *value) {
    scoped_buffer struct buffer plain = {0};
    codec_encode(ENCODING_JSON, value, &plain);
    scoped_json json_t *again = must(json_loadb(plain.data, plain.len, JSON_ALLOW_NUL, NULL));
    scoped_text char *text = must(json_dumps(again, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15)));
    for (char *rest = text, *piece; (piece = strsep(&rest, "\x7f"));)
        buffer_printf(out, "%s%s", piece, rest ? "\\u007f" : "\n");
}

static size_t append_cell(struct buffer *out, const json_t *cell) {
    char number[24] = "-";
    size_t len;
    const char *bytes = value_bytes(cell, &len);
    if (json_is_integer(cell))
        (void)snprintf(number, sizeof number, "%" JSON_INTEGER_FORMAT, json_integer_value(cell));
    return terminal_text(out, len ? bytes : number, len ? len : strlen(number), CELL_MAX_WIDTH);
}

void terminal_table(struct buffer *out, const json_t *rows) {
    size_t widths[TABLE_MAX_COLUMNS] = {0}, index;
    json_t *row;
    json_array_foreach (rows, index, row) {
        scoped_buffer struct buffer unused = {0};
        for (size_t i = 0; i < json_array_size(row) && i < TABLE_MAX_COLUMNS; i++) {
            size_t width = append_cell(&unused, json_array_get(row, i));
            widths[i] = width > widths[i] ? width : widths[i];
        }
    }
    json_array_foreach (rows, index, row) {
        for (size_t i = 0, gap = 0; i < json_array_size(row) && i < TABLE_MAX_COLUMNS; i++) {
            buffer_printf(out, "%*s", (int)gap, "");
            gap = widths[i] + 2 - append_cell(out, json_array_get(row, i));
        }
        buffer_append(out, "\n", 1);
    }
}
