/* The program's log: one JSON object a line on stderr, named by its event. Any thread may write to it. Never pass it a
 * secret, a job's code or a job's output. */
#pragma once

enum log_level { LOG_LEVEL_DEBUG, LOG_LEVEL_INFO, LOG_LEVEL_WARN, LOG_LEVEL_ERROR, LOG_LEVEL_OFF };

void log_set_level(enum log_level level); /* Before any thread starts. */

/* The fields are a json_pack() format for a map: log_info("reaped", "{ss}", "session", name). */
void log_write(enum log_level level, const char *event, const char *fields, ...);

#define log_debug(...) log_write(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warn(...) log_write(LOG_LEVEL_WARN, __VA_ARGS__)
#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)
