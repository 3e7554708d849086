/* Uploads: one file as the body, or any number as a multipart form, and either maybe in gzip. Small files travel in
 * jobs, several at a time, and a large one passes through the store a piece at a time. The body is read only as fast as
 * that goes, so an upload of any size takes little memory. */
#include <ctype.h>
#include <string.h>
#include <zlib.h>

#include "common/net/http/headers.h"
#include "worker/gateway/e2b/multipart.h"
#include "worker/gateway/e2b/routes.h"
#include "worker/gateway/scope.h"

#define PIECE_BYTES (256 * KIB) /* A file that is smaller travels in its job. */
#define BATCH_BYTES (256 * KIB)
#define BATCH_FILES 100
#define FILES_MAX 10000
#define GZIP_WINDOW_BITS (MAX_WBITS + 16)
#define METADATA_HEADER "X-Metadata-"

struct upload {
    struct buffer body; /* What has come, and has not been decoded. */
    bool has_arrived, is_gzip, is_between_members;
    z_stream gzip;
    int64_t decoded_bytes;
    struct multipart form; /* It has a delimiter if the body is a form. */

    json_t *file; /* The member of `files` that is being read, or NULL. */
    struct buffer content;
    bool file_has_ended, body_has_ended;

    json_t *attributes, *batch, *written;
    size_t batch_bytes, files;
    bool is_waiting; /* For the signature's check, the store or a job. */
};

static void free_upload(void *state) {
    struct upload *upload = state;
    if (upload->is_gzip)
        inflateEnd(&upload->gzip);
    buffer_free(&upload->body);
    buffer_free(&upload->content);
    multipart_free(&upload->form);
    json_decref(upload->file);
    json_decref(upload->attributes);
    json_decref(upload->batch);
    json_decref(upload->written);
    free(upload);
}

/* Appends at most a piece. A gzip stream may be several members, one after another. */
static int inflate_piece(struct upload *upload, struct buffer *out, struct error *err) {
    z_stream *gzip = &upload->gzip;
    if (upload->is_between_members && !upload->body.len)
        return 0;
    if (upload->is_between_members)
        inflateReset(gzip);
    gzip->next_in = (Bytef *)upload->body.data;
    gzip->avail_in = (uInt)upload->body.len;
    gzip->next_out = (Bytef *)buffer_reserve(out, PIECE_BYTES);
    gzip->avail_out = (uInt)PIECE_BYTES;
    int outcome = inflate(gzip, Z_NO_FLUSH);
    buffer_commit(out, PIECE_BYTES - gzip->avail_out);
    buffer_consume(&upload->body, upload->body.len - gzip->avail_in);
    upload->is_between_members = outcome == Z_STREAM_END;
    if (outcome == Z_OK || outcome == Z_STREAM_END || outcome == Z_BUF_ERROR)
        return 0;
    return error_set(err, ERROR_INVALID, "it is not valid gzip");
}

/* Appends more of the decoded body. Returns 1, or 0 if all that has come is used up, or -1. */
static int decode(struct request *request, struct buffer *out, struct error *err) {
    struct upload *upload = request->e2b->state;
    size_t before = out->len, unread = upload->body.len;
    if (upload->is_gzip && inflate_piece(upload, out, err) < 0)
        return -1;
    if (!upload->is_gzip && unread) {
        buffer_append(out, upload->body.data, unread);
        upload->body.len = 0;
    }
    upload->decoded_bytes += (int64_t)(out->len - before);
    if (upload->decoded_bytes > request->gateway->settings->max_upload_mb * (int64_t)MIB)
        return error_set(err, ERROR_FULL, "decoded, it is larger than --max-upload-mb");
    if (out->len > before || upload->body.len < unread)
        return 1;
    bool is_cut = upload->has_arrived && upload->is_gzip && !upload->is_between_members;
    return is_cut ? error_set(err, ERROR_INVALID, "its gzip stream ends early") : 0;
}

/* A path in the query wins over a part's name, so that a signed URL writes only the file that it was signed for. */
static int begin_file(struct request *request, const char *filename, struct error *err) {
    struct upload *upload = request->e2b->state;
    const char *path = request->path && *request->path ? request->path : filename;
    if (!path || !*path)
        return error_set(err, ERROR_INVALID, "a file needs a path, in the query or as its part's filename");
    if (++upload->files > FILES_MAX)
        return error_set(err, ERROR_FULL, "it has more than the limit of %d files", FILES_MAX);
    upload->file = value_pack("{sosO}", "path", e2b_path(request, path), "attributes", upload->attributes);
    return 1;
}

/* Each reads a little further, and returns as decode() does. */
static int read_form(struct request *request, struct error *err) {
    struct upload *upload = request->e2b->state;
    struct multipart *form = &upload->form;
    enum multipart_event event = multipart_read(form, &upload->content, err);
    if (!upload->file) /* A part that is not a file. */
        upload->content.len = 0;
    if (event == MULTIPART_INVALID)
        return -1;
    if (event == MULTIPART_PART)
        return form->name && strcmp(form->name, "file") == 0 ? begin_file(request, form->filename, err) : 1;
    upload->file_has_ended = event == MULTIPART_PART_END && upload->file;
    if (event == MULTIPART_PART_END || upload->content.len >= PIECE_BYTES)
        return 1;
    scoped_buffer struct buffer piece = {0};
    int progress = decode(request, &piece, err);
    if (piece.len)
        multipart_feed(form, piece.data, piece.len);
    if (progress || !upload->has_arrived)
        return progress;
    upload->body_has_ended = true;
    return form->state == MULTIPART_COMPLETE ? 1 : error_set(err, ERROR_INVALID, "the form ends early");
}

static int read_plain(struct request *request, struct error *err) {
    struct upload *upload = request->e2b->state;
    int progress = upload->file ? decode(request, &upload->content, err) : begin_file(request, NULL, err);
    if (progress || !upload->has_arrived)
        return progress;
    upload->file_has_ended = upload->body_has_ended = true;
    return 1;
}

/* Takes the content. */
static void end_file(struct upload *upload, const char *field, json_t *content) {
    json_object_set_new(upload->file, field, content);
    scoped_buffer struct buffer encoded = {0};
    codec_encode(ENCODING_MSGPACK, upload->file, &encoded);
    upload->batch_bytes += encoded.len;
    json_array_append_new(upload->batch, upload->file);
    upload->file = NULL;
    upload->content.len = 0;
    upload->file_has_ended = false;
}

static request_fn resume;

static void on_stored(void *arg, const struct store_object *object, const struct error *err) {
    struct request *request = arg;
    if (err) {
        exchange_fail(request->exchange, 503, "StoreUnavailable", "%s", err->message);
        return;
    }
    if (object) {
        scoped_text char *uri = scope_sign_uri(request->identity, object->uri);
        end_file(request->e2b->state, "uri", json_string(uri));
        store_upload_close(request->upload);
        request->upload = NULL;
        limits_give_back(&request->transfer);
    }
    resume(request);
}

static void store_piece(struct request *request) {
    struct upload *upload = request->e2b->state;
    upload->is_waiting = true;
    if (!request->upload && !request_take_one(request, LIMIT_TRANSFERS, &request->transfer))
        return;
    if (!request->upload)
        request->upload = store_upload_open(request->gateway->dispatcher->store, request->identity->namespace);
    store_upload_write(request->upload, upload->content.data, upload->content.len, upload->file_has_ended, on_stored,
                       request);
    upload->content.len = 0;
}

static void note_written(struct request *request, json_t *entries) {
    struct upload *upload = request->e2b->state;
    size_t i;
    json_t *entry;
    json_array_foreach (entries, i, entry)
        json_array_append_new(upload->written,
                              value_pack("{ss*sssO*so}", "name", e2b_name_of(entry), "type", "file", "path",
                                         value_get(entry, "absolute_path"), "metadata", e2b_metadata_of(entry)));
    resume(request);
}

static void write_batch(struct request *request) {
    struct upload *upload = request->e2b->state;
    json_t *job = e2b_file_job(request, "write_files", NULL);
    json_object_update_new(job, value_pack("{sosb}", "files", upload->batch, "details", true));
    upload->batch = must(json_array());
    upload->batch_bytes = 0;
    upload->is_waiting = true;
    e2b_submit_for_value(request, job, note_written);
}

static void advance(struct request *request) {
    struct upload *upload = request->e2b->state;
    struct error err;
    for (int progress = 1; !upload->is_waiting;) {
        size_t batched = json_array_size(upload->batch);
        if (progress < 0) {
            upload->is_waiting = true;
            exchange_fail(request->exchange, err.kind == ERROR_FULL ? 413 : 400, "BadRequest", "the body: %s",
                          err.message);
        } else if (upload->content.len >= PIECE_BYTES || (upload->file_has_ended && request->upload)) {
            store_piece(request);
        } else if (upload->file_has_ended) {
            end_file(upload, "data",
                     value_binary(upload->content.len ? upload->content.data : "", upload->content.len));
        } else if (batched >= BATCH_FILES || upload->batch_bytes >= BATCH_BYTES ||
                   (batched && upload->body_has_ended)) {
            write_batch(request);
        } else if (upload->body_has_ended) {
            upload->is_waiting = true;
            request_send(request, 200, upload->written);
        } else if (!progress) {
            exchange_read_more(request->exchange);
            return;
        } else {
            progress = upload->form.delimiter ? read_form(request, &err) : read_plain(request, &err);
        }
    }
}

static void resume(struct request *request) {
    ((struct upload *)request->e2b->state)->is_waiting = false;
    advance(request);
}

static void on_piece(struct exchange *exchange, const char *bytes, size_t len, bool last) {
    struct request *request = exchange_data(exchange);
    struct upload *upload = request->e2b->state;
    buffer_append(&upload->body, bytes, len);
    upload->has_arrived = last;
    advance(request);
}

/* envd keeps the names in lower case. */
static int take_metadata(struct upload *upload, const struct exchange *exchange, struct error *err) {
    scoped_buffer struct buffer headers = {0};
    exchange_list_headers(exchange, &headers);
    FOR_HEADERS(&headers, name, value) {
        if (strncasecmp(name, METADATA_HEADER, strlen(METADATA_HEADER)) != 0)
            continue;
        scoped_text char *attribute = text_format(E2B_ATTRIBUTE_PREFIX "%s", name + strlen(METADATA_HEADER));
        for (char *at = attribute; *at; at++)
            *at = (char)tolower((unsigned char)*at);
        if (json_object_set_new(upload->attributes, attribute, json_string(value)) < 0)
            return error_set(err, ERROR_INVALID, "metadata must be UTF-8");
    }
    return 0;
}

static int take_headers(struct upload *upload, const struct exchange *exchange, struct error *err) {
    const char *type = exchange_header(exchange, "Content-Type"),
               *coding = exchange_header(exchange, "Content-Encoding");
    if (coding && strcasecmp(coding, "identity") != 0 && strcasecmp(coding, "gzip") != 0)
        return error_set(err, ERROR_INVALID, "Content-Encoding: must be gzip or identity");
    upload->is_gzip = coding && strcasecmp(coding, "gzip") == 0;
    if (upload->is_gzip && inflateInit2(&upload->gzip, GZIP_WINDOW_BITS) != Z_OK)
        abort(); /* Out of memory. */
    if (type && strncasecmp(type, "multipart/form-data", strlen("multipart/form-data")) == 0)
        return multipart_open(&upload->form, type, err) < 0 ? -1 : take_metadata(upload, exchange, err);
    if (!type || strncasecmp(type, "application/octet-stream", strlen("application/octet-stream")) != 0)
        return error_set(err, ERROR_INVALID, "Content-Type: must be application/octet-stream or multipart/form-data");
    return take_metadata(upload, exchange, err);
}

void e2b_route_upload(struct request *request) {
    struct upload *upload = request->e2b->state = memory_zeroed(sizeof *upload);
    request->e2b->free_state = free_upload;
    *upload = (struct upload){.attributes = must(json_object()),
                              .batch = must(json_array()),
                              .written = must(json_array()),
                              .is_waiting = true};
    struct error err;
    if (!request_query_text(request, "path", &request->path))
        return;
    if (take_headers(upload, request->exchange, &err) < 0) {
        exchange_fail(request->exchange, 400, "BadRequest", "%s", err.message);
        return;
    }
    exchange_read(request->exchange, request->gateway->settings->max_upload_mb * (int64_t)MIB, PIECE_BYTES, on_piece);
    e2b_check_signature(request, "write", resume);
}
