#include "worker/gateway/e2b/multipart.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"

#define BOUNDARY_MAX_BYTES 70
#define DISPOSITION "\r\nContent-Disposition:"

/* Appends a token or a quoted string, and returns what follows. Browsers do not escape a backslash and httpx does, so
 * one is an escape only before a quote or another backslash. */
static const char *take_value(const char *at, struct buffer *out) {
    if (*at != '"') {
        size_t len = strcspn(at, "; \t");
        buffer_append(out, at, len);
        return at + len;
    }
    for (at++; *at && *at != '"'; at++) {
        at += at[0] == '\\' && (at[1] == '\\' || at[1] == '"');
        buffer_append(out, at, 1);
    }
    return at + (*at == '"');
}

/* Of a header such as `type; a=1; b="2"`. NULL if it has none. The caller frees it. */
static char *parameter(const char *header, const char *name) {
    for (const char *at = strchr(header, ';'); at; at = strchr(at, ';')) {
        at += strspn(at, "; \t");
        size_t len = strcspn(at, "=;");
        if (at[len] != '=')
            continue;
        bool is_wanted = len == strlen(name) && strncasecmp(at, name, len) == 0;
        scoped_buffer struct buffer value = {0};
        at = take_value(at + len + 1, &value);
        if (is_wanted)
            return text_copy(value.len ? value.data : "");
    }
    return NULL;
}

int multipart_open(struct multipart *multipart, const char *media_type, struct error *err) {
    *multipart = (struct multipart){0};
    scoped_text char *boundary = parameter(media_type, "boundary");
    if (!boundary || !*boundary || strlen(boundary) > BOUNDARY_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "Content-Type needs a boundary of 1 to %d bytes", BOUNDARY_MAX_BYTES);
    multipart->delimiter = text_format("\r\n--%s", boundary);
    buffer_printf(&multipart->input, "\r\n"); /* So that the first delimiter is like the others. */
    return 0;
}

void multipart_feed(struct multipart *multipart, const void *bytes, size_t len) {
    buffer_consume(&multipart->input, multipart->taken);
    multipart->taken = 0;
    if (multipart->state != MULTIPART_COMPLETE)
        buffer_append(&multipart->input, bytes, len);
}

/* Whether the delimiter has come. What lies before it is appended to `content`, unless that is NULL. */
static bool reach_delimiter(struct multipart *multipart, struct buffer *content) {
    const char *at = multipart->input.data + multipart->taken;
    size_t left = multipart->input.len - multipart->taken, len = strlen(multipart->delimiter);
    const char *found = memmem(at, left, multipart->delimiter, len);
    size_t before = found ? (size_t)(found - at) : left >= len ? left - len + 1 : 0;
    if (content && before)
        buffer_append(content, at, before);
    multipart->taken += before + (found ? len : 0);
    if (found)
        multipart->state = MULTIPART_HEAD;
    return found;
}

static enum multipart_event refuse(struct error *err, const char *reason) {
    error_set(err, ERROR_INVALID, "%s", reason);
    return MULTIPART_INVALID;
}

static enum multipart_event read_head(struct multipart *multipart, struct error *err) {
    const char *at = multipart->input.data + multipart->taken;
    size_t left = multipart->input.len - multipart->taken;
    if (left >= 2 && memcmp(at, "--", 2) == 0) {
        multipart->state = MULTIPART_COMPLETE;
        return MULTIPART_WANTS_MORE;
    }
    const char *end = memmem(at, left < MULTIPART_HEAD_MAX_BYTES ? left : MULTIPART_HEAD_MAX_BYTES, "\r\n\r\n", 4);
    if (!end)
        return left < MULTIPART_HEAD_MAX_BYTES ? MULTIPART_WANTS_MORE
                                               : refuse(err, "a part has over 16 KiB of headers");
    size_t len = (size_t)(end - at);
    if (memchr(at, '\0', len) || !utf8_is_valid(at, len))
        return refuse(err, "a part's headers must be UTF-8, without a NUL");
    if (at[strspn(at, " \t")] != '\r')
        return refuse(err, "the boundary occurs inside a part");
    scoped_text char *head = memory_copy(at, len);
    const char *line = strcasestr(head, DISPOSITION), *value = line ? line + strlen(DISPOSITION) : "";
    scoped_text char *disposition = memory_copy(value, strcspn(value, "\r\n"));
    free(multipart->name);
    free(multipart->filename);
    multipart->name = parameter(disposition, "name");
    multipart->filename = parameter(disposition, "filename");
    multipart->taken += len + 4;
    multipart->state = MULTIPART_CONTENT;
    return MULTIPART_PART;
}

enum multipart_event multipart_read(struct multipart *multipart, struct buffer *content, struct error *err) {
    if (multipart->state == MULTIPART_CONTENT)
        return reach_delimiter(multipart, content) ? MULTIPART_PART_END : MULTIPART_WANTS_MORE;
    if (multipart->state == MULTIPART_PREAMBLE)
        reach_delimiter(multipart, NULL);
    return multipart->state == MULTIPART_HEAD ? read_head(multipart, err) : MULTIPART_WANTS_MORE;
}

void multipart_free(struct multipart *multipart) {
    free(multipart->name);
    free(multipart->filename);
    free(multipart->delimiter);
    buffer_free(&multipart->input);
}
