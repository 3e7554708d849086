/* The values that Redis stores as JSON text: a sandbox's reference, its options, and what a restore lost. The text is
 * canonical, so that the scripts can compare two values without decoding them. The caller frees what it gets. */
#pragma once

#include "worker/sandbox/sandboxes.h"

char *stored_text(const json_t *value);
json_t *stored_value(const char *text); /* An empty map if text is NULL or malformed. */
char *stored_ref_text(const struct sandbox_ref *ref);
struct sandbox_ref stored_ref(const char *text);
