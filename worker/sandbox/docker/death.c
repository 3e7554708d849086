#include "worker/sandbox/docker/death.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/value.h"
#include "worker/sandbox/docker/wire.h"

#define EXIT_KILLED "137"

char *docker_death_path(const char *id) {
    long long until_ms = clock_wall_ms() + 1; /* Without `until`, the engine would wait for future events. */
    scoped_text char *path = text_format("/events?since=1&until=%lld.%03lld", until_ms / 1000, until_ms % 1000);
    return docker_filtered_path(path, value_pack("{s[s]s[sss]}", "container", id, "event", "oom", "kill", "die"));
}

bool docker_died_of_memory(const char *events, int64_t window_ms) {
    int64_t oom_ms = 0, died_ms = 0;
    for (size_t len; *events; events += len + (events[len] != '\0')) {
        len = strcspn(events, "\n");
        scoped_json json_t *event = json_loadb(events, len, 0, NULL);
        const json_t *attributes = value_get(value_get(event, "Actor"), "Attributes");
        int64_t at_ms = value_get_int(event, "timeNano", 0) / 1000000;
        if (value_has_text(event, "Action", "kill") && !died_ms) /* Someone asked the engine to end it. */
            return false;
        if (value_has_text(event, "Action", "oom"))
            oom_ms = at_ms;
        if (value_has_text(event, "Action", "die") && value_has_text(attributes, "exitCode", EXIT_KILLED))
            died_ms = at_ms;
    }
    return oom_ms > 0 && died_ms > 0 && died_ms - oom_ms <= window_ms;
}
