/* Any requests to the embedded stack's broker, each after its length: an answer repeats its request's id. */
#include <assert.h>
#include <string.h>

#include "worker/cli/embedded/broker/fields.h"
#include "worker/cli/embedded/broker/requests.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct logs *logs = logs_open();
    for (struct fields in = {.at = (const char *)data, .left = size}; in.left;) {
        struct fields request = fields_take_bytes(&in, 4);
        scoped_text char *copy = memory_copy(request.at, request.left); /* So that a read past its end is noticed. */
        scoped_buffer struct buffer answer = {0};
        enum request_outcome outcome = request_answer(logs, &in, copy, request.left, 0, &answer);
        assert(outcome != REQUEST_ANSWERED || memcmp(answer.data, copy + 4, 4) == 0);
        if (outcome == REQUEST_MALFORMED)
            logs_forget_reader(logs, &in);
    }
    logs_close(logs);
    return 0;
}
