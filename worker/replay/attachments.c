#include "worker/replay/attachments.h"

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "worker/replay/result.h"
#include "worker/replay/run.h"

#define REF_MAX_BYTES (8 * MIB)
#define IMAGES_MAX_BYTES (3 * MIB)

enum kind { FETCH_RESULT, FETCH_FILES, STORE_FILES };

struct transfer {
    struct attachments *attachments;
    enum kind kind;
    json_t *items;
    size_t next, room;
    uv_timer_t start;
    struct error failure;
    done_fn *done;
    void *arg;
};

static void advance(struct transfer *transfer);

static json_t *current(const struct transfer *transfer) {
    return json_array_get(transfer->items, transfer->next - 1);
}

static void note_failure(struct transfer *transfer, const struct error *err) {
    if (transfer->failure.kind || result_is_image(current(transfer)))
        return;
    transfer->failure = *err;
    error_wrap(&transfer->failure, "%s %.200s", transfer->kind == STORE_FILES ? "store" : "fetch",
               slice_of_value(value_get(current(transfer), "path")).at);
}

static void on_fetched(void *arg, const void *bytes, size_t len, const struct error *err) {
    struct transfer *transfer = arg;
    if (err) {
        note_failure(transfer, err);
    } else {
        scoped_buffer struct buffer data = {0};
        base64_encode(&data, bytes, len);
        json_object_set_new(current(transfer), "data", value_text(data.data, data.len));
        if (transfer->kind == FETCH_FILES)
            json_object_del(current(transfer), "uri");
        transfer->room -= len;
    }
    advance(transfer);
}

static void on_stored(void *arg, const char *uri, const struct error *err) {
    struct transfer *transfer = arg;
    if (err) {
        note_failure(transfer, err);
    } else {
        json_object_del(current(transfer), "data");
        json_object_del(current(transfer), "text");
        json_object_set_new(current(transfer), "uri", value_text(uri, slice_of(uri).len));
    }
    advance(transfer);
}

static int begin_item(struct transfer *transfer, struct error *err) {
    struct attachments *attachments = transfer->attachments;
    const char *namespace = attachments->settings->namespaces.items[0];
    const json_t *item = current(transfer);
    if (!attachments->store && !(attachments->store = store_open(attachments->loop, attachments->settings, err)))
        return -1;
    if (transfer->kind != STORE_FILES) {
        store_get(attachments->store, namespace, value_get_text(item, "uri"), transfer->room, on_fetched, transfer);
        return 0;
    }
    scoped_buffer struct buffer bytes = {0};
    struct slice data = slice_of_value(value_get(item, "data"));
    slice_append(&bytes, slice_of_value(value_get(item, "text")));
    if (!base64_decode(&bytes, data.at, data.len))
        return error_set(err, ERROR_INVALID, "its data is not base64");
    store_put(attachments->store, namespace, slice_of_buffer(&bytes).at, bytes.len, on_stored, transfer);
    return 0;
}

static void on_closed(uv_handle_t *start) {
    struct transfer *transfer = start->data;
    json_decref(transfer->items);
    transfer->done(transfer->arg, transfer->failure.kind ? &transfer->failure : NULL);
    free(transfer);
}

static void advance(struct transfer *transfer) {
    while (transfer->next++ < json_array_size(transfer->items)) {
        struct error err;
        if (begin_item(transfer, &err) == 0)
            return;
        note_failure(transfer, &err);
    }
    uv_close((uv_handle_t *)&transfer->start, on_closed);
}

static void on_start(uv_timer_t *start) {
    advance(start->data);
}

static bool begin(struct attachments *attachments, enum kind kind, json_t *items, done_fn *done, void *arg) {
    if (!json_array_size(items))
        return false;
    struct transfer *transfer = memory_zeroed(sizeof *transfer);
    *transfer =
        (struct transfer){attachments, kind, json_incref(items), .room = JOB_FILES_MAX_BYTES, .done = done, .arg = arg};
    uv_timer_init(attachments->loop, &transfer->start);
    transfer->start.data = transfer;
    uv_timer_start(&transfer->start, on_start, 0, 0);
    return true;
}

/* Returns its size if it is to be fetched, and otherwise 0. */
static size_t want(json_t *items, json_t *artifact, size_t max_bytes) {
    size_t size = (size_t)value_get_int(artifact, "size", 0);
    if (!value_get_text(artifact, "uri") || value_get(artifact, "data") || size > max_bytes)
        return 0;
    json_array_append(items, artifact);
    return size;
}

bool attachments_fetch_result(struct attachments *attachments, json_t *result, done_fn *done, void *arg) {
    static const char *const fields[] = {"stdout", "stderr", "repr", "value", "artifacts"};
    scoped_json json_t *items = must(json_array());
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        want(items, result_ref(result, fields[i]), REF_MAX_BYTES);
    size_t index, room = IMAGES_MAX_BYTES;
    json_t *artifact;
    json_array_foreach (value_get(result, "artifacts"), index, artifact)
        room -= result_is_image(artifact) ? want(items, artifact, room) : 0;
    return begin(attachments, FETCH_RESULT, items, done, arg);
}

static bool move_files(struct attachments *attachments, enum kind kind, json_t *job, done_fn *done, void *arg) {
    scoped_json json_t *items = must(json_array());
    json_t *file;
    size_t index;
    json_array_foreach (value_get(job, "files"), index, file)
        if (json_is_object(file) && (value_get_text(file, "uri") != NULL) == (kind == FETCH_FILES))
            json_array_append(items, file);
    return begin(attachments, kind, items, done, arg);
}

bool attachments_fetch_files(struct attachments *attachments, json_t *job, done_fn *done, void *arg) {
    return move_files(attachments, FETCH_FILES, job, done, arg);
}

bool attachments_store_files(struct attachments *attachments, json_t *job, done_fn *done, void *arg) {
    return move_files(attachments, STORE_FILES, job, done, arg);
}

void attachments_close(struct attachments *attachments) {
    if (attachments->store)
        store_close(attachments->store);
    attachments->store = NULL;
}
