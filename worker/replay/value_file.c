#include "worker/replay/value_file.h"

#include <errno.h>
#include <fcntl.h>

#include "common/base/environment.h"
#include "common/base/memory.h"
#include "common/wire/codec.h"

FILE *scratch_file_open(struct error *err) {
    const char *folder = env_temp_folder();
    scoped_text char *path = text_format("%s/sandfleet-replay-XXXXXX", folder);
    int fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0) {
        error_errno(err, "make a scratch file in %s", folder);
        return NULL;
    }
    unlink(path);
    return must(fdopen(fd, "w+"));
}

int value_file_open(struct value_file *file, struct error *err) {
    *file = (struct value_file){.stream = scratch_file_open(err)};
    return file->stream ? 0 : -1;
}

int64_t value_file_append(struct value_file *file, const json_t *value) {
    scoped_buffer struct buffer line = {0};
    codec_encode(ENCODING_JSON, value, &line);
    buffer_append(&line, "\n", 1);
    int64_t offset = file->size;
    if (fseeko(file->stream, offset, SEEK_SET) || fwrite(line.data, line.len, 1, file->stream) != 1 ||
        fflush(file->stream))
        file->error_number = errno;
    file->size += (int64_t)line.len;
    return offset;
}

json_t *value_file_read(struct value_file *file, int64_t *offset) {
    if (*offset >= file->size)
        return NULL;
    scoped_text char *line = NULL;
    size_t capacity = 0;
    ssize_t len = fseeko(file->stream, *offset, SEEK_SET) ? -1 : getline(&line, &capacity, file->stream);
    if (len <= 0) {
        file->error_number = ferror(file->stream) ? errno : EIO;
        return NULL;
    }
    json_t *value = line[len - 1] == '\n' ? json_loadb(line, (size_t)len, JSON_ALLOW_NUL, NULL) : NULL;
    *offset += value ? len : 0;
    return value;
}

int value_file_check(const struct value_file *file, struct error *err) {
    errno = file->error_number;
    return errno ? error_errno(err, "use a scratch file") : 0;
}

void value_file_close(struct value_file *file) {
    if (file->stream)
        (void)fclose(file->stream);
    *file = (struct value_file){0};
}
