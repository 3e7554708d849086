/* Gives access to the sites inside `struct sandboxes`, for code that calls a backend directly: link.c and the
 * doctor. sandboxes.c implements it. The rest of the worker uses sandboxes.h. */
#pragma once

#include "worker/sandbox/backend.h"
#include "worker/sandbox/sandboxes.h"

const struct backend *sandboxes_backend(const char *name); /* The name must be in the table of backends. */
struct backend_context *sandboxes_context(struct sandboxes *all);
/* The site that the settings name for a backend, lent. The settings must allow that backend. */
struct site *sandboxes_own_site(struct sandboxes *all, const char *backend);
/* The site that holds the sandbox, lent; or NULL and ERROR_TRANSIENT if this worker cannot reach it. */
struct site *sandboxes_find(struct sandboxes *all, const struct sandbox_ref *ref, struct error *err);
