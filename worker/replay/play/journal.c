#include "worker/replay/play/journal.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "common/base/memory.h"
#include "common/base/settings.h"
#include "worker/replay/play/outcome.h"
#include "worker/replay/slice.h"

#define JOURNAL_VERSION 1
#define HEADER_MAX_BYTES 256
#define KEEP_SECONDS (7L * 24 * 3600)

static void remove_old(const char *folder) {
    DIR *listing = opendir(folder);
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        struct stat status;
        if (slice_ends(slice_of(entry->d_name), ".journal") && !fstatat(dirfd(listing), entry->d_name, &status, 0) &&
            status.st_mtime < time(NULL) - KEEP_SECONDS)
            unlinkat(dirfd(listing), entry->d_name, 0);
    }
    if (listing)
        closedir(listing);
}

static char *default_path(const char *digest) {
    scoped_text char *folder = settings_cache_path("replay");
    for (char *slash = folder; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(folder, 0700);
    }
    mkdir(folder, 0700);
    remove_old(folder);
    return text_format("%s/%.32s.journal", folder, digest);
}

static int open_file(struct journal *journal, struct error *err) {
    scoped_fd int fd = open(journal->path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return error_errno(err, "open the journal %s", journal->path);
    if (!S_ISREG(status.st_mode))
        return error_set(err, ERROR_INVALID, "the journal %s is not a file", journal->path);
    /* Not flock(), which the embedded stack would inherit and hold for a while after we are killed. */
    if (lockf(fd, F_TLOCK, 0) < 0 && (errno == EAGAIN || errno == EACCES))
        return error_set(err, ERROR_INVALID, "another replay is using the journal %s", journal->path);
    journal->outcomes = (struct value_file){must(fdopen(take_fd(&fd), "r+")), status.st_size, 0};
    return 0;
}

static int note_offset(struct journal *journal, const json_t *outcome, int64_t offset, struct error *err) {
    off_t at = (off_t)((uint32_t)value_get_int(outcome, "index", 0) * sizeof offset);
    if (pwrite(fileno(journal->offsets), &offset, sizeof offset, at) != (ssize_t)sizeof offset)
        return error_errno(err, "write a scratch file");
    return 0;
}

/* The file may be anything that --journal names, so its first line is read only if it is short. */
static json_t *read_header(struct journal *journal, int64_t *offset) {
    char start[HEADER_MAX_BYTES];
    ssize_t len = pread(fileno(journal->outcomes.stream), start, sizeof start, 0);
    return len > 0 && memchr(start, '\n', (size_t)len) ? value_file_read(&journal->outcomes, offset) : NULL;
}

/* Returns how much of the file to keep: a line that a kill cut short is dropped. */
static int64_t load(struct journal *journal, const char *digest, bool resume, struct error *err) {
    int64_t offset = 0;
    scoped_json json_t *header = read_header(journal, &offset);
    bool known = value_get_int(header, "journal", 0) == JOURNAL_VERSION;
    if (journal->outcomes.size && !journal->is_own && !known)
        return error_set(err, ERROR_INVALID, "%s is not a journal of this version, and is left as it is",
                         journal->path);
    if (!resume || !known)
        return 0;
    if (!value_has_text(header, "digest", digest))
        return error_set(err, ERROR_INVALID, "the journal %s is of other runs or other options", journal->path);
    for (;;) {
        int64_t place = offset;
        scoped_json json_t *outcome = value_file_read(&journal->outcomes, &offset);
        if (!outcome)
            return offset;
        if (outcome_verdict(outcome) != VERDICT_FAILED && note_offset(journal, outcome, place, err) < 0)
            return -1;
    }
}

int journal_open(struct journal *journal, const char *path, const char *digest, bool resume, struct error *err) {
    *journal = (struct journal){.path = path ? text_copy(path) : default_path(digest), .is_own = !path};
    if (open_file(journal, err) < 0) {
        text_replace(&journal->path, NULL);
        /* A read-only home, or the same batch twice at once, need not stop this one. */
        if (path || resume || value_file_open(&journal->outcomes, err) < 0)
            return -1;
    }
    int64_t kept = (journal->offsets = scratch_file_open(err)) ? load(journal, digest, resume, err) : -1;
    if (kept < 0)
        return -1;
    if (fflush(journal->outcomes.stream) || ftruncate(fileno(journal->outcomes.stream), kept) < 0)
        return error_errno(err, "write the journal");
    journal->outcomes.size = kept;
    scoped_json json_t *header = value_pack("{siss}", "journal", JOURNAL_VERSION, "digest", digest);
    if (!kept)
        value_file_append(&journal->outcomes, header);
    return value_file_check(&journal->outcomes, err) < 0 ? error_wrap(err, "write the journal") : 0;
}

int journal_add(struct journal *journal, const json_t *outcome, struct error *err) {
    int64_t offset = value_file_append(&journal->outcomes, outcome);
    if (value_file_check(&journal->outcomes, err) < 0)
        return error_wrap(err, "write the journal");
    return note_offset(journal, outcome, offset, err);
}

json_t *journal_get(struct journal *journal, int64_t index) {
    int64_t offset = 0;
    if (pread(fileno(journal->offsets), &offset, sizeof offset, index * (off_t)sizeof offset) <= 0 || !offset)
        return NULL;
    return value_file_read(&journal->outcomes, &offset);
}

void journal_close(struct journal *journal, bool finished) {
    if (finished && journal->is_own && journal->path)
        unlink(journal->path);
    value_file_close(&journal->outcomes);
    if (journal->offsets)
        (void)fclose(journal->offsets);
    free(journal->path);
}
