/* Chooses a version of each package so that every requirement holds. It does no I/O but through its provider. */
#pragma once

#include "worker/packages/wheel.h"

#define RESOLVE_MAX_PACKAGES 256
#define RESOLVE_MAX_EXAMINED 512 /* Wheels whose metadata is read. */
#define RESOLVE_MAX_STEPS 10000  /* Versions tried. */

struct allowlist {
    bool any;
    struct requirements entries; /* Their specifiers limit the versions that are installed, of dependencies too. */
};

bool allowlist_has(const struct allowlist *allowlist, const char *name);

/* An error from either ends the resolution. */
struct provider {
    int (*list)(void *arg, const char *name, struct wheels *wheels, struct error *err);
    /* Calls wheel_examine(), or sets the wheel's defect. */
    int (*examine)(void *arg, const char *name, struct wheel *wheel, struct error *err);
    void *arg;
};

struct resolution {
    const struct wheel *wheels[RESOLVE_MAX_PACKAGES]; /* To install. What the sandbox has already is left out. */
    size_t count;
    const char *refusal;    /* On failure: the error's name if the request is at fault, NULL if the provider is. */
    struct buffer warnings; /* A line for each installed package whose needs the wheels break. */
    struct project *projects;
};

/* What is installed stays, and keeps what it needs, where it can; otherwise newer is better. The allowlist must have
 * each of `wanted` already. Call resolution_clear() afterwards, whatever it returns. */
int resolve(struct resolution *resolution, const struct requirements *wanted, const struct target *target,
            const struct allowlist *allowlist, const struct provider *provider, struct error *err);
void resolution_clear(struct resolution *resolution);
