#include "worker/cli/commands/submit/job_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"
#include "common/wire/job.h"
#include "common/wire/json_stream.h"

#define CHUNK_BYTES (64 * KIB)
#define SPELT_OUT_MAX_BYTES (8 * MIB) /* Indentation and \u escapes may make a job several times its size. */

struct job_file {
    int fd;
    struct json_stream *stream;
    uv_poll_t poll;
    bool polled;    /* False for a regular file, which cannot be polled and is always readable. */
    bool has_bytes; /* So that a read will not block. */
    bool begun;
    int64_t line;
    void (*readable)(void *arg);
    void *arg;
};

struct job_file *job_file_open(uv_loop_t *loop, int fd, void (*readable)(void *arg), void *arg) {
    struct job_file *file = memory_zeroed(sizeof *file);
    *file = (struct job_file){fd, json_stream_open(SPELT_OUT_MAX_BYTES), .line = 1, .readable = readable, .arg = arg};
    json_stream_report_skips(file->stream);
    int mode = fcntl(fd, F_GETFL);
    file->polled = uv_poll_init(loop, &file->poll, fd) == 0;
    file->poll.data = file;
    fcntl(fd, F_SETFL, mode); /* libuv has made it non-blocking, which the shell that shares it does not expect. */
    return file;
}

static void on_poll(uv_poll_t *poll, int status, int events) {
    struct job_file *file = poll->data;
    uv_poll_stop(poll);
    file->has_bytes = true;
    file->readable(file->arg);
}

static const char *foreign_format(const char *bytes, size_t len) {
    if (len >= 2 && memcmp(bytes, "\x1F\x8B", 2) == 0)
        return "it is compressed: pipe it through zcat";
    if (len >= 4 && memcmp(bytes, "PK\3\4", 4) == 0)
        return "it is a zip archive, not JSON";
    return len && codec_detect(bytes, len) == ENCODING_MSGPACK ? "it is MessagePack or other binary data, not JSON"
                                                               : NULL;
}

/* After a failure, the stream ends with what it has. */
static int read_more(struct job_file *file, struct error *err) {
    char bytes[CHUNK_BYTES];
    ssize_t len = read(file->fd, bytes, sizeof bytes);
    file->has_bytes = false;
    if (len < 0 && (errno == EINTR || errno == EAGAIN))
        return 0;
    const char *format = len > 0 && !file->begun ? foreign_format(bytes, (size_t)len) : NULL;
    int status = len < 0 ? error_errno(err, "read") : format ? error_set(err, ERROR_INVALID, "%s", format) : 0;
    file->begun = true;
    if (len > 0 && !format)
        json_stream_feed(file->stream, bytes, (size_t)len);
    else
        json_stream_end(file->stream);
    return status;
}

/* The decoder counts lines from the job's start, and the reader wants the file's. */
static void locate(const struct json_item *item, int64_t *line, struct error *err) {
    static const char prefix[] = "invalid JSON at line ";
    const char *reason = strstr(err->message, ": ");
    if (strncmp(err->message, prefix, sizeof prefix - 1) != 0 || !reason)
        return;
    *line += strtol(err->message + sizeof prefix - 1, NULL, 10) - 1;
    scoped_text char *text = text_copy(reason + 2);
    error_set(err, ERROR_INVALID, "invalid JSON: %s%s", text,
              utf8_is_valid(item->bytes, item->len) ? "" : "; save the file as UTF-8");
}

static enum job_file_step decode(const struct json_item *item, struct buffer *job, int64_t *line, struct error *err) {
    scoped_json json_t *body = codec_decode(ENCODING_JSON, item->bytes, item->len, err);
    if (!body) {
        locate(item, line, err);
        return JOB_FILE_ERROR;
    }
    codec_encode(ENCODING_JSON, body, job);
    return JOB_FILE_JOB;
}

enum job_file_step job_file_next(struct job_file *file, struct buffer *job, int64_t *line, struct error *err) {
    for (;;) {
        struct json_item item;
        enum json_stream_step step = json_stream_next(file->stream, &item, err);
        if (step == JSON_STREAM_END)
            return JOB_FILE_END;
        if (step != JSON_STREAM_MORE) {
            *line = file->line = item.line;
            return step == JSON_STREAM_FAULT ? JOB_FILE_ERROR : decode(&item, job, line, err);
        }
        if (file->polled && !file->has_bytes) {
            uv_poll_start(&file->poll, UV_READABLE, on_poll);
            return JOB_FILE_WAIT;
        }
        if (read_more(file, err) < 0) {
            *line = file->line;
            return JOB_FILE_ERROR;
        }
    }
}

static void release(struct job_file *file) {
    close_fd(&file->fd);
    json_stream_close(file->stream);
    free(file);
}

static void on_closed(uv_handle_t *poll) {
    release(poll->data);
}

void job_file_close(struct job_file *file) {
    if (file->polled)
        uv_close((uv_handle_t *)&file->poll, on_closed);
    else
        release(file);
}
