#include "common/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/value.h"

static enum log_level threshold = LOG_LEVEL_INFO;

void log_set_level(enum log_level level) {
    threshold = level;
}

void log_write(enum log_level level, const char *event, const char *fields, ...) {
    static const char *const names[] = {"debug", "info", "warn", "error"};
    if (level < threshold && !strchr(fields, 'o')) /* An `o` argument must be packed to be released. */
        return;
    va_list args;
    va_start(args, fields);
    json_error_t problem;
    scoped_json json_t *given = json_vpack_ex(&problem, 0, fields, args);
    va_end(args);
    if (level < threshold)
        return;
    char now[CLOCK_TEXT_SIZE];
    clock_format(now, clock_wall_ms());
    scoped_json json_t *line = value_pack("{ssssss}", "time", now, "level", names[level], "event", event);
    if (given)
        json_object_update(line, given);
    else
        json_object_set_new(line, "fields_lost", json_string(problem.text));
    scoped_text char *text = json_dumps(line, JSON_COMPACT | JSON_REAL_PRECISION(9));
    if (text)
        (void)fprintf(stderr, "%s\n", text);
}
