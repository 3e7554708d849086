/* The MCP tools, which tools.json describes. This module checks a call's arguments against the tool's schema, and
 * builds the job that carries it out. No I/O. */
#pragma once

#include "common/base/value.h"

json_t *mcp_tools_list(void);
/* ERROR_GONE for an unknown tool, and ERROR_INVALID for arguments that do not fit its schema. They may be NULL. */
json_t *mcp_tools_job(const char *name, json_t *arguments, const char *default_session, struct error *err);
