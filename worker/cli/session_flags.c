#include "worker/cli/session_flags.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"

static int check_text(const char *field, const char *text, struct error *err) {
    return utf8_is_valid(text, strlen(text)) ? 0 : error_set(err, ERROR_INVALID, "the %s is not UTF-8", field);
}

int flag_set_text(json_t *map, const char *field, const char *text, struct error *err) {
    if (text && check_text(field, text, err) < 0)
        return -1;
    return text ? json_object_set_new(map, field, json_string(text)) : 0;
}

int flag_set_list(json_t *map, const char *field, const struct text_list *list, struct error *err) {
    for (size_t i = 0; i < list->count; i++)
        if (check_text(field, list->items[i], err) < 0)
            return -1;
    return list->count ? json_object_set_new(map, field, text_list_value(list)) : 0;
}

static int add_variable(json_t *env, const char *pair, struct error *err) {
    const char *equals = strchr(pair, '=');
    if (!equals)
        return error_set(err, ERROR_INVALID, "--env: expected NAME=VALUE");
    if (check_text("value of --env", pair, err) < 0)
        return -1;
    scoped_text char *name = memory_copy(pair, (size_t)(equals - pair));
    return json_object_set_new(env, name, json_string(equals + 1));
}

int session_flags_apply(const struct session_flags *flags, json_t *job, struct error *err) {
    scoped_json json_t *sandbox = value_pack("{so*}", "writable", flags->writable ? json_true() : NULL);
    scoped_json json_t *env = must(json_object());
    for (size_t i = 0; i < flags->env.count; i++)
        if (add_variable(env, flags->env.items[i], err) < 0)
            return -1;
    if (flag_set_text(job, "session", flags->session, err) < 0 || flag_set_text(job, "user", flags->user, err) < 0 ||
        flag_set_text(job, "cwd", flags->cwd, err) < 0 || flag_set_text(job, "run_as", flags->run_as, err) < 0 ||
        flag_set_text(sandbox, "workdir", flags->workdir, err) < 0 ||
        flag_set_list(sandbox, "hosts", &flags->hosts, err) < 0)
        return -1;
    if (json_object_size(sandbox))
        json_object_set(job, "sandbox", sandbox);
    if (json_object_size(env))
        json_object_set(job, "env", env);
    return 0;
}

void session_flags_allow_hosts(const struct session_flags *flags, struct settings *settings) {
    if (settings->brokers || settings->allowed_hosts_stated)
        return;
    for (size_t i = 0; i < flags->hosts.count; i++)
        text_list_add(&settings->allowed_hosts, flags->hosts.items[i], strlen(flags->hosts.items[i]));
}
