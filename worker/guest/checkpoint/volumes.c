#include "worker/guest/checkpoint/volumes.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/io.h"

#define NOTE_MAX_BYTES (64 * KIB)

static json_t *decode_list(const char *text, size_t len) {
    return codec_decode(ENCODING_JSON, text, len, &(struct error){0});
}

/* A volume that is mounted inside this one does not count. */
static bool has_files(const char *path) {
    DIR *folder = opendir(path);
    if (!folder)
        return true;
    struct stat own, status;
    bool found = fstat(dirfd(folder), &own) < 0;
    for (const struct dirent *entry; !found && (entry = readdir(folder));)
        found =
            strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
            (fstatat(dirfd(folder), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0 || status.st_dev == own.st_dev);
    closedir(folder);
    return found;
}

int volumes_write_note(const char *volumes, const char *note_path) {
    scoped_json json_t *all = volumes ? decode_list(volumes, strlen(volumes)) : NULL, *used = must(json_array());
    for (size_t i = 0; i < json_array_size(all); i++)
        if (value_is_text(json_array_get(all, i)) && has_files(json_string_value(json_array_get(all, i))))
            json_array_append(used, json_array_get(all, i));
    if (!json_array_size(used))
        return 0;
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, used, &text);
    tree_remove(AT_FDCWD, note_path);
    scoped_fd int fd = open(note_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    return fd < 0 ? -1 : io_write_all(fd, text.data, text.len);
}

void volumes_read_note(const char *note_path, json_t *lost) {
    scoped_buffer struct buffer text = {0};
    scoped_fd int fd = open(note_path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || io_read_at(fd, 0, NOTE_MAX_BYTES, &text) < 0)
        return;
    scoped_json json_t *used = decode_list(text.data, text.len);
    for (size_t i = 0; i < json_array_size(used); i++)
        if (value_is_text(json_array_get(used, i)))
            json_array_append_new(lost, json_sprintf("the files in %s", json_string_value(json_array_get(used, i))));
}
