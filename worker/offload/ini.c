#include "worker/offload/ini.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/offload/files.h"

#define INI_MAX_BYTES MIB

static char *trim(char *text) {
    text += strspn(text, " \t");
    size_t len = strlen(text);
    while (len && strchr(" \t", text[len - 1]))
        text[--len] = '\0';
    return text;
}

static int fold(char c) {
    return c == '_' ? '-' : tolower((unsigned char)c);
}

static bool is_same_key(const char *a, const char *b) {
    for (; *a && fold(*a) == fold(*b); a++)
        b++;
    return !*a && !*b;
}

char *ini_get(const char *path, const char *section, const char *key) {
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    scoped_buffer struct buffer text = {0};
    struct error ignored;
    if (fd < 0 || files_read(fd, 0, INI_MAX_BYTES, &text, &ignored) < 0 || !text.len)
        return NULL;
    struct buffer value = {0};
    bool in_section = false, in_key = false;
    size_t key_indent = SIZE_MAX;
    char *rest = text.data + (strncmp(text.data, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0);
    for (char *line; (line = strsep(&rest, "\r\n"));) {
        size_t indent = strspn(line, " \t");
        line = trim(line);
        if (!*line || strchr("#;", *line))
            continue;
        if (indent > key_indent) {
            if (in_key)
                buffer_printf(&value, "%s%s", value.len ? " " : "", line);
        } else if (*line == '[') {
            line[strcspn(line, "]")] = '\0';
            in_section = strcmp(trim(line + 1), section) == 0;
            key_indent = SIZE_MAX;
        } else {
            key_indent = indent;
            in_key = is_same_key(trim(strsep(&line, "=:")), key) && in_section && line;
            if (in_key) {
                buffer_free(&value);
                buffer_printf(&value, "%s", trim(line));
            }
        }
    }
    return value.data;
}
