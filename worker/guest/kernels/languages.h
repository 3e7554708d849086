/* The table of languages, which says how to start each one's kernel. A kernel's own source, its driver, is the files
 * in kernels/NAME: the build embeds them, and this module writes them into the sandbox. */
#pragma once

#include "worker/guest/process/sandbox.h"

#define LANGUAGES_MAX 8

enum dialect {
    DIALECT_JSON,
    DIALECT_R, /* Over pipes, and as R source on the way in. */
    DIALECT_BASH,
};

struct language {
    const char *name;
    const char *extension;     /* Of a script's file. */
    const char *programs[3];   /* The first on PATH is used. */
    const char *arguments[12]; /* An @ in an argument stands for the driver's folder. */
    enum dialect dialect;
    bool forks_to_start;
    bool rounds_integers; /* It reads integers as doubles. */
    int least_processes;  /* With a lower process limit, the interpreter hangs or crashes silently. */
};

struct driver_file {
    const char *language, *name, *start, *end;
};

extern const struct language languages[];       /* Python first. Ends with one that has no name. */
extern const struct driver_file driver_files[]; /* Also ends with an entry that has no name. */

const struct language *language_find(const char *name); /* NULL if there is none. */
/* The interpreter's path, which the caller frees, or NULL with ERROR_GONE. */
char *language_find_program(const struct language *language, struct error *err);
int language_write_driver(const struct language *language, const struct sandbox *sandbox, struct error *err);
/* Writes the driver to the state folder, and gives new references to the kernel's argv and env. */
int language_prepare(const struct language *language, const struct sandbox *sandbox, json_t **argv, json_t **env,
                     struct error *err);
