/* Writes and recognises `channel_data` frames without the codec, whose copies would halve a download's speed. What it
 * writes is an ordinary frame, in one fixed layout, so either end may also use the codec. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define CHANNEL_DATA_HEAD_BYTES 48 /* The data follows. */

void channel_data_write_head(char head[CHANNEL_DATA_HEAD_BYTES], int64_t route, size_t len);
/* The length of the data, if the bytes begin with a whole frame in that layout. Otherwise 0. */
size_t channel_data_read_head(const char *bytes, size_t available, int64_t *route);
