/* Makes the lines of a recording from all the records about one job id. No I/O.
 *
 * An id may have been sent again, which must not replay twice; or used anew, after a rejection or once it was
 * forgotten. And a reply may have arrived twice. */
#pragma once

#include "common/base/value.h"

/* Each record is a map of `at`, its timestamp, and one of `job`, `result`, `event` and `answer`. With a job come its
 * `hash`, `rank` and maybe `invalid`. Returns a list of lines, which have those last two as well. */
json_t *pairing_make_lines(const json_t *records);
