/* Any text, as an engine's events. Memory is blamed only if they tell of a kill for it and of a death, and a wider
 * window never takes the blame away. */
#include <assert.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/sandbox/docker/death.h"

#define REQUESTED_KILL "{\"Action\":\"kill\"}\n"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_text char *events = memory_copy(data, size);
    bool blamed = docker_died_of_memory(events, 1000);
    assert(!blamed || docker_died_of_memory(events, INT64_MAX));
    assert(!blamed || strchr(events, '\\') || (strstr(events, "\"oom\"") && strstr(events, "\"die\"")));

    /* A kill that someone asked for explains a later death, but not an earlier one. */
    scoped_text char *killed_first = text_format(REQUESTED_KILL "%s", events);
    scoped_text char *killed_last = text_format("%s\n" REQUESTED_KILL, events);
    assert(!docker_died_of_memory(killed_first, INT64_MAX));
    assert(docker_died_of_memory(killed_last, 1000) == blamed);
    return 0;
}
