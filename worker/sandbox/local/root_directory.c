#include "worker/sandbox/local/root_directory.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/backend_table.h"
#include "common/base/memory.h"
#include "common/wire/digest.h"
#include "worker/offload/files.h"
#include "worker/sandbox/local/small_file.h"

const char *const root_directory_host_parts[] = {"usr",
                                                 "bin",
                                                 "sbin",
                                                 "lib",
                                                 "lib32",
                                                 "lib64",
                                                 "etc/alternatives",
                                                 "etc/ld.so.cache",
                                                 "etc/fonts",
                                                 "etc/matplotlibrc",
                                                 "etc/R",
                                                 "etc/os-release",
                                                 NULL};

DIR *root_directory_open(const char *image, struct error *err) {
    DIR *entries = opendir(image);
    if (!entries) {
        error_set(err, errno == EMFILE || errno == ENFILE ? ERROR_SYSTEM : ERROR_INVALID, "image %s: %s", image,
                  strerror(errno));
    } else if (faccessat(dirfd(entries), "usr", F_OK, 0) < 0 && faccessat(dirfd(entries), "bin", F_OK, 0) < 0) {
        error_set(err, ERROR_INVALID, "image %s: not a root directory, for it has no usr or bin", image);
        closedir(entries);
        return NULL;
    }
    return entries;
}

bool root_directory_is_replaced(const char *name) {
    static const char *const names[] = {".",   "..",        "dev", "proc", "sys",        "run",
                                        "tmp", "workspace", "etc", ".etc", ".sandfleet", "mnt"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(names[i], name) == 0)
            return true;
    return false;
}

static bool has_entries(const char *image, const char *name) {
    scoped_text char *path = text_format("%s/%s", image, name);
    scoped_folder DIR *entries = opendir(path);
    int count = 0;
    while (entries && count <= 2 && readdir(entries))
        count++;
    return count > 2;
}

bool root_directory_has_room_for_alias(const char *image) {
    scoped_fd int fd = small_file_open(image, "mnt", O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    return fd < 0 ? errno == ENOENT : !has_entries(image, "mnt/data");
}

static void note_entry(struct buffer *facts, const char *image, const char *name) {
    scoped_text char *path = text_format("%s/%s", image, name);
    struct stat status;
    if (lstat(path, &status) == 0 && !S_ISLNK(status.st_mode))
        buffer_printf(facts, "%s %lld %lld\n", name, (long long)status.st_mtime,
                      S_ISREG(status.st_mode) ? (long long)status.st_size : 0);
}

void root_directory_identify(const char *image, char id[65]) {
    static const char *const changed_by_installs[] = {
        "etc", "usr/bin", "usr/lib", "usr/local/bin", "usr/local/lib", "var/lib/dpkg/status", "lib/apk/db/installed"};
    scoped_buffer struct buffer facts = {0};
    buffer_printf(&facts, "1\n");
    /* Skip the host's /etc and top-level entries, of which a sandbox sees almost nothing. */
    bool is_host = strcmp(image, HOST_IMAGE) == 0;
    for (size_t i = is_host; i < COUNT_OF(changed_by_installs); i++)
        note_entry(&facts, is_host ? "" : image, changed_by_installs[i]);
    struct dirent **entries = NULL;
    int count = is_host ? 0 : scandir(image, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        if (!root_directory_is_replaced(entries[i]->d_name))
            note_entry(&facts, image, entries[i]->d_name);
        free(entries[i]);
    }
    free((void *)entries);
    digest_sha256_hex(id, facts.data, facts.len);
}
