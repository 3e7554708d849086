/* The image's users: looks one up in /etc/passwd and /etc/group, and takes on its identity. A static program has no
 * NSS, and code may have rewritten both files, so they are read here within bounds. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include "common/base/buffer.h"

#define USER_MAX_GROUPS 128
#define USER_TABLE_MAX_BYTES (4 << 20)

struct user {
    uid_t uid;
    gid_t gid;
    gid_t groups[USER_MAX_GROUPS]; /* Supplementary. */
    size_t group_count;
    char home[PATH_MAX]; /* "/" if it has no entry. */
};

/* `text` is USER or USER:GROUP, each a name or a number, as for `docker run --user`. A number needs no entry. Fails
 * with ERROR_INVALID for a name that the image lacks. */
int user_find(struct user *user, const char *text, struct error *err);
/* Appends /etc/passwd or /etc/group. Fails with errno, which is EINVAL for what is not a regular file within bounds. */
int user_read_table(const char *path, struct buffer *text);
/* The name that /etc/passwd, or for a group /etc/group, gives the id, or else its digits. The caller frees it. */
char *user_name_of(unsigned id, bool is_group);
/* As setfsuid(), and keeps the guest's memory closed to code. Returns the id that was in use. */
uid_t user_set_file_uid(uid_t uid);
gid_t user_set_file_gid(gid_t gid); /* Likewise for the group. */
/* In a process that is root: opens and makes files as that user from now on, and stays root for all else. */
int user_act_as(const struct user *user);
/* Becomes that user for good. Both fail with errno. */
int user_become(const struct user *user);
