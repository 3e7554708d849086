#include "worker/guest/process/user.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <pwd.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/platform.h"

static void close_file(FILE **file) {
    if (*file)
        (void)fclose(*file);
}

int user_read_table(const char *path, struct buffer *text) {
    struct stat info;
    scoped_fd int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &info) < 0)
        return -1;
    if (!S_ISREG(info.st_mode) || info.st_size > USER_TABLE_MAX_BYTES)
        return errno = EINVAL, -1;
    return io_read_at(fd, 0, (size_t)info.st_size, text);
}

/* NULL if it is empty or unusable. The stream borrows `text`. */
static FILE *open_table(const char *path, struct buffer *text) {
    return user_read_table(path, text) == 0 && text->len ? fmemopen(text->data, text->len, "r") : NULL;
}

static int64_t read_id(const char *text) {
    size_t digits = strspn(text, "0123456789");
    int64_t id = digits && digits <= 10 && !text[digits] ? strtoll(text, NULL, 10) : -1;
    return id < UINT32_MAX ? id : -1;
}

/* Returns the name in its entry, to be freed, or NULL if it has none. */
static char *read_entry(struct user *user, const char *name, int64_t uid) {
    scoped_buffer struct buffer text = {0};
    __attribute__((cleanup(close_file))) FILE *table = open_table("/etc/passwd", &text);
    for (const struct passwd *entry; table && (entry = fgetpwent(table));) {
        if (!entry->pw_dir || (uid < 0 ? strcmp(entry->pw_name, name) != 0 : entry->pw_uid != uid))
            continue;
        user->uid = entry->pw_uid;
        user->gid = entry->pw_gid;
        if (*entry->pw_dir == '/')
            (void)snprintf(user->home, sizeof user->home, "%s", entry->pw_dir);
        return text_copy(entry->pw_name);
    }
    return NULL;
}

static void add_group(struct user *user, gid_t gid) {
    for (size_t i = 0; i < user->group_count; i++)
        if (user->groups[i] == gid)
            return;
    if (user->group_count < USER_MAX_GROUPS && gid != (gid_t)-1)
        user->groups[user->group_count++] = gid;
}

static void add_memberships(struct user *user, const char *name) {
    scoped_buffer struct buffer text = {0};
    __attribute__((cleanup(close_file))) FILE *table = open_table("/etc/group", &text);
    for (const struct group *entry; table && (entry = fgetgrent(table));)
        for (char **member = entry->gr_mem; member && *member; member++)
            if (strcmp(*member, name) == 0)
                add_group(user, entry->gr_gid);
}

static int64_t find_group(const char *name) {
    scoped_buffer struct buffer text = {0};
    __attribute__((cleanup(close_file))) FILE *table = open_table("/etc/group", &text);
    for (const struct group *entry; table && (entry = fgetgrent(table));)
        if (strcmp(entry->gr_name, name) == 0)
            return entry->gr_gid;
    return -1;
}

int user_find(struct user *user, const char *text, struct error *err) {
    scoped_text char *name = memory_copy(text, strcspn(text, ":"));
    const char *group = text + strlen(name) + (text[strlen(name)] == ':');
    int64_t uid = *name ? read_id(name) : 0;
    *user = (struct user){.uid = (uid_t)uid, .home = "/"};
    scoped_text char *listed_as = read_entry(user, name, uid);
    if (!listed_as && strcmp(name, "root") == 0) /* An image may have no /etc/passwd. */
        user->uid = 0;
    if (user->uid == (uid_t)-1) /* To setresuid(), that means "stay root". */
        return error_set(err, ERROR_INVALID, "there is no user '%.100s' in /etc/passwd", name);
    int64_t gid = !*group ? user->gid : read_id(group) >= 0 ? read_id(group) : find_group(group);
    user->gid = (gid_t)gid;
    if (user->gid == (gid_t)-1)
        return error_set(err, ERROR_INVALID, "there is no group '%.100s' in /etc/group", group);
    add_group(user, user->gid);
    if (listed_as && !*group)
        add_memberships(user, listed_as);
    return 0;
}

char *user_name_of(unsigned id, bool is_group) {
    scoped_buffer struct buffer text = {0};
    __attribute__((cleanup(close_file))) FILE *table = open_table(is_group ? "/etc/group" : "/etc/passwd", &text);
    for (const struct group *entry; table && is_group && (entry = fgetgrent(table));)
        if (entry->gr_gid == id)
            return text_copy(entry->gr_name);
    for (const struct passwd *entry; table && !is_group && (entry = fgetpwent(table));)
        if (entry->pw_uid == id)
            return text_copy(entry->pw_name);
    return text_format("%u", id);
}

/* seteuid() away from root clears all effective capabilities, whereas setfsuid() clears only those over files. This
 * restores the others. */
static void regain_capabilities_but_over_files(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    uint32_t over_files =
        CAP_TO_MASK(CAP_CHOWN) | CAP_TO_MASK(CAP_DAC_OVERRIDE) | CAP_TO_MASK(CAP_FOWNER) | CAP_TO_MASK(CAP_FSETID);
    if (syscall(SYS_capget, &header, sets) < 0)
        return;
    sets[0].effective = sets[0].permitted & ~over_files;
    syscall(SYS_capset, &header, sets);
}

/* gVisor has no separate ids for file access, so the effective ids are changed instead. The real and saved ids stay
 * root's, which keeps other users from signalling or tracing the guest. */
static uid_t set_file_uid(uid_t uid) {
    if (!platform_is_gvisor())
        return (uid_t)setfsuid(uid);
    uid_t before = geteuid();
    if (uid != before && uid != (uid_t)-1 && seteuid(uid) == 0 && uid)
        regain_capabilities_but_over_files();
    return before;
}

uid_t user_set_file_uid(uid_t uid) {
    uid_t before = set_file_uid(uid);
    prctl(PR_SET_DUMPABLE, 0); /* A change of identity resets it to the machine's setting. */
    return before;
}

gid_t user_set_file_gid(gid_t gid) {
    if (!platform_is_gvisor())
        return (gid_t)setfsgid(gid);
    gid_t before = getegid();
    return setegid(gid) == 0 ? before : (gid_t)-1;
}

int user_act_as(const struct user *user) {
    if (setgroups(user->group_count, user->groups) < 0)
        return -1;
    user_set_file_gid(user->gid);
    user_set_file_uid(user->uid);
    if (set_file_uid(user->uid) != user->uid)
        return errno = EPERM, -1;
    return 0;
}

int user_become(const struct user *user) {
    if (setgroups(user->group_count, user->groups) < 0 || setresgid(user->gid, user->gid, user->gid) < 0)
        return -1;
    return setresuid(user->uid, user->uid, user->uid);
}
