#include "worker/fleet/redis/scripts.h"

#include <string.h>

#include "common/base/embedded.h"
#include "common/base/memory.h"

EMBEDDED(lua_prelude);
EMBEDDED(lua_batch);
EMBEDDED(lua_routine);
EMBEDDED(lua_state);
EMBEDDED(lua_records);
EMBEDDED(lua_sessions);
EMBEDDED(lua_snapshots);
EMBEDDED(lua_eras);
EMBEDDED(lua_heartbeat);
EMBEDDED(lua_offer);
EMBEDDED(lua_finish);
EMBEDDED(lua_control);
EMBEDDED(lua_concurrent);
EMBEDDED(lua_admission);
EMBEDDED(lua_signals);
EMBEDDED(lua_progress);
EMBEDDED(lua_register);
EMBEDDED(lua_reap);
EMBEDDED(lua_sweep);
EMBEDDED(lua_drain);
EMBEDDED(lua_caps);
EMBEDDED(lua_place);
EMBEDDED(lua_suspend);
EMBEDDED(lua_survey);
EMBEDDED(lua_recover);
EMBEDDED(lua_forward);
EMBEDDED(lua_evict);
EMBEDDED(lua_deadlines);

static const char *const scripts[SCRIPT_COUNT] = {
    [SCRIPT_HEARTBEAT] = lua_heartbeat,   [SCRIPT_CONTROL] = lua_control,   [SCRIPT_SIGNALS] = lua_signals,
    [SCRIPT_PROGRESS] = lua_progress,     [SCRIPT_REGISTER] = lua_register, [SCRIPT_REAP] = lua_reap,
    [SCRIPT_SWEEP] = lua_sweep,           [SCRIPT_DRAIN] = lua_drain,       [SCRIPT_PLACE] = lua_place,
    [SCRIPT_SUSPEND] = lua_suspend,       [SCRIPT_SURVEY] = lua_survey,     [SCRIPT_RECOVER] = lua_recover,
    [SCRIPT_CONCURRENT] = lua_concurrent, [SCRIPT_FORWARD] = lua_forward,   [SCRIPT_EVICT] = lua_evict,
};

/* The shared files. Each may use only those that come after it here, and routine.lua only the last ROUTINE_SHARED. */
static const struct {
    const char *mention, *source;
} shared[] = {
    {"\n-- From deadlines.lua:", lua_deadlines}, {"\n-- From admission.lua:", lua_admission},
    {"\n-- From caps.lua:", lua_caps},           {"\n-- From sessions.lua:", lua_sessions},
    {"\n-- From snapshots.lua:", lua_snapshots}, {"\n-- From records.lua:", lua_records},
    {"\n-- From state.lua:", lua_state},         {"\n-- From eras.lua:", lua_eras},
    {"\n-- From prelude.lua:", lua_prelude},
};
#define ROUTINE_SHARED 2

/* Takes source, and puts in front of it the files from shared[from] to before shared[to] that it needs. */
static char *with_shared(char *source, size_t from, size_t to) {
    for (size_t i = from; i < to; i++) {
        if (!strstr(source, shared[i].mention))
            continue;
        scoped_text char *rest = source;
        source = text_format("%s%s", shared[i].source, rest);
    }
    return source;
}

char *script_source(enum script script) {
    size_t all = COUNT_OF(shared), lazy = all - ROUTINE_SHARED;
    if (!script_is_batched(script))
        return with_shared(text_format("%s", scripts[script]), 0, all);
    scoped_text char *rules = with_shared(
        text_format("local function offer()\n%send\nlocal function finish(ARGV)\n%send\n", lua_offer, lua_finish), 0,
        lazy);
    return with_shared(
        text_format("local function load_rules()\n%sreturn offer, finish\nend\n%s%s", rules, lua_routine, lua_batch),
        lazy, all);
}
