#include "worker/sandbox/local/free_memory.h"

#include <ctype.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/sandbox/local/small_file.h"

/* The files of one version of cgroups, and the lines of its memory.stat that count what the kernel can take back. */
struct cgroup_files {
    const char *usage, *limits[2], *reclaimable[3];
};

static const struct cgroup_files versions[] = {
    {"memory.usage_in_bytes", {"memory.limit_in_bytes"}, {"total_inactive_file ", "total_active_file "}},
    /* Past memory.high nothing is killed, but everything crawls. */
    {"memory.current", {"memory.max", "memory.high"}, {"inactive_file ", "active_file ", "slab_reclaimable "}},
};

/* The number on the line that begins with `label`, or -1. */
static int64_t number_after(const char *text, const char *label) {
    for (const char *line = text; line && *line; line += strcspn(line, "\n"), line += *line != '\0') {
        const char *rest = text_after(line, label);
        if (!rest)
            continue;
        rest += strspn(rest, " ");
        return isdigit((unsigned char)*rest) ? strtoll(rest, NULL, 10) : -1;
    }
    return -1;
}

static int64_t read_number(const char *folder, const char *name) {
    scoped_text char *text = small_file_read(folder, name);
    return number_after(text, "");
}

/* INT64_MAX if it has no limit below the machine's memory, which spares reading the costly memory.stat. */
static int64_t cgroup_room_mb(const char *folder, const struct cgroup_files *files, int64_t total_mb) {
    int64_t limit_mb = INT64_MAX;
    for (size_t i = 0; i < COUNT_OF(files->limits) && files->limits[i]; i++) {
        int64_t bytes = read_number(folder, files->limits[i]);
        limit_mb = bytes < 0 ? limit_mb : MIN(limit_mb, bytes >> 20);
    }
    int64_t used = limit_mb < total_mb ? read_number(folder, files->usage) : -1;
    if (used < 0)
        return INT64_MAX;
    scoped_text char *stat = small_file_read(folder, "memory.stat");
    for (size_t i = 0; i < COUNT_OF(files->reclaimable) && files->reclaimable[i]; i++) {
        int64_t bytes = number_after(stat, files->reclaimable[i]);
        used -= MIN(MAX(bytes, 0), used);
    }
    return MAX(limit_mb - (used >> 20), 0);
}

static int64_t meminfo_mb(const char *meminfo, const char *label) {
    int64_t kb = number_after(meminfo, label);
    return kb < 0 ? -1 : kb >> 10;
}

int64_t free_memory_total_mb(const char *proc) {
    scoped_text char *meminfo = small_file_read(proc, "meminfo");
    return meminfo_mb(meminfo, "MemTotal:");
}

static bool has_file(const char *folder, const char *name) {
    scoped_text char *path = text_format("%s/%s", folder, name);
    return access(path, F_OK) == 0;
}

int64_t free_memory_mb(const char *proc, const char *cgroup) {
    scoped_text char *meminfo = small_file_read(proc, "meminfo");
    int64_t free_mb = meminfo_mb(meminfo, "MemAvailable:"), total_mb = meminfo_mb(meminfo, "MemTotal:");
    scoped_text char *folder = text_copy(cgroup);
    const struct cgroup_files *files = &versions[*folder && has_file(folder, "cgroup.controllers")];
    for (char *slash; (slash = strrchr(folder, '/')); *slash = '\0') {
        int64_t room_mb = cgroup_room_mb(folder, files, total_mb);
        free_mb = MIN(free_mb, room_mb);
    }
    return free_mb;
}
