#include "worker/sandbox/local/small_file.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "common/wire/digest.h"
#include "worker/offload/files.h"

int small_file_open(const char *folder, const char *name, int flags) {
    scoped_text char *path = text_format("%s/%s", folder, name);
    return open(path, flags | O_CLOEXEC, 0600);
}

char *small_file_read(const char *folder, const char *name) {
    scoped_fd int fd = small_file_open(folder, name, O_RDONLY);
    scoped_buffer struct buffer text = {0};
    struct error err;
    if (fd < 0 || files_read(fd, 0, SMALL_FILE_MAX_BYTES, &text, &err) < 0)
        return NULL;
    while (text.len > 0 && isspace((unsigned char)text.data[text.len - 1]))
        text.len--;
    return memory_copy(text.len ? text.data : "", text.len);
}

bool small_file_write(const char *folder, const char *name, const char *format, ...) {
    scoped_fd int fd = small_file_open(folder, name, O_WRONLY | O_CREAT | O_TRUNC);
    if (fd < 0)
        return false;
    va_list arguments;
    va_start(arguments, format);
    int written = vdprintf(fd, format, arguments);
    va_end(arguments);
    return written >= 0;
}

int small_file_in_memory(const void *bytes, size_t len) {
    scoped_fd int fd = memfd_create("sandfleet", MFD_CLOEXEC);
    return fd >= 0 && pwrite(fd, bytes, len, 0) == (ssize_t)len ? take_fd(&fd) : -1;
}

char *small_file_by_digest(const char *folder, const char *bytes, size_t len) {
    char digest[65];
    digest_sha256_hex(digest, bytes, len);
    scoped_text char *path = text_format("%s/%s", folder, digest);
    struct stat status;
    if (stat(path, &status) == 0 && (size_t)status.st_size == len)
        return text_copy(path);
    scoped_text char *temporary = text_format("%s.XXXXXX", path);
    scoped_fd int fd = mkostemp(temporary, O_CLOEXEC);
    bool written = fd >= 0 && write(fd, bytes, len) == (ssize_t)len && fchmod(fd, 0555) == 0;
    close_fd(&fd); /* A file that is open for writing cannot be run. */
    if (written && rename(temporary, path) == 0)
        return text_copy(path);
    unlink(temporary);
    return NULL;
}
