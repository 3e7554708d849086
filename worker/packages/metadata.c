#include "worker/packages/metadata.h"

#include <archive.h>
#include <archive_entry.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/packages/name.h"

#define BLOCK_BYTES (64 * KIB)

/* One header, with its folded lines joined. False at the empty line that ends them. */
static bool take_header(const char **at, struct buffer *line) {
    buffer_free(line);
    do {
        size_t len = strcspn(*at, "\r\n");
        if (!len)
            break;
        buffer_append(line, *at, len);
        *at += len;
        *at += **at == '\r';
        *at += **at == '\n';
    } while (**at == ' ' || **at == '\t');
    while (line->len && strchr(" \t", line->data[line->len - 1]))
        line->data[--line->len] = '\0';
    return line->len;
}

static int read_header(struct metadata *metadata, const char *key, const char *value, struct error *err) {
    if (strcasecmp(key, "Name") == 0 && !metadata->name) {
        metadata->name = name_normalise(value, strlen(value));
    } else if (strcasecmp(key, "Version") == 0 && !metadata->version) {
        metadata->version = text_copy(value);
    } else if (strcasecmp(key, "Requires-Python") == 0 && !metadata->requires_python) {
        metadata->requires_python = text_copy(value);
    } else if (strcasecmp(key, "Provides-Extra") == 0) {
        scoped_text char *extra = name_normalise(value, strlen(value));
        text_list_add(&metadata->extras, extra, strlen(extra));
    } else if (strcasecmp(key, "Requires-Dist") == 0 &&
               !requirements_add(&metadata->requires, value, strlen(value), err)) {
        return error_wrap(err, "it requires `%.100s`", value);
    }
    if (metadata->requires.count + metadata->extras.count > METADATA_MAX_REQUIREMENTS)
        return error_set(err, ERROR_INVALID, "it has over %d requirements and extras", METADATA_MAX_REQUIREMENTS);
    return 0;
}

int metadata_parse(struct metadata *metadata, const char *text, struct error *err) {
    *metadata = (struct metadata){0};
    scoped_buffer struct buffer line = {0};
    while (take_header(&text, &line)) {
        char *value = line.data, *key = strsep(&value, ":");
        if (value && read_header(metadata, key, value + strspn(value, " \t"), err) < 0)
            return -1;
    }
    return metadata->name && metadata->version ? 0 : error_set(err, ERROR_INVALID, "it states no name or no version");
}

void metadata_clear(struct metadata *metadata) {
    free(metadata->name);
    free(metadata->version);
    free(metadata->requires_python);
    text_list_free(&metadata->extras);
    requirements_clear(&metadata->requires);
    *metadata = (struct metadata){0};
}

/* NAME-VERSION.dist-info/METADATA, and not that of a package which the wheel carries inside. */
static bool is_metadata_of(const char *path, const char *name) {
    static const char ending[] = ".dist-info/METADATA";
    const char *end = path ? strstr(path, ending) : NULL;
    if (!end || strcmp(end, ending) != 0 || strchr(path, '/') < end)
        return false;
    scoped_text char *stem = name_normalise(path, (size_t)(end - path));
    return strncmp(stem, name, strlen(name)) == 0 && stem[strlen(name)] == '-';
}

static void free_archive(struct archive **archive) {
    archive_read_free(*archive);
}

int metadata_extract(int wheel_fd, const char *name, struct buffer *out, struct error *err) {
    __attribute__((cleanup(free_archive))) struct archive *zip = must(archive_read_new());
    archive_read_support_format_zip_seekable(zip);
    if (archive_read_open_fd(zip, wheel_fd, BLOCK_BYTES) != ARCHIVE_OK)
        return error_set(err, ERROR_INVALID, "it is not a zip file");
    struct archive_entry *entry;
    do {
        int status = archive_read_next_header(zip, &entry);
        if (status != ARCHIVE_OK && status != ARCHIVE_WARN) /* libarchive warns of names that are not ASCII. */
            return error_set(err, ERROR_INVALID, "it has no readable METADATA file");
    } while (!is_metadata_of(archive_entry_pathname(entry), name));
    for (;;) {
        la_ssize_t got = archive_read_data(zip, buffer_reserve(out, BLOCK_BYTES), BLOCK_BYTES);
        buffer_commit(out, got < 0 ? 0 : (size_t)got);
        if (got < 0 || out->len > METADATA_MAX_BYTES)
            return error_set(err, ERROR_INVALID, "its METADATA file is damaged or too large");
        if (!got)
            return 0;
    }
}
