/* Answers the three requests of Kafka's protocol that touch records: Produce, Fetch and ListOffsets. Any thread. */
#pragma once

#include "worker/cli/embedded/broker/logs.h"

struct request_kind {
    int16_t key, least_version, most_version;
};

extern const struct request_kind request_kinds[3];

enum request_outcome { REQUEST_ANSWERED, REQUEST_WANTS_NO_ANSWER, REQUEST_OF_ANOTHER_KIND, REQUEST_MALFORMED };

/* Appends the answer to `out`. Neither it nor the request has the length that precedes it on the wire. `reader` stands
 * for the connection. A fetch blocks until there are records, for at most max_wait_ms. */
enum request_outcome request_answer(struct logs *logs, const void *reader, const char *bytes, size_t len,
                                    int64_t max_wait_ms, struct buffer *out);
