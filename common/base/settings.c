#include "common/base/settings.h"

#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>

#include "common/base/environment.h"
#include "common/base/host.h"
#include "common/base/memory.h"
#include "common/base/settings/value.h"

#define AT(field) offsetof(struct settings, field)
#define OPTIONS_FILE_MAX_BYTES (256 * KIB)

/* The parser's state for one setting: its row, where its value goes, and what the user gave for it. */
struct entry {
    const struct setting *row;
    void *values;
    bool own, taken;
    struct text_list flags;             /* The values given by flags. */
    char origin[SETTING_VARIABLE_SIZE]; /* The flag or variable that set it; empty if none did. */
};

struct parser {
    struct settings *settings;
    struct command_line *line;
    struct entry *entries; /* The command's own first, so that they hide the table's. */
    size_t count;
    struct error *err;
};

static struct entry *find_flag(const struct parser *parser, const char *name, size_t len, char letter) {
    for (size_t i = 0; i < parser->count; i++) {
        const struct setting *row = parser->entries[i].row;
        if (letter ? row->letter == letter : strlen(row->flag) == len && memcmp(row->flag, name, len) == 0)
            return &parser->entries[i];
    }
    return NULL;
}

/* Reads the flag at args[0]. Returns how many more arguments it used, or -1. */
static int read_flag(struct parser *parser, char *const *args, bool more) {
    const char *flag = args[0];
    bool long_form = flag[1] == '-';
    size_t len = long_form ? strcspn(flag, "=") : 2;
    struct entry *entry = find_flag(parser, flag + 2, len - 2, (char)(long_form ? '\0' : flag[1]));
    if (!entry)
        return error_set(parser->err, ERROR_INVALID, "unknown flag %.*s; see --help", (int)len, flag);
    if (!entry->taken)
        return error_set(parser->err, ERROR_INVALID, "%.*s does not apply to this command", (int)len, flag);
    (void)snprintf(entry->origin, sizeof entry->origin, "%.*s", (int)len, flag);

    const char *value = flag[len] ? flag + len + long_form : NULL;
    bool is_switch = entry->row->kind == SETTING_FLAG;
    bool uses_next = !value && more && (!is_switch || !strcmp(args[1], "true") || !strcmp(args[1], "false"));
    if (uses_next)
        value = args[1];
    else if (!value && is_switch)
        value = "true";
    /* A command's own text may be anything: `-c ''` is an empty program. */
    if (!value || (!entry->own && (!*value || (uses_next && strncmp(value, "--", 2) == 0))))
        return error_set(parser->err, ERROR_INVALID, "%s needs a value", entry->origin);
    text_list_add(&entry->flags, value, strlen(value));
    return uses_next;
}

static int read_arguments(struct parser *parser, int argc, char *const *argv) {
    struct command_line *line = parser->line;
    bool flags = true;
    for (int i = 0; i < argc; i++) {
        if (!flags || argv[i][0] != '-' || !argv[i][1]) {
            if (line->arguments.count == line->max_arguments) /* Not quoted: it may be a stray secret. */
                return error_set(parser->err, ERROR_INVALID, "argument %d is one too many; see --help", i + 1);
            text_list_add(&line->arguments, argv[i], strlen(argv[i]));
        } else if (strcmp(argv[i], "--") == 0) {
            flags = false;
        } else if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            return SETTINGS_HELP;
        } else {
            int used = read_flag(parser, argv + i, i + 1 < argc);
            if (used < 0)
                return -1;
            i += used;
        }
    }
    return 0;
}

static int assign_kilobytes(const struct entry *entry, const char *text, struct error *err) {
    double kb;
    const char *rest = setting_read_number(text, &kb);
    if (!rest || *rest || kb < entry->row->least * 1024)
        return error_set(err, ERROR_INVALID, "expected at least %.0f kilobytes, not \"%.80s\"",
                         entry->row->least * 1024, text);
    scoped_text char *mb = text_format("%" PRId64, ((int64_t)kb + 1023) / 1024);
    return setting_assign(entry->row, entry->values, mb, err);
}

/* 1 if a variable set it, 0 if none is set, or -1. */
static int apply_variable(struct entry *entry, struct error *err) {
    const struct setting *row = entry->row;
    char own_name[SETTING_VARIABLE_SIZE];
    setting_variable(row, own_name);
    const char *name = !entry->own && env_get(own_name) ? own_name : row->alias;
    const char *text = entry->taken && name ? env_get(name) : NULL;
    if (!text)
        return 0;
    int status;
    if (row->kind == SETTING_PAIRS)
        status = setting_add_pairs((void *)((char *)entry->values + row->at), text, ";\n", err);
    else if (name == row->alias && row->alias_in_kb)
        status = assign_kilobytes(entry, text, err);
    else
        status = setting_assign(row, entry->values, text, err);
    if (!*entry->origin)
        (void)snprintf(entry->origin, sizeof entry->origin, "%s", name);
    return status < 0 ? error_wrap(err, "%s", name) : 1;
}

static int add_options_file(struct text_list *options, const char *path, struct error *err) {
    FILE *file = fopen(path, "re");
    if (!file)
        return error_errno(err, "open %s", path);
    scoped_text char *text = memory_zeroed(OPTIONS_FILE_MAX_BYTES + 2);
    size_t len = fread(text, 1, OPTIONS_FILE_MAX_BYTES + 1, file);
    int status = ferror(file) ? error_errno(err, "read %s", path) : 0;
    (void)fclose(file);
    if (status < 0)
        return -1;
    if (len > OPTIONS_FILE_MAX_BYTES || strlen(text) != len)
        return error_set(err, ERROR_INVALID, "%s is not text of at most %zu bytes", path, OPTIONS_FILE_MAX_BYTES);
    return setting_add_pairs(options, text + (strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0), "\n", err);
}

static int apply_flags(const struct entry *entry, struct error *err) {
    for (size_t i = 0; i < entry->flags.count; i++)
        if (setting_assign(entry->row, entry->values, entry->flags.items[i], err) < 0)
            return error_wrap(err, "%s", entry->origin);
    return 0;
}

static const struct entry *entry_at(const struct parser *parser, size_t at) {
    const struct entry *entry = parser->entries;
    while (entry->own || entry->row->at != at)
        entry++;
    return entry;
}

static int apply_values(struct parser *parser) {
    const struct entry *options = entry_at(parser, AT(kafka_options));
    for (struct entry *entry = parser->entries; entry < parser->entries + parser->count; entry++) {
        /* Kafka's properties add up, so that one -X does not drop the credentials in a variable. */
        int found = entry->flags.count && entry != options ? 1 : apply_variable(entry, parser->err);
        if (found < 0 || (entry != options && apply_flags(entry, parser->err) < 0))
            return -1;
        if (!found && entry->row->initial &&
            setting_assign(entry->row, entry->values, entry->row->initial, parser->err) < 0)
            return error_wrap(parser->err, "the default of --%s", entry->row->flag);
    }
    const char *path = parser->settings->kafka_options_file;
    if (path && add_options_file(&parser->settings->kafka_options, path, parser->err) < 0)
        return error_wrap(parser->err, "%s", entry_at(parser, AT(kafka_options_file))->origin);
    return apply_flags(options, parser->err);
}

static double number_in(const struct entry *entry) {
    const void *field = (const char *)entry->values + entry->row->at;
    if (entry->row->kind == SETTING_FLAG)
        return *(const bool *)field;
    return entry->row->kind == SETTING_REAL ? *(const double *)field : (double)*(const int64_t *)field;
}

static void copy_number(const struct entry *to, const struct entry *from) {
    size_t size = to->row->kind == SETTING_FLAG ? sizeof(bool) : sizeof(int64_t);
    memcpy((char *)to->values + to->row->at, (const char *)from->values + from->row->at, size);
}

/* Where one setting is above the setting that bounds it, the one that the user did not set is changed to match. */
static int reconcile_bounds(const struct parser *parser) {
    static const size_t pairs[][2] = {
        {AT(defaults.timeout_ms), AT(caps.timeout_ms)},
        {AT(defaults.memory_mb), AT(caps.memory_mb)},
        {AT(defaults.cpus), AT(caps.cpus)},
        {AT(defaults.disk_mb), AT(caps.disk_mb)},
        {AT(defaults.max_processes), AT(caps.max_processes)},
        {AT(defaults.idle_timeout_ms), AT(caps.idle_timeout_ms)},
        {AT(defaults.network), AT(caps.network)},
        {AT(defaults.writable), AT(caps.writable)},
        {AT(defaults.subprocesses), AT(caps.subprocesses)},
        {AT(result_ttl_ms), AT(artifact_ttl_ms)},
        {AT(pool_size), AT(max_sandboxes)},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        const struct entry *low = entry_at(parser, pairs[i][0]), *high = entry_at(parser, pairs[i][1]);
        if (number_in(low) <= number_in(high))
            continue;
        if (*low->origin && *high->origin)
            return error_set(parser->err, ERROR_INVALID, "%s is more than %s allows", low->origin, high->origin);
        if (*high->origin)
            copy_number(low, high);
        else
            copy_number(high, low);
    }
    return 0;
}

static int reconcile_hosts(const struct parser *parser) {
    struct settings *settings = parser->settings;
    const char *origin = entry_at(parser, AT(hosts))->origin, *bound = entry_at(parser, AT(allowed_hosts))->origin;
    if (settings->hosts.count && settings->defaults.network)
        return error_set(parser->err, ERROR_INVALID, "%s must not come with %s, which reaches any host", origin,
                         entry_at(parser, AT(defaults.network))->origin);
    if (settings->hosts.count > HOSTS_MAX_COUNT)
        return error_set(parser->err, ERROR_INVALID, "%s: expected at most %d hosts", origin, HOSTS_MAX_COUNT);
    for (size_t i = 0; i < settings->hosts.count; i++) {
        const char *text = settings->hosts.items[i];
        struct host host;
        if (!settings->allowed_hosts_stated)
            text_list_add(&settings->allowed_hosts, text, strlen(text));
        if (!host_parse_pattern(&host, text, strlen(text)) || !hosts_cover(&settings->allowed_hosts, &host))
            return error_set(parser->err, ERROR_INVALID, "%s: %s is more than %s allows", origin, text, bound);
    }
    return 0;
}

static int check_together(const struct parser *parser) {
    struct settings *settings = parser->settings;
    const char *origin = entry_at(parser, AT(namespaces))->origin;
    if (!settings->namespaces.count)
        return error_set(parser->err, ERROR_INVALID, "%s names no namespace", origin);
    if (settings->namespaces.count > 1 && !(parser->line->command & (COMMAND_WORKER | COMMAND_DOCTOR)))
        return error_set(parser->err, ERROR_INVALID, "%s: this command takes one namespace", origin);
    if (!settings->replication)
        return error_set(parser->err, ERROR_INVALID, "%s: expected -1 or at least 1",
                         entry_at(parser, AT(replication))->origin);
    settings->backend_stated = *entry_at(parser, AT(backend))->origin;
    settings->writable_cap_stated = *entry_at(parser, AT(caps.writable))->origin;
    settings->allowed_hosts_stated = *entry_at(parser, AT(allowed_hosts))->origin;
    settings->headroom_stated = *entry_at(parser, AT(memory_headroom_mb))->origin;
    settings->image_stated = *entry_at(parser, AT(image))->origin;
    settings->log_level_stated = *entry_at(parser, AT(log_level))->origin;
    for (const struct entry *entry = parser->entries; entry < parser->entries + parser->count; entry++)
        if (!entry->own && entry->flags.count && entry->row->commands == COMMANDS_WORKING)
            settings->worker_flag = entry->row->flag;
    return reconcile_bounds(parser) < 0 ? -1 : reconcile_hosts(parser);
}

/* The XDG specification has a relative path ignored. */
static const char *directory_in(const char *variable) {
    const char *path = env_get(variable);
    return path && *path == '/' ? path : NULL;
}

char *settings_cache_path(const char *name) {
    const char *cache = directory_in("XDG_CACHE_HOME"), *home = directory_in("HOME");
    if (cache)
        return text_format("%s/sandfleet/%s", cache, name);
    const struct passwd *user = home ? NULL : getpwuid(geteuid());
    if (home || user)
        return text_format("%s/.cache/sandfleet/%s", home ? home : user->pw_dir, name);
    return text_format("/var/tmp/sandfleet-%u/%s", geteuid(), name);
}

static void fill_directories(struct settings *settings) {
    const char *runtime = directory_in("XDG_RUNTIME_DIR");
    if (!settings->store)
        settings->store = settings_cache_path("store");
    if (!settings->package_cache)
        settings->package_cache = settings_cache_path("packages");
    if (!settings->run_dir)
        settings->run_dir =
            runtime ? text_format("%s/sandfleet", runtime) : text_format("/tmp/sandfleet-%u", geteuid());
}

int settings_read(struct settings *settings, struct command_line *line, int argc, char *const *argv,
                  struct error *err) {
    *settings = (struct settings){0};
    size_t count = line->own_count + settings_count;
    struct parser parser = {settings, line, memory_zeroed(count * sizeof(struct entry)), count, err};
    for (size_t i = 0; i < count; i++) {
        struct entry *entry = &parser.entries[i];
        entry->own = i < line->own_count;
        entry->row = entry->own ? &line->own[i] : &settings_table[i - line->own_count];
        entry->values = entry->own ? line->own_values : settings;
        entry->taken = entry->own || (entry->row->commands & line->command);
    }
    int status = read_arguments(&parser, argc, argv);
    if (status == 0 && (apply_values(&parser) < 0 || check_together(&parser) < 0))
        status = -1;
    fill_directories(settings);
    for (size_t i = 0; i < count; i++)
        text_list_free(&parser.entries[i].flags);
    free(parser.entries);
    return status;
}

void settings_init(struct settings *settings) {
    struct command_line no_command = {0};
    struct error err;
    if (settings_read(settings, &no_command, 0, NULL, &err) < 0)
        abort(); /* The table contradicts itself. */
}

void settings_free(struct settings *settings) {
    for (size_t i = 0; i < settings_count; i++)
        setting_clear(&settings_table[i], settings);
}

void command_line_free(struct command_line *line) {
    for (size_t i = 0; i < line->own_count; i++)
        setting_clear(&line->own[i], line->own_values);
    text_list_free(&line->arguments);
}
