#include "worker/guest/files/attributes.h"

#include <errno.h>
#include <linux/limits.h>
#include <string.h>
#include <sys/xattr.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"
#include "common/wire/attributes.h"

static bool is_users(const char *name) {
    return strncmp(name, ATTRIBUTE_PREFIX, strlen(ATTRIBUTE_PREFIX)) == 0;
}

json_t *attributes_read(int parent_fd, const char *name) {
    static char names[XATTR_LIST_MAX];
    scoped_text char *path = text_format("/proc/self/fd/%d/%s", parent_fd, name);
    ssize_t names_len = llistxattr(path, names, sizeof names);
    json_t *attributes = NULL;
    size_t room = ATTRIBUTES_MAX_BYTES;
    for (const char *each = names; names_len > 0 && each < names + names_len; each += strlen(each) + 1) {
        if (!is_users(each) || strlen(each) > room || !utf8_is_valid(each, strlen(each)) ||
            json_object_size(attributes) == ATTRIBUTES_MAX_COUNT)
            continue;
        char value[ATTRIBUTES_MAX_BYTES];
        ssize_t len = lgetxattr(path, each, value, sizeof value);
        if (len < 0 || strlen(each) + (size_t)len > room || memchr(value, 0, (size_t)len) ||
            !utf8_is_valid(value, (size_t)len))
            continue;
        room -= strlen(each) + (size_t)len;
        attributes = attributes ? attributes : must(json_object());
        json_object_set_new(attributes, each, value_text(value, (size_t)len));
    }
    return attributes;
}

int attributes_set(int fd, const char *name, const char *value) {
    return is_users(name) && value ? fsetxattr(fd, name, value, strlen(value), 0) : (errno = EINVAL, -1);
}

int attributes_set_all(int fd, json_t *attributes) {
    const char *name;
    json_t *value;
    json_object_foreach (attributes, name, value)
        if (attributes_set(fd, name, json_string_value(value)) < 0)
            return -1;
    return 0;
}
