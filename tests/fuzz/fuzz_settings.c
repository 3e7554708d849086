/* Any text, as the value of every setting, and split at line ends as a command line. */
#include <assert.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/settings/value.h"
#include "common/base/utf8.h"

static void read_as_values(const char *text) {
    struct settings settings = {0};
    for (size_t i = 0; i < settings_count; i++) {
        struct error err;
        if (setting_assign(&settings_table[i], &settings, text, &err) < 0)
            assert(err.kind == ERROR_INVALID && utf8_is_valid(err.message, strlen(err.message)));
    }
    settings_free(&settings);
    int64_t ms, again;
    char shown[32];
    if (duration_parse(text, &ms)) {
        duration_format(shown, ms);
        assert(duration_parse(shown, &again) && again == ms);
    }
}

static void read_as_arguments(char *text) {
    char *argv[32];
    int argc = 0;
    while (text && argc < (int)COUNT_OF(argv))
        argv[argc++] = strsep(&text, "\n");
    struct settings settings;
    struct command_line line = {.command = COMMAND_WORKER, .max_arguments = 2};
    if (settings_read(&settings, &line, argc, argv, &(struct error){0}) == 0)
        assert(settings.namespaces.count && settings.defaults.timeout_ms > 0 &&
               settings.defaults.timeout_ms <= settings.caps.timeout_ms);
    settings_free(&settings);
    command_line_free(&line);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_text char *text = memory_copy(data, size);
    read_as_values(text);
    if (!strstr(text, "-file")) /* It must not open files at random. */
        read_as_arguments(text);
    return 0;
}
