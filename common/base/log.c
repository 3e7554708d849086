#include "common/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/json_text.h"

#define REAL_DIGITS 9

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
    scoped_buffer struct buffer text = {0};
    json_text_append(&text, line, REAL_DIGITS);
    buffer_append(&text, "\n", 1);
    (void)fwrite(text.data, 1, text.len, stderr);
}
