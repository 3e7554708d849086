/* Moves the payloads of a result from the guest to the store, a few at a time. The code has run by now, so nothing
 * here can fail the job: whatever goes wrong is noted on an artifact, and the status stands. */
#include "common/base/backoff.h"
#include "common/base/log.h"
#include "worker/run/internal.h"

#define PAYLOAD_EARNS_MS 250

static struct payload *payload_of(const struct uploader *uploader) {
    return &uploader->run->draft.payloads[uploader->payload];
}

static void release(struct uploader *uploader) {
    if (uploader->upload) {
        store_upload_close(uploader->upload);
        uploader->run->runner->transfers--;
    }
    uploader->upload = NULL;
    uploader->state = UPLOADER_IDLE;
}

static void ask_guest(struct uploader *uploader) {
    const struct payload *payload = payload_of(uploader);
    int64_t left = payload->size - uploader->offset, share = (int64_t)run_chunk_bytes(uploader->run);
    uploader->state = UPLOADER_READING;
    run_send(uploader->run,
             value_pack("{sssIsIsI}", "type", "read", "blob", (json_int_t)payload->blob, "offset",
                        (json_int_t)uploader->offset, "length", (json_int_t)(left < share ? left : share)));
}

static void take_failure(struct uploader *uploader, const struct error *err) {
    struct run *run = uploader->run;
    struct outputs *outputs = &run->outputs;
    release(uploader);
    if (!outputs->give_up_at_ms)
        outputs->give_up_at_ms = run_now_ms(run) + STORE_RETRY_MS;
    if (run_now_ms(run) < outputs->give_up_at_ms && err->kind != ERROR_INVALID) {
        uploader->state = UPLOADER_BACKING_OFF;
        uploader->retry_at_ms = run_now_ms(run) + backoff_ms(uploader->failures++, 2000);
        return;
    }
    if (!outputs->logged)
        log_warn("store_failed", "{ssss}", "namespace", run->order.namespace, "error", err->message);
    outputs->logged = true;
    /* Give up on later payloads only if the store is not answering, since each would cost another wait. A full disk
     * fails at once, and may still take a smaller payload. */
    if (err->kind == ERROR_TRANSIENT) {
        outputs->store_is_down = true;
        outputs->store_error = *err;
    }
    payload_failed(payload_of(uploader), "StoreFailed", err->message);
}

static void on_written(void *arg, const struct store_object *object, const struct error *err) {
    struct uploader *uploader = arg;
    struct run *run = uploader->run;
    if (err) {
        take_failure(uploader, err);
    } else if (object) {
        struct payload *payload = payload_of(uploader);
        scoped_text char *url = store_signed_url(run->runner->store, run->order.namespace, object->uri,
                                                 value_get_text(payload->artifact, "media_type"));
        payload_stored(payload, object->sha256, object->uri, url);
        release(uploader);
        run_progress(run, PAYLOAD_EARNS_MS);
    } else {
        ask_guest(uploader);
    }
    outputs_advance(run);
    run_schedule(run);
}

static void write_bytes(struct uploader *uploader, const char *bytes, size_t len, bool last) {
    uploader->state = UPLOADER_WRITING;
    uploader->offset += (int64_t)len;
    if (last)
        payload_of(uploader)->size = uploader->offset; /* A background process may have shortened the file. */
    /* The last write also takes the whole payload from the spool to its place. */
    int64_t earned_ms = ((int64_t)len + (last ? uploader->offset : 0)) / SLOWEST_BYTES_PER_MS;
    run_progress(uploader->run, uploader->failures ? 0 : earned_ms);
    store_upload_write(uploader->upload, bytes, len, last, on_written, uploader);
}

static void begin(struct uploader *uploader) {
    struct run *run = uploader->run;
    const struct payload *payload = payload_of(uploader);
    uploader->upload = store_upload_open(run->runner->store, run->order.namespace);
    if (value_get_flag(payload->artifact, "executable"))
        store_upload_mark_executable(uploader->upload);
    uploader->offset = 0;
    run->runner->transfers++;
    size_t len;
    const char *bytes = value_bytes(payload->data, &len);
    if (bytes || !payload->size)
        write_bytes(uploader, bytes, len, true);
    else
        ask_guest(uploader);
}

static void give_next_payload(struct run *run, struct uploader *uploader) {
    struct outputs *outputs = &run->outputs;
    for (; uploader->state == UPLOADER_IDLE && outputs->next < run->draft.count; outputs->next++) {
        struct payload *payload = &run->draft.payloads[outputs->next];
        if (!payload->settled && outputs->store_is_down)
            payload_failed(payload, "StoreFailed", outputs->store_error.message);
        if (payload->settled)
            continue;
        *uploader = (struct uploader){.run = run, .payload = outputs->next};
        begin(uploader);
    }
}

void outputs_advance(struct run *run) {
    do {
        bool busy = false;
        for (struct uploader *uploader = run->outputs.uploaders; uploader < run->outputs.uploaders + UPLOADER_COUNT;
             uploader++) {
            give_next_payload(run, uploader);
            busy |= uploader->state != UPLOADER_IDLE;
        }
        if (busy)
            return;
    } while (!draft_fit(&run->draft));
    run_finish(run);
}

static struct uploader *find_reader(struct run *run, const json_t *frame) {
    for (struct uploader *uploader = run->outputs.uploaders; uploader < run->outputs.uploaders + UPLOADER_COUNT;
         uploader++)
        if (uploader->state == UPLOADER_READING && payload_of(uploader)->blob == value_get_int(frame, "blob", -1) &&
            uploader->offset == value_get_int(frame, "offset", -1))
            return uploader;
    return NULL;
}

void outputs_take_chunk(struct run *run, const json_t *frame) {
    struct uploader *uploader = find_reader(run, frame);
    if (!uploader)
        return;
    struct payload *payload = payload_of(uploader);
    size_t len;
    const json_t *data = value_get(frame, "data");
    const char *bytes = value_bytes(data, &len);
    int64_t left = payload->size - uploader->offset;
    bool last = value_get_flag(frame, "eof") || (int64_t)len == left;
    if (!value_is_binary(data) || (int64_t)len > left || len > MIB || (!len && !last)) {
        struct error why;
        const char *cause = value_get_text(frame, "error");
        error_set(&why, ERROR_INVALID, "the sandbox could not read it: %.200s", cause ? cause : "a malformed answer");
        payload_failed(payload, "ArtifactUnreadable", why.message);
        release(uploader);
        outputs_advance(run);
        return;
    }
    if (last && !uploader->offset)
        draft_keep(&run->draft, payload, bytes, len);
    write_bytes(uploader, bytes, len, last);
}

int64_t outputs_next_retry_ms(const struct run *run) {
    int64_t at_ms = NEVER;
    for (const struct uploader *uploader = run->outputs.uploaders; uploader < run->outputs.uploaders + UPLOADER_COUNT;
         uploader++)
        if (uploader->state == UPLOADER_BACKING_OFF && uploader->retry_at_ms < at_ms)
            at_ms = uploader->retry_at_ms;
    return at_ms;
}

void outputs_wake(struct run *run) {
    for (struct uploader *uploader = run->outputs.uploaders; uploader < run->outputs.uploaders + UPLOADER_COUNT;
         uploader++)
        if (uploader->state == UPLOADER_BACKING_OFF && uploader->retry_at_ms <= run_now_ms(run))
            begin(uploader);
}

void outputs_time_out(struct run *run) {
    for (struct uploader *uploader = run->outputs.uploaders; uploader < run->outputs.uploaders + UPLOADER_COUNT;
         uploader++) {
        if (uploader->state == UPLOADER_READING)
            payload_failed(payload_of(uploader), "ArtifactUnreadable", "the sandbox was too slow to hand it over");
        else if (uploader->state != UPLOADER_IDLE)
            payload_failed(payload_of(uploader), "StoreFailed", "the store is too slow");
        release(uploader);
    }
    run->outputs.store_is_down = true;
    error_set(&run->outputs.store_error, ERROR_TRANSIENT, "the time for storing this job's artifacts ran out");
    outputs_advance(run);
}

void outputs_stop(struct run *run) {
    for (struct uploader *uploader = run->outputs.uploaders; uploader < run->outputs.uploaders + UPLOADER_COUNT;
         uploader++)
        release(uploader);
}
