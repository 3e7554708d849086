#include "worker/sandbox/docker/mounts.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/sandbox/backend.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/quota.h"
#include "worker/sandbox/run_dir.h"

#define NAME_DIGITS 32

/* The name is random, so an engine that sees other files than the worker's finds nothing there to mount. The link
 * `docker` tells it to the run directory's other workers. */
static char *make_folder(const char *run_dir, struct error *err) {
    scoped_text char *identity = run_dir_prepare(run_dir, err);
    if (!identity)
        return NULL;
    char name[sizeof "docker." + NAME_DIGITS] = "docker.";
    random_hex(name + strlen(name), NAME_DIGITS);
    scoped_text char *link = text_format("%s/docker", run_dir);
    bool named = symlink(name, link) == 0 || readlink(link, name, sizeof name - 1) > 0;
    scoped_text char *folder = text_format("%s/%s", run_dir, name);
    bool made = named && (mkdir(folder, 0700) == 0 || errno == EEXIST) && chmod(folder, 0711) == 0;
    char *path = made ? realpath(folder, NULL) : NULL;
    if (!path)
        error_errno(err, "make a folder in %s", run_dir);
    return path;
}

int docker_mounts_renew(struct docker_mounts *mounts, const char *run_dir, struct error *err) {
    if (mounts->hosts && access(mounts->hosts, F_OK) == 0 && (!mounts->guest || access(mounts->guest, F_OK) == 0))
        return 0;
    docker_mounts_free(mounts);
    if (geteuid() == SANDBOX_UID)
        return error_set(err, ERROR_INVALID, "the worker has the same user as sandboxes");
    if (!(mounts->folder = make_folder(run_dir, err)))
        return -1;
    if (!(mounts->hosts = small_file_by_digest(mounts->folder, SANDBOX_HOSTS, strlen(SANDBOX_HOSTS))))
        return error_set(err, ERROR_SYSTEM, "cannot write in the run directory");
    size_t guest_len;
    const char *guest = backend_guest(&guest_len);
    struct statvfs disk;
    if (statvfs(mounts->folder, &disk) == 0 && !(disk.f_flag & ST_NOEXEC))
        mounts->guest = small_file_by_digest(mounts->folder, guest, guest_len);
    return 0;
}

void docker_mounts_free(struct docker_mounts *mounts) {
    free(mounts->folder);
    free(mounts->guest);
    free(mounts->hosts);
    *mounts = (struct docker_mounts){0};
}
