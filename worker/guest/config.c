#include "worker/guest/config.h"

#include <errno.h>
#include <sodium.h>
#include <stddef.h>
#include <string.h>

#include "common/base/memory.h"

#define SOCKET_NAME_MAX_BYTES 100
#define FIELD(name) offsetof(struct config, name)

static const struct option {
    const char *flag;
    enum { TEXT, NUMBER, SWITCH } kind;
    size_t at;
} options[] = {
    {"--socket", TEXT, FIELD(socket)},
    {"--workspace", TEXT, FIELD(workspace)},
    {"--state", TEXT, FIELD(state)},
    {"--user", TEXT, FIELD(user)},
    {"--listen-fd", NUMBER, FIELD(listen_fd)},
    {"--inbox-fd", NUMBER, FIELD(inbox_fd)},
    {"--oom-fd", NUMBER, FIELD(oom_fd)},
    {"--attach-uid", NUMBER, FIELD(attach_uid)},
    {"--hello-ms", NUMBER, FIELD(hello_ms)},
    {"--wait-ms", NUMBER, FIELD(wait_ms)},
    {"--rlimits", SWITCH, FIELD(rlimits)},
    {"--bwrap", SWITCH, FIELD(bwrap)},
    {"--own-tmp", SWITCH, FIELD(own_tmp)},
    {"--memory-mb", NUMBER, FIELD(memory_mb)},
    {"--cpus", NUMBER, FIELD(cpus)},
    {"--max-processes", NUMBER, FIELD(max_processes)},
    {"--gvisor", SWITCH, FIELD(gvisor)},
    {"--kernel-fd", NUMBER, FIELD(kernel_fd)},
    {"--writable", SWITCH, FIELD(writable)},
    {"--no-redirect-dir", SWITCH, FIELD(no_redirect_dir)},
    {"--home", TEXT, FIELD(home)},
    {"--alias", TEXT, FIELD(alias)},
    {"--image-id", TEXT, FIELD(image_id)},
    {"--listener-from", TEXT, FIELD(listener_from)},
    {"--tcp-address", TEXT, FIELD(tcp_address)},
    {"--tcp-port", NUMBER, FIELD(tcp_port)},
    {"--volumes", TEXT, FIELD(volumes)},
    {"--unset", TEXT, FIELD(unset)},
    {"--defaults-from", TEXT, FIELD(defaults_from)},
    {"--announce-stop", SWITCH, FIELD(announce_stop)},
    {"--to", TEXT, FIELD(to)},
    {"--folders", TEXT, FIELD(folders)},
};

static bool read_number(const char *text, int64_t *number) {
    char *end;
    errno = 0;
    *number = strtoll(text, &end, 10);
    return !errno && end != text && !*end && *number >= 0 && *number <= UINT32_MAX;
}

int config_set_keys(struct config *config, const char *hex, struct error *err) {
    size_t len = 0;
    int parsed = sodium_hex2bin((uint8_t *)&config->keys, sizeof config->keys, hex, strlen(hex), NULL, &len, NULL);
    config->has_keys = true;
    if (parsed < 0 || len != sizeof config->keys)
        return error_set(err, ERROR_INVALID, SECURE_KEYS_VARIABLE " must be %zu hexadecimal digits",
                         2 * sizeof config->keys);
    return 0;
}

static int take_keys(struct config *config, struct error *err) {
    char *text = getenv(SECURE_KEYS_VARIABLE);
    if (!text || !*text)
        return 0;
    int outcome = config_set_keys(config, text, err);
    unsetenv(SECURE_KEYS_VARIABLE);
    sodium_memzero(text, strlen(text));
    return outcome;
}

static void unset_variables(const char *prefixes) {
    scoped_text char *list = text_copy(prefixes ? prefixes : "");
    for (char *rest, *prefix = strtok_r(list, ",", &rest); prefix; prefix = strtok_r(NULL, ",", &rest)) {
        char **kept = environ;
        for (char **variable = environ; *variable; variable++)
            if (strncmp(*variable, prefix, strlen(prefix)) != 0)
                *kept++ = *variable;
        *kept = NULL;
    }
}

static int read_mode(struct config *config, const char *word, struct error *err) {
    static const char *const modes[] = {[MODE_SERVE] = "serve",
                                        [MODE_ATTACH] = "attach",
                                        [MODE_TEMPLATE] = "template",
                                        [MODE_STAGE] = "stage",
                                        [MODE_DESCRIBE] = "describe"};
    for (config->mode = 0; config->mode < COUNT_OF(modes); config->mode++)
        if (strcmp(word, modes[config->mode]) == 0)
            return 0;
    return error_set(err, ERROR_INVALID, "the first argument must be serve, attach, template, stage or describe");
}

int config_read(struct config *config, int argc, char **argv, struct error *err) {
    *config = (struct config){.workspace = "/workspace",
                              .listen_fd = -1,
                              .inbox_fd = -1,
                              .oom_fd = -1,
                              .kernel_fd = -1,
                              .hello_ms = 60000,
                              .wait_ms = 5000};
    if (read_mode(config, argc > 1 ? argv[1] : "", err) < 0)
        return -1;
    for (int i = 2; i < argc; i++) {
        const struct option *option = options;
        while (option < options + COUNT_OF(options) && strcmp(option->flag, argv[i]) != 0)
            option++;
        if (option == options + COUNT_OF(options))
            return error_set(err, ERROR_INVALID, "unknown option %s", argv[i]);
        void *field = (char *)config + option->at;
        if (option->kind == SWITCH)
            *(bool *)field = true;
        else if (++i == argc)
            return error_set(err, ERROR_INVALID, "%s needs a value", option->flag);
        else if (option->kind == TEXT)
            *(const char **)field = argv[i];
        else if (!read_number(argv[i], field))
            return error_set(err, ERROR_INVALID, "%s needs a whole number, not %s", option->flag, argv[i]);
    }
    if (config->mode == MODE_STAGE || config->mode == MODE_DESCRIBE)
        return config->to ? 0 : error_set(err, ERROR_INVALID, "give --to");
    int listeners =
        (config->socket != NULL) + (config->listen_fd >= 0) + (config->inbox_fd >= 0) + (config->tcp_address != NULL);
    if (config->mode != MODE_TEMPLATE && (listeners != 1 || (config->mode == MODE_ATTACH && !config->socket)))
        return error_set(err, ERROR_INVALID, "give --socket or, to serve, --listen-fd, --inbox-fd or --tcp-address");
    if (config->socket && strlen(config->socket) > SOCKET_NAME_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "--socket is over %d bytes", SOCKET_NAME_MAX_BYTES);
    if (!config->state)
        config->state = config->writable ? "/var/lib/sandfleet" : "/tmp/.sandfleet";
    if (config->writable && config->bwrap)
        return error_set(err, ERROR_INVALID, "--writable cannot go with --bwrap");
    if (config->workspace[0] != '/' || config->state[0] != '/' || (config->alias && config->alias[0] != '/'))
        return error_set(err, ERROR_INVALID, "--workspace, --state and --alias must be absolute");
    if (take_keys(config, err) < 0)
        return -1;
    unset_variables(config->unset);
    if (config->tcp_address && !config->has_keys)
        return error_set(err, ERROR_INVALID, "--tcp-address needs " SECURE_KEYS_VARIABLE);
    return 0;
}

socklen_t config_address(const struct config *config, struct sockaddr_un *address) {
    size_t len = strlen(config->socket);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, config->socket, len);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + len);
}
