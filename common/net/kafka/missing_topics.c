#include "common/net/kafka/missing_topics.h"

#include <string.h>
#include <sys/param.h>
#include <uthash.h>

#include "common/base/memory.h"

/* The table is in the order of last_denied_at_ms. */
struct missing_topic {
    char *name;
    int64_t denied_for_ms, last_denied_at_ms;
    UT_hash_handle hh;
};

static struct missing_topic *find(const struct missing_topics *missing, const char *name) {
    struct missing_topic *topic;
    HASH_FIND_STR(missing->table, name, topic);
    return topic;
}

static void forget(struct missing_topics *missing, struct missing_topic *topic) {
    HASH_DEL(missing->table, topic); // NOLINT(clang-analyzer-unix.Malloc): the first entry has no predecessor.
    free(topic->name);
    free(topic);
}

enum topic_verdict missing_topics_denied(struct missing_topics *missing, const char *name, int64_t now_ms) {
    while (missing->table && now_ms - missing->table->last_denied_at_ms > MISSING_TOPIC_FORGET_MS)
        forget(missing, missing->table);
    struct missing_topic *topic = find(missing, name);
    bool first = !topic;
    if (first && HASH_COUNT(missing->table) == MISSING_TOPICS_MAX)
        return TOPIC_MISSING;
    if (first) {
        topic = memory_zeroed(sizeof *topic);
        topic->name = text_copy(name);
    } else {
        topic->denied_for_ms += MIN(now_ms - topic->last_denied_at_ms, MISSING_TOPIC_STEP_MS);
        HASH_DEL(missing->table, topic);
    }
    topic->last_denied_at_ms = now_ms;
    HASH_ADD_KEYPTR(hh, missing->table, topic->name, strlen(topic->name), topic);
    return first ? TOPIC_FIRST_DENIED : topic->denied_for_ms < missing->grace_ms ? TOPIC_STILL_DENIED : TOPIC_MISSING;
}

void missing_topics_found(struct missing_topics *missing, const char *name) {
    struct missing_topic *topic = find(missing, name);
    if (topic)
        forget(missing, topic);
}

bool missing_topics_has(const struct missing_topics *missing, const char *name) {
    return find(missing, name) != NULL;
}

void missing_topics_free(struct missing_topics *missing) {
    while (missing->table)
        forget(missing, missing->table);
}
