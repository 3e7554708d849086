/* Allocation and scoped cleanup. Running out of memory aborts, so cap a size before allocating it. */
#pragma once

#include <stdlib.h>
#include <unistd.h>

#include "common/base/error.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1024)
#define MIB (KIB * KIB)

__attribute__((returns_nonnull)) void *must(void *allocated); /* Aborts on NULL. */
__attribute__((returns_nonnull)) void *memory_zeroed(size_t size);
__attribute__((returns_nonnull)) char *memory_copy(const void *bytes, size_t len); /* Adds a NUL. */
__attribute__((returns_nonnull)) char *text_copy(const char *text);
__attribute__((returns_nonnull)) PRINTF(1) char *text_format(const char *format, ...);
void text_replace(char **kept, const char *text); /* Frees *kept, and keeps a copy of text, which may be NULL. */

static inline void close_fd(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static inline int take_fd(int *fd) {
    int taken = *fd;
    *fd = -1;
    return taken;
}

static inline void free_text(char **text) {
    free(*text);
}

/* These release a variable at the end of its scope, so do not use them for anything that a callback needs later. */
#define scoped_fd __attribute__((cleanup(close_fd)))
#define scoped_text __attribute__((cleanup(free_text)))
