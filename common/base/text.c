#include "common/base/text.h"

#include <string.h>

const char *text_after(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

int text_compare(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

bool text_is_plain_path(const char *path) {
    for (;; path++) {
        size_t len = strcspn(path, "/");
        if (len <= 2 && strspn(path, ".") == len)
            return false;
        path += len;
        if (!*path)
            return true;
    }
}
