/* The routes that list, upload, download and delete a session's files, and upload and download artifacts. A small
 * file travels in its job, and a large one passes through the store a piece at a time. */
#include <string.h>

#include "common/base/log.h"
#include "worker/gateway/request.h"
#include "worker/gateway/scope.h"

#define UPLOAD_PIECE_BYTES (256 * KIB) /* A file that is smaller travels in its job. */
#define DOWNLOAD_PIECE_BYTES (256 * KIB)
#define DOWNLOAD_TYPE "application/octet-stream"

/* Sets the field if the parameter is true. Answers and returns false if it is neither true nor false. */
static bool copy_flag(struct request *request, const char *name, json_t *job) {
    const char *text = exchange_query(request->exchange, name);
    if (text && strcasecmp(text, "true") == 0)
        return json_object_set_new(job, name, json_true()) == 0;
    if (!text || strcasecmp(text, "false") == 0)
        return true;
    exchange_fail(request->exchange, 400, "BadRequest", "%s: must be true or false", name);
    return false;
}

/* Puts the job, with the parameters that every file op takes, in request->kept. False if it has answered instead. */
static bool keep_file_job(struct request *request, const char *op, const char *path) {
    scoped_text char *run_as = NULL;
    if (!request_query_text(request, "run_as", &run_as))
        return false;
    request->kept = value_pack("{ssssss*ss*}", "op", op, "session", request->name, "path", path, "run_as", run_as);
    return copy_flag(request, "concurrent", request->kept);
}

static void on_session(void *arg, json_t *answer, const struct error *err) {
    struct request *request = arg;
    if (!request_redis_answered(request, err))
        return;
    if (json_array_size(value_get(answer, "sessions")))
        request_submit(request, json_incref(request->kept), request->on_result);
    else
        exchange_fail(request->exchange, 404, "SessionUnknown", "there is no such session");
}

/* Asks Redis first, because reading files must not create a session. Sending the job with `continues` would not do: it
 * would leave an unknown name marked as lost. */
static void submit_if_session_exists(struct request *request, result_fn *on_result) {
    struct view *view = request->gateway->dispatcher->view;
    if (!view) {
        request_submit(request, json_incref(request->kept), on_result);
        return;
    }
    scoped_text char *name = scope_session(request->identity, request->name);
    request->on_result = on_result;
    request->query = view_session(view, request->identity->namespace, name, on_session, request);
}

/* The bytes are the sandbox's, so a browser must save them, and never show them under the gateway's origin. */
static void mark_as_download(struct request *request) {
    const char *slash = request->path ? strrchr(request->path, '/') : NULL, *name = slash ? slash + 1 : request->path;
    scoped_buffer struct buffer disposition = {0};
    buffer_printf(&disposition, "attachment");
    if (name && *name && strlen(name) <= NAME_MAX) {
        buffer_printf(&disposition, "; filename*=UTF-8''");
        httpd_escape(&disposition, name);
    }
    exchange_add_header(request->exchange, "Content-Disposition", disposition.data);
    exchange_add_header(request->exchange, "Content-Security-Policy", "sandbox; default-src 'none'");
    exchange_add_header(request->exchange, "Cross-Origin-Resource-Policy", "same-origin");
}

static chunk_fn on_chunk;

static void on_drained(struct exchange *exchange) {
    struct request *request = exchange_data(exchange);
    store_download_next(request->download, DOWNLOAD_PIECE_BYTES, on_chunk, request);
}

static void on_chunk(void *arg, const struct store_chunk *chunk, const struct error *err) {
    struct request *request = arg;
    if (err && request->downloading) { /* The client sees only a body that ends early. */
        log_warn("store_failed", "{ssss}", "namespace", request->identity->namespace, "error", err->message);
        exchange_end(request->exchange, false);
    } else if (err && request->on_result) {
        exchange_fail(request->exchange, 503, "StoreUnavailable", "the gateway cannot read the workers' --store: %s",
                      err->message);
    } else if (err && (err->kind == ERROR_GONE || err->kind == ERROR_INVALID)) {
        exchange_fail(request->exchange, 404, "NotFound", "there is no such artifact in this gateway's store");
    } else if (err) {
        exchange_fail(request->exchange, 503, "StoreUnavailable", "%s", err->message);
    } else {
        if (!request->downloading) {
            mark_as_download(request);
            exchange_begin(request->exchange, 200, DOWNLOAD_TYPE, chunk->size, on_drained);
        }
        request->downloading = true;
        exchange_write(request->exchange, chunk->bytes, chunk->len);
        if (chunk->offset + (int64_t)chunk->len >= chunk->size)
            exchange_end(request->exchange, true);
    }
}

static void download(struct request *request, const char *uri) {
    scoped_text char *opened = scope_verify_uri(request->identity, uri);
    if (!opened) {
        exchange_fail(request->exchange, 404, "NotFound", "no such artifact was given to this key; send its whole uri");
    } else if (request_take_one(request, LIMIT_TRANSFERS, &request->transfer)) {
        request->download =
            store_download_open(request->gateway->dispatcher->store, request->identity->namespace, opened, 0);
        on_drained(request->exchange);
    }
}

void route_download_artifact(struct request *request) {
    scoped_text char *uri = NULL;
    if (!request_query_text(request, "uri", &uri) || !request_query_text(request, "name", &request->path))
        return;
    if (uri && *uri)
        download(request, uri);
    else
        exchange_fail(request->exchange, 400, "BadRequest", "uri: is required");
}

void files_send_artifact(struct request *request, const json_t *artifact) {
    size_t len;
    const char *data = value_bytes(value_get(artifact, "data"), &len);
    if (data) {
        mark_as_download(request);
        exchange_respond(request->exchange, 200, DOWNLOAD_TYPE, data, len);
    } else if (value_get_text(artifact, "uri")) {
        download(request, value_get_text(artifact, "uri"));
    } else {
        const json_t *error = value_get(artifact, "error");
        const char *name = value_get_text(error, "name"), *message = value_get_text(error, "message");
        exchange_fail(request->exchange, value_has_text(error, "name", "StoreFailed") ? 503 : 409,
                      name ? name : "ArtifactUnreadable", "%s", message ? message : "the file has no content");
    }
}

static void on_read(struct request *request, const struct client_reply *result) {
    if (!request_refuse_failure(request, result))
        files_send_artifact(request, json_array_get(value_get(result->body, "artifacts"), 0));
}

void route_download_file(struct request *request) {
    if (keep_file_job(request, "read_file", request->path))
        submit_if_session_exists(request, on_read);
}

void route_delete_file(struct request *request) {
    if (keep_file_job(request, "delete_file", request->path))
        submit_if_session_exists(request, request_send_nothing);
}

static void on_listed(struct request *request, const struct client_reply *result) {
    if (request_refuse_failure(request, result))
        return;
    json_t *files = value_get(result->body, "value");
    scoped_json json_t *body = files ? value_pack("{sO}", "files", files)
                                     : value_pack("{s{ssss}sO*}", "error", "name", "TooManyFiles", "message",
                                                  "the list is too long for a reply: download value_ref", "value_ref",
                                                  value_get(result->body, "value_ref"));
    request_send(request, files ? 200 : 409, body);
}

void route_list_files(struct request *request) {
    if (request_query_text(request, "path", &request->path) &&
        keep_file_job(request, "list_files", request->path && *request->path ? request->path : NULL) &&
        copy_flag(request, "recursive", request->kept))
        submit_if_session_exists(request, on_listed);
}

/* Takes `content`. */
static void write_file(struct request *request, const char *field, json_t *content) {
    json_t *job = request->kept;
    request->kept = NULL;
    json_object_set_new(json_array_get(value_get(job, "files"), 0), field, content);
    request_submit(request, job, request_send_outcome);
}

static void on_uploaded(void *arg, const struct store_object *object, const struct error *err) {
    struct request *request = arg;
    scoped_text char *uri = object ? scope_sign_uri(request->identity, object->uri) : NULL;
    if (err) {
        exchange_fail(request->exchange, 503, "StoreUnavailable", "%s", err->message);
    } else if (object && request->kept) {
        write_file(request, "uri", json_string(uri));
    } else if (object) {
        scoped_json json_t *body = value_pack("{ssss}", "uri", uri, "sha256", object->sha256);
        request_send(request, 201, body);
    } else {
        exchange_read_more(request->exchange);
    }
}

/* The body is a file of the job in request->kept or, with no job, an artifact. */
static void on_piece(struct exchange *exchange, const char *bytes, size_t len, bool last) {
    struct request *request = exchange_data(exchange);
    if (last && !request->upload && request->kept) {
        write_file(request, "data", value_binary(bytes, len));
        return;
    }
    if (!request->upload && request_take_one(request, LIMIT_TRANSFERS, &request->transfer))
        request->upload = store_upload_open(request->gateway->dispatcher->store, request->identity->namespace);
    if (request->upload)
        store_upload_write(request->upload, bytes, len, last, on_uploaded, request);
}

static void read_upload(struct request *request) {
    exchange_read(request->exchange, request->gateway->settings->max_upload_mb * (int64_t)MIB, UPLOAD_PIECE_BYTES,
                  on_piece);
}

void route_upload_artifact(struct request *request) {
    read_upload(request);
}

void route_upload_file(struct request *request) {
    scoped_text char *mode = NULL;
    if (!request_query_text(request, "mode", &mode) || !keep_file_job(request, "write_files", NULL))
        return;
    json_object_set_new(request->kept, "files", value_pack("[{ssss*}]", "path", request->path, "mode", mode));
    read_upload(request);
}
