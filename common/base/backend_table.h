/* The table of backends: what the settings, the policy and the metrics must know about each one without linking its
 * code. The code is in worker/sandbox/NAME, which defines `NAME_backend` (see worker/sandbox/backend.h). Every list
 * of backends in the program is made from this table. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define DEFAULT_IMAGE "python:3.12-slim" /* The default of --image, which stands for each backend's default_image. */
#define HOST_IMAGE "host"                /* The host's own /usr, in place of a root directory. */

/* What --image and `sandbox.image` name. */
enum image_kind {
    IMAGE_REGISTRY,  /* A container image. */
    IMAGE_DIRECTORY, /* The path of a root directory, or HOST_IMAGE. */
    IMAGE_TEMPLATE,  /* A template of the provider's. */
};

struct backend_row {
    const char *name;  /* In settings, jobs and logs. At most 15 characters. */
    const char *title; /* In messages. */
    enum image_kind images;
    const char *default_image;
    /* Options that it can never enforce, so a job that states one is rejected. NULL ends the list. */
    const char *unenforceable[4];
    bool always_proof; /* Its guests listen on a network, so workers must authenticate even to a default sandbox. */
    bool snapshots;    /* It can save and restore a whole sandbox. */
};

/* It is a macro so that the names can also be joined into text, and into symbols, at compile time. */
#define BACKEND_TABLE(ROW)                                                                                             \
    ROW(docker, .title = "Docker", .images = IMAGE_REGISTRY, .default_image = DEFAULT_IMAGE)                           \
    ROW(bwrap, .title = "Bubblewrap", .images = IMAGE_DIRECTORY, .default_image = HOST_IMAGE)                          \
    ROW(e2b, .title = "E2B", .images = IMAGE_TEMPLATE, .default_image = "base",                                        \
        .unenforceable = {"disk_mb", "max_processes"})                                                                 \
    ROW(kubernetes, .title = "Kubernetes", .images = IMAGE_REGISTRY, .default_image = DEFAULT_IMAGE,                   \
        .unenforceable = {"max_processes"}, .always_proof = true)                                                      \
    ROW(gvisor, .title = "gVisor", .images = IMAGE_DIRECTORY, .default_image = HOST_IMAGE, .snapshots = true)

#define BACKEND_NAME_AFTER_BAR(name, ...) "|" #name
#define BACKEND_NAME_AFTER_COMMA(name, ...) ", " #name
#define BACKEND_NAMES_WITH_BARS (&BACKEND_TABLE(BACKEND_NAME_AFTER_BAR)[1])     /* "a|b|c" */
#define BACKEND_NAMES_WITH_COMMAS (&BACKEND_TABLE(BACKEND_NAME_AFTER_COMMA)[2]) /* "a, b, c" */

/* The name must be in the table, as one from the settings or from a valid job is. */
const struct backend_row *backend_table_row(const char *name);
/* These two accept an unknown name, such as one that a later release stored, and return false for it. */
bool backend_table_always_proves(const char *name);
bool backend_table_has_snapshots(const char *name);
