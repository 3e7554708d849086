/* The two clocks, and times as RFC 3339 text. Use the steady clock for timeouts and durations, and the wall clock only
 * for times that leave the process. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define CLOCK_TEXT_SIZE 32

int64_t clock_steady_ms(void); /* Never steps back; means nothing to another machine. */
int64_t clock_steady_us(void);
int64_t clock_wall_ms(void);                                   /* Since 1970. */
void clock_format(char out[CLOCK_TEXT_SIZE], int64_t wall_ms); /* RFC 3339, in UTC. */
bool clock_parse(const char *text, int64_t *wall_ms);          /* RFC 3339, with any offset. */
