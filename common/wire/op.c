#include "common/wire/op.h"

#include <assert.h>

static const struct op_traits ops[OP_COUNT] = {
    [OP_EXECUTE] = {"execute", .runs_code = true, .changes_state = true, .in_history = true},
    [OP_INVOKE] = {"invoke", .runs_code = true, .changes_state = true, .in_history = true},
    [OP_COMMAND] = {"command", .runs_code = true, .changes_state = true, .in_history = true},
    [OP_INSTALL] = {"install", .changes_state = true, .in_history = true},
    [OP_WRITE_FILES] = {"write_files", .changes_state = true, .in_history = true},
    [OP_READ_FILE] = {"read_file", .needs_session = true, .in_history = true},
    [OP_LIST_FILES] = {"list_files", .needs_session = true, .in_history = true},
    [OP_DELETE_FILE] = {"delete_file", .needs_session = true, .changes_state = true, .in_history = true},
    [OP_HISTORY] = {"history", .needs_session = true},
    [OP_OPEN] = {"open", .needs_session = true},
    [OP_RESET] = {"reset", .needs_session = true, .changes_state = true, .discards = true},
    [OP_CLOSE] = {"close", .needs_session = true, .changes_state = true, .discards = true},
    [OP_FORK] = {"fork", .needs_session = true, .in_history = true, .saves = true},
    [OP_CANCEL] = {"cancel", .signal = true},
    [OP_TOOL_RESULT] = {"tool_result", .signal = true},
    [OP_SPAWN] = {"spawn", .needs_session = true, .changes_state = true, .in_history = true, .is_level_2 = true},
    [OP_PROCESS] = {"process", .concurrent = true, .needs_session = true, .is_level_2 = true},
    [OP_LIST_PROCESSES] = {"list_processes", .concurrent = true, .needs_session = true, .is_level_2 = true},
    [OP_UPDATE] = {"update", .concurrent = true, .needs_session = true, .is_level_2 = true, .never_creates = true},
    [OP_SUSPEND] = {"suspend", .needs_session = true, .is_level_2 = true, .saves = true, .never_creates = true},
    [OP_STAT_FILE] = {"stat_file", .needs_session = true, .in_history = true, .is_level_2 = true},
    [OP_MAKE_FOLDER] = {"make_folder", .needs_session = true, .changes_state = true, .in_history = true,
                        .is_level_2 = true},
    [OP_MOVE_FILE] = {"move_file", .needs_session = true, .changes_state = true, .in_history = true,
                      .is_level_2 = true},
    [OP_WATCH] = {"watch", .needs_session = true, .changes_state = true, .in_history = true, .is_level_2 = true},
    [OP_START_INTERPRETER] = {"start_interpreter", .needs_session = true, .changes_state = true, .in_history = true,
                              .is_level_2 = true},
    [OP_RESTART_INTERPRETER] = {"restart_interpreter", .needs_session = true, .changes_state = true, .in_history = true,
                                .is_level_2 = true},
    [OP_STOP_INTERPRETER] = {"stop_interpreter", .needs_session = true, .changes_state = true, .in_history = true,
                             .is_level_2 = true},
    [OP_LIST_INTERPRETERS] = {"list_interpreters", .needs_session = true, .is_level_2 = true},
};

const struct op_traits *op_traits(enum op op) {
    assert(op < OP_COUNT && ops[op].name);
    return &ops[op];
}

const char *op_name(enum op op) {
    return op_traits(op)->name;
}

bool op_read(const json_t *body, enum op *op) {
    for (enum op each = 0; each < OP_COUNT; each++) {
        if (value_has_text(body, "op", ops[each].name)) {
            *op = each;
            return true;
        }
    }
    return false;
}

bool op_is_concurrent(const json_t *body) {
    enum op op;
    return op_read(body, &op) && (ops[op].concurrent || value_get_flag(body, "concurrent"));
}

bool op_is_for_control(const json_t *body) {
    enum op op;
    return op_read(body, &op) && (ops[op].signal || op_is_concurrent(body));
}
