/* Turns a job's result into the content of an MCP tool result. The text is written for a model: it says what
 * happened and, after a failure, what to do next. No I/O. */
#pragma once

#include "common/base/memory.h"
#include "worker/gateway/dispatcher.h"

#define MCP_IMAGES_MAX 8
#define MCP_IMAGES_MAX_BYTES                                                                                           \
    (600 * KIB) /* Together. Clients refuse a message of over 1 MiB, and base64 adds a third. */

/* Lends the next artifact that would be shown but lacks `data`, or returns NULL. Before calling again, the caller must
 * add the `data` or remove the `uri`. */
json_t *mcp_content_missing_image(const json_t *result);
/* The result is as MessagePack gave it. `job` has the name of the `tool`, and the job's `offset` and `length`. */
json_t *mcp_content_of(const json_t *job, const json_t *result);
json_t *mcp_content_of_error(const struct dispatch_error *error);
