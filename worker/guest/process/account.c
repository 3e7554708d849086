#include "worker/guest/process/account.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/user.h"

#define FIRST_ID 1000
#define LAST_ID 2000
#define NAME_MAX_LEN 32
#define LOWER "abcdefghijklmnopqrstuvwxyz_"

static bool is_plain_name(const char *name) {
    return strspn(name, LOWER) && !name[strspn(name, LOWER "0123456789-")] && strlen(name) <= NAME_MAX_LEN;
}

static bool is_taken(unsigned id, bool is_group) {
    scoped_text char *name = user_name_of(id, is_group), *digits = text_format("%u", id);
    return strcmp(name, digits) != 0;
}

/* Takes line. A table that is missing is made only if it is `needed`. */
static int append(const char *path, char *line, bool needed, struct error *err) {
    scoped_text char *owned = line;
    scoped_buffer struct buffer table = {0};
    if (user_read_table(path, &table) < 0 && (errno != ENOENT || !needed))
        return needed ? error_errno(err, "read %s", path) : 0;
    scoped_text char *text = text_format("%s%s\n", table.len && table.data[table.len - 1] != '\n' ? "\n" : "", owned);
    scoped_fd int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
    return fd < 0 || io_write_all(fd, text, strlen(text)) < 0 ? error_errno(err, "write %s", path) : 0;
}

int account_add(const char *name, uid_t reserved, struct error *err) {
    struct user found;
    if (!is_plain_name(name) || user_find(&found, name, &(struct error){0}) == 0)
        return 0;
    unsigned id = FIRST_ID;
    while (id <= LAST_ID && (id == reserved || is_taken(id, false) || is_taken(id, true)))
        id++;
    if (id > LAST_ID)
        return error_set(err, ERROR_INVALID, "the image has no free id from %d to %d", FIRST_ID, LAST_ID);
    scoped_text char *with_group = text_format("0:%s", name);
    bool has_group = user_find(&found, with_group, &(struct error){0}) == 0;
    const char *shell = access("/bin/bash", X_OK) == 0 ? "/bin/bash" : "/bin/sh";
    if ((!has_group && append("/etc/group", text_format("%s:x:%u:", name, id), true, err) < 0) ||
        append("/etc/shadow", text_format("%s:*:::::::", name), false, err) < 0)
        return -1;
    return append("/etc/passwd",
                  text_format("%s:x:%u:%u::/home/%s:%s", name, id, has_group ? found.gid : id, name, shell), true, err);
}
