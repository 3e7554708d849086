#include "common/wire/channel_data.h"

#include <endian.h>
#include <string.h>

#define LAYOUT "LLLL\203\244type\254channel_data\245route\323RRRRRRRR\244data\306LLLL"
#define ROUTE_AT 30
#define LENGTH_AT (CHANNEL_DATA_HEAD_BYTES - sizeof(uint32_t))

_Static_assert(sizeof LAYOUT - 1 == CHANNEL_DATA_HEAD_BYTES, "the layout must fill the head");

void channel_data_write_head(char head[CHANNEL_DATA_HEAD_BYTES], int64_t route, size_t len) {
    static const char layout[] = LAYOUT;
    uint32_t frame_len = htobe32((uint32_t)(len + LENGTH_AT)), data_len = htobe32((uint32_t)len);
    uint64_t number = htobe64((uint64_t)route);
    memcpy(head, layout, CHANNEL_DATA_HEAD_BYTES);
    memcpy(head, &frame_len, sizeof frame_len);
    memcpy(head + ROUTE_AT, &number, sizeof number);
    memcpy(head + LENGTH_AT, &data_len, sizeof data_len);
}

size_t channel_data_read_head(const char *bytes, size_t available, int64_t *route) {
    char expected[CHANNEL_DATA_HEAD_BYTES];
    uint32_t data_len;
    uint64_t number;
    if (available < sizeof expected)
        return 0;
    memcpy(&number, bytes + ROUTE_AT, sizeof number);
    memcpy(&data_len, bytes + LENGTH_AT, sizeof data_len);
    size_t len = be32toh(data_len);
    *route = (int64_t)be64toh(number);
    channel_data_write_head(expected, *route, len);
    return len <= available - sizeof expected && memcmp(bytes, expected, sizeof expected) == 0 ? len : 0;
}
