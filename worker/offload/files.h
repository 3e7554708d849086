/* Blocking file operations, which the store and the package cache call from the threads of threads.h. A full disk is
 * reported as ERROR_FULL. */
#pragma once

#include <dirent.h>
#include <openssl/types.h>
#include <stdint.h>

#include "common/base/buffer.h"

/* Like `mkdir -p`. */
int files_make_folder(const char *path, unsigned mode, struct error *err);
/* Appends up to len bytes from offset: fewer only at the end of the file. */
int files_read(int fd, int64_t offset, size_t len, struct buffer *out, struct error *err);
/* The error of the last system call. */
int files_error(struct error *err, const char *doing);

static inline void close_folder(DIR **folder) {
    if (*folder)
        closedir(*folder);
}
#define scoped_folder __attribute__((cleanup(close_folder)))

/* A file that is being written, and the hash of it so far. All zeroes is a closed one. */
struct spool {
    int fd, folder_fd;
    char name[40]; /* In that folder, or empty once it has no name of its own. */
    int64_t size;
    EVP_MD_CTX *hash;
};

/* Takes folder_fd, also on failure. */
int spool_open(struct spool *spool, int folder_fd, unsigned mode, struct error *err);
void spool_unlink(struct spool *spool);
int spool_write(struct spool *spool, const void *bytes, size_t len, struct error *err);
void spool_digest(struct spool *spool, char sha256[65]); /* Once, after the last write. */
/* By any of OpenSSL's algorithms, in place of spool_digest(). */
int spool_digest_as(struct spool *spool, const char *algorithm, char hex[129], struct error *err);
/* Moves it into place. Readers see the old file or all of the new one. */
int spool_rename(struct spool *spool, int folder_fd, const char *name, struct error *err);
void spool_close(struct spool *spool); /* Removes it, unless it was renamed. */
