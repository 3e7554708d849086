/* What an `open` or an `update` changes about its session, in the form that change_session() in sessions.lua takes. */
#pragma once

#include "common/wire/job.h"

json_t *session_changes_of(const struct job *job); /* NULL if it changes nothing. */
