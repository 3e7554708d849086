/* `sandfleet status dead` lists the newest records of the dead-letter topic, or shows one of them in full. */
#include <inttypes.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/utf8.h"
#include "common/client/letters.h"
#include "common/wire/codec.h"
#include "worker/cli/status/status.h"
#include "worker/cli/terminal.h"

#define LISTED_MAX_BYTES 200 /* Of each text in a list. */

struct listing {
    json_t **letters; /* Room for twice the limit. */
    size_t count, limit;
};

static json_t *brief(const char *bytes, size_t len) {
    return len ? value_text(bytes, len < LISTED_MAX_BYTES ? len : LISTED_MAX_BYTES) : json_null();
}

static json_t *describe(const struct letter *letter) {
    const struct message *message = &letter->message;
    char time[CLOCK_TEXT_SIZE];
    clock_format(time, letter->time_ms > 0 ? letter->time_ms : 0);
    scoped_json json_t *named = *letter->reply_to && message->value_len
                                    ? codec_salvage(codec_detect(message->value, message->value_len), message->value,
                                                    message->value_len, (const char *const[]){"id", NULL})
                                    : NULL;
    size_t id_len;
    const char *id = value_bytes(value_get(named, "id"), &id_len);
    scoped_text char *origin = text_format("%s:%s:%s", letter->topic, letter->from_partition, letter->from_offset);
    return value_pack("{si so ss ss so so so sI sb so so}", "v", 1, "letter",
                      json_sprintf("%d:%" PRId64, letter->partition, letter->offset), "time", time, "kind",
                      *letter->reply_to ? "result" : "record", "id", brief(id, id_len), "key",
                      brief(message->key, message->key_len), "reply_to",
                      brief(letter->reply_to, strlen(letter->reply_to)), "bytes", (json_int_t)message->value_len, "cut",
                      *letter->cut_from != '\0', "origin", brief(origin, *letter->topic ? strlen(origin) : 0), "reason",
                      value_text(letter->reason, strnlen(letter->reason, sizeof(struct error))));
}

static int newest_first(const void *a, const void *b) {
    const json_t *first = *(json_t *const *)a, *second = *(json_t *const *)b;
    int order = strcmp(value_get_text(second, "time"), value_get_text(first, "time"));
    return order ? order : strverscmp(value_get_text(second, "letter"), value_get_text(first, "letter"));
}

static void keep_newest(struct listing *listing, size_t count) {
    qsort((void *)listing->letters, listing->count, sizeof(json_t *), newest_first);
    while (listing->count > count)
        json_decref(listing->letters[--listing->count]);
}

static void on_listed(void *arg, const struct letter *letter) {
    struct listing *listing = arg;
    if (listing->count == 2 * listing->limit)
        keep_newest(listing, listing->limit);
    listing->letters[listing->count++] = describe(letter);
}

static int list(const struct status_request *request, struct buffer *out, struct error *err) {
    struct listing listing = {.limit = (size_t)request->flags->limit};
    listing.letters = (json_t **)memory_zeroed(2 * listing.limit * sizeof(json_t *));
    int64_t total = letters_read_last(request->settings, request->flags->limit, on_listed, &listing, err);
    keep_newest(&listing, listing.limit);
    scoped_json json_t *rows = value_pack("[[sssssss]]", "LETTER", "TIME", "KIND", "ID", "KEY", "BYTES", "REASON");
    for (size_t i = 0; i < listing.count; i++) {
        const json_t *letter = listing.letters[i];
        if (request->flags->json)
            terminal_json(out, letter);
        json_array_append_new(rows,
                              value_pack("[OOOO?O?OO]", value_get(letter, "letter"), value_get(letter, "time"),
                                         value_get(letter, "kind"), value_get(letter, "id"), value_get(letter, "key"),
                                         value_get(letter, "bytes"), value_get(letter, "reason")));
    }
    if (!request->flags->json && listing.count)
        terminal_table(out, rows);
    if (!request->flags->json && (!total || total > request->flags->limit))
        buffer_printf(out, "There are %" PRId64 " dead letters%s.\n", total, total ? ": raise --limit for more" : "");
    keep_newest(&listing, 0);
    free((void *)listing.letters);
    return total < 0 ? -1 : 0;
}

static void on_found(void *arg, const struct letter *letter) {
    const struct message *message = &letter->message;
    json_t *whole = *(json_t **)arg = describe(letter), *headers = must(json_array());
    for (const struct header *header = message->headers; header < message->headers + message->header_count; header++)
        json_array_append_new(headers, value_pack("[oo?]", value_text(header->name, strlen(header->name)),
                                                  header->value ? value_text(header->value, header->len) : NULL));
    json_object_set_new(whole, "headers", headers);
    const char *value = message->value ? message->value : "";
    if (utf8_is_valid(value, message->value_len))
        json_object_set_new(whole, "value", value_text(value, message->value_len));
    else
        json_object_set_new(whole, "value_base64", value_binary(value, message->value_len));
}

static int show(const struct status_request *request, struct buffer *out, struct error *err) {
    scoped_json json_t *letter = NULL;
    if (letters_read_at(request->settings, request->operand, on_found, (void *)&letter, err) < 0)
        return -1;
    if (request->flags->json) {
        terminal_json(out, letter);
        return 0;
    }
    const char *name;
    json_t *value;
    json_object_del(letter, "v");
    json_object_foreach (letter, name, value) {
        scoped_buffer struct buffer encoded = {0};
        size_t len;
        const char *bytes = value_bytes(value, &len);
        if (!bytes)
            codec_encode(ENCODING_JSON, value, &encoded);
        buffer_printf(out, "%-10s", value_is_binary(value) ? "value" : name);
        terminal_text(out, bytes ? bytes : encoded.data, bytes ? len : encoded.len, SIZE_MAX);
        buffer_append(out, "\n", 1);
    }
    return 0;
}

int status_dead(const struct status_request *request, struct error *err) {
    scoped_buffer struct buffer out = {0};
    if ((request->operand ? show : list)(request, &out, err) < 0)
        return -1;
    return command_write(STDOUT_FILENO, out.data, out.len, err) < 0 && err->kind != ERROR_GONE ? -1 : 0;
}
