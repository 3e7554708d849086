#include "common/base/text_file.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <poll.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"

#define CHUNK_BYTES (64 * KIB)

const char *text_file_name(const char *path) {
    return strcmp(path, "-") == 0 ? "stdin" : path;
}

int text_file_open(const char *path, struct error *err) {
    scoped_fd int fd =
        strcmp(path, "-") == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return error_errno(err, "%s", text_file_name(path));
    if (S_ISDIR(status.st_mode))
        return error_set(err, ERROR_INVALID, "%s is a directory", text_file_name(path));
    return take_fd(&fd);
}

/* Stops once it has more than max_bytes. */
static int read_all(int fd, size_t max_bytes, struct buffer *bytes, struct error *err) {
    while (bytes->len <= max_bytes) {
        ssize_t len = read(fd, buffer_reserve(bytes, CHUNK_BYTES), CHUNK_BYTES);
        buffer_commit(bytes, len > 0 ? (size_t)len : 0);
        if (len == 0)
            break;
        if (len < 0 && errno == EAGAIN)
            poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1);
        else if (len < 0 && errno != EINTR)
            return error_errno(err, "read");
    }
    return 0;
}

static bool begins(const struct buffer *text, const char *mark) {
    return text->len >= strlen(mark) && memcmp(text->data, mark, strlen(mark)) == 0;
}

static int convert_utf16(struct buffer *text, struct error *err) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return error_set(err, ERROR_INVALID, "it is UTF-16; save it as UTF-8");
    scoped_buffer struct buffer wide = *text;
    *text = (struct buffer){0};
    size_t in_left = wide.len, room = wide.len * 2, out_left = room;
    char *in = wide.data, *out = buffer_reserve(text, room);
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
    buffer_commit(text, room - out_left);
    return in_left ? error_set(err, ERROR_INVALID, "it is not valid UTF-16; save it as UTF-8") : 0;
}

static int decode(struct buffer *text, size_t max_bytes, struct error *err) {
    if (text->len > max_bytes)
        return error_set(err, ERROR_INVALID, "it is over the limit of %zu KiB", max_bytes / KIB);
    if ((begins(text, "\xFF\xFE") || begins(text, "\xFE\xFF")) && convert_utf16(text, err) < 0)
        return -1;
    if (begins(text, "\xEF\xBB\xBF"))
        buffer_consume(text, 3);
    size_t valid = utf8_valid_prefix(text->data, text->len), line = 1;
    for (size_t i = 0; i < valid; i++)
        line += text->data[i] == '\n';
    if (valid < text->len)
        return error_set(err, ERROR_INVALID, "line %zu is not UTF-8; save it as UTF-8", line);
    return 0;
}

int text_file_read(const char *path, size_t max_bytes, struct buffer *text, struct error *err) {
    scoped_fd int fd = text_file_open(path, err);
    if (fd < 0)
        return -1;
    if (read_all(fd, max_bytes, text, err) < 0 || decode(text, max_bytes, err) < 0)
        return error_wrap(err, "%s", text_file_name(path));
    return 0;
}
