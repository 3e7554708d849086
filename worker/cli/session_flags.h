/* The flags that `run` and `shell` share: which session, what kind of sandbox, and how a program starts in it. They go
 * in the job, so they apply on a fleet as on the embedded stack. */
#pragma once

#include "common/base/settings.h"
#include "common/base/value.h"

struct session_flags {
    char *session, *user, *workdir, *cwd, *run_as;
    struct text_list env, hosts;
    bool writable;
};

#define SESSION_FLAG_AT(offset, field) ((offset) + offsetof(struct session_flags, field))

/* Their rows, for a command's own flags. `offset` is that of the struct among the command's values. */
// clang-format off
#define SESSION_FLAGS(offset)                                                                                          \
    {"session", SETTING_TEXT, SESSION_FLAG_AT(offset, session), .operand = "NAME",                                     \
     .help = "Run in this session, which keeps variables and files. Needs --brokers"},                                 \
    {"user", SETTING_TEXT, SESSION_FLAG_AT(offset, user), .operand = "NAME",                                           \
     .help = "The user to whom the session belongs"},                                                                  \
    {"writable", SETTING_FLAG, SESSION_FLAG_AT(offset, writable),                                                      \
     .help = "Ask for a writable sandbox, with the image's own user"},                                                 \
    {"workdir", SETTING_TEXT, SESSION_FLAG_AT(offset, workdir), .operand = "DIR",                                      \
     .help = "Where the session's jobs start"},                                                                        \
    {"hosts", SETTING_LIST, SESSION_FLAG_AT(offset, hosts), .operand = "HOST,...",                                     \
     .help = "What the code may reach: NAME, *.SUFFIX or NAME:PORT"},                                                  \
    {"env", SETTING_TEXTS, SESSION_FLAG_AT(offset, env), .letter = 'e', .operand = "NAME=VALUE",                       \
     .help = "A variable for this job; may be repeated", .secret = true},                                              \
    {"cwd", SETTING_TEXT, SESSION_FLAG_AT(offset, cwd), .operand = "DIR",                                              \
     .help = "The folder in which a program runs"},                                                                    \
    {"run-as", SETTING_TEXT, SESSION_FLAG_AT(offset, run_as), .operand = "USER",                                       \
     .help = "The user of the image as whom a program runs, in a writable sandbox"}
// clang-format on

int session_flags_apply(const struct session_flags *flags, json_t *job, struct error *err);
/* The embedded stack is the user's own, so it allows the hosts that the user names, unless --allowed-hosts is set. */
void session_flags_allow_hosts(const struct session_flags *flags, struct settings *settings);

/* Each sets a field from the command line, unless there is nothing to set. ERROR_INVALID if it is not UTF-8. */
int flag_set_text(json_t *map, const char *field, const char *text, struct error *err);
int flag_set_list(json_t *map, const char *field, const struct text_list *list, struct error *err);
