#include "worker/guest/kernels/languages.h"

#include <fcntl.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/spawn.h"

const struct language languages[] = {
    /* -u also unbuffers C's stdio, which would otherwise hold an extension module's output until a later job. */
    {.name = "python", .extension = "py", .programs = {"python3", "python"}, .arguments = {"-u", "@/main.py"}},
    {.name = "bash", .extension = "sh", .programs = {"bash"}, .arguments = {"@/main.sh"}, .dialect = DIALECT_BASH},
    {.name = "javascript",
     .extension = "js",
     .programs = {"node", "nodejs"},
     .arguments = {"--expose-internals", "--no-warnings", "--no-force-async-hooks-checks", "@/main.js"},
     .rounds_integers = true,
     .least_processes = 12},
    {.name = "r",
     .extension = "R",
     .programs = {"Rscript"},
     .arguments = {"--vanilla", "@/main.R"},
     .dialect = DIALECT_R,
     .forks_to_start = true,
     .rounds_integers = true,
     .least_processes = 3},
    {0},
};
_Static_assert(COUNT_OF(languages) <= LANGUAGES_MAX, "raise LANGUAGES_MAX");

const struct language *language_find(const char *name) {
    const struct language *language = languages;
    while (language->name && strcmp(language->name, name) != 0)
        language++;
    return language->name ? language : NULL;
}

/* An intact file is left alone, so that a kernel can start again on a full disk. */
static int write_file(const char *folder, const struct driver_file *file, struct error *err) {
    size_t len = (size_t)(file->end - file->start);
    scoped_text char *path = text_format("%s/%s", folder, file->name);
    scoped_buffer struct buffer found = {0};
    scoped_fd int old = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (old >= 0 && io_read_at(old, 0, len + 1, &found) == 0 && found.len == len &&
        memcmp(found.data, file->start, len) == 0)
        return 0;
    tree_remove(AT_FDCWD, path);
    scoped_fd int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    return fd < 0 || io_write_all(fd, file->start, len) < 0 ? error_errno(err, "write %s", path) : 0;
}

static json_t *expanded(const char *text, const char *folder) {
    const char *at = strchr(text, '@');
    return must(at ? json_sprintf("%.*s%s%s", (int)(at - text), text, folder, at + 1) : json_string(text));
}

char *language_find_program(const struct language *language, struct error *err) {
    char *program = NULL;
    for (size_t i = 0; !program && i < COUNT_OF(language->programs) && language->programs[i]; i++)
        program = spawn_find(language->programs[i], NULL);
    if (!program)
        error_set(err, ERROR_GONE, "this image has no %s on its PATH", language->programs[0]);
    return program;
}

static char *driver_folder(const struct language *language, const struct sandbox *sandbox) {
    scoped_text char *name = text_format("drivers/%s", language->name);
    return sandbox_folder(sandbox, name);
}

int language_write_driver(const struct language *language, const struct sandbox *sandbox, struct error *err) {
    scoped_text char *folder = driver_folder(language, sandbox);
    for (const struct driver_file *file = driver_files; file->name; file++)
        if (strcmp(file->language, language->name) == 0 && write_file(folder, file, err) < 0)
            return -1;
    return 0;
}

int language_prepare(const struct language *language, const struct sandbox *sandbox, json_t **argv, json_t **env,
                     struct error *err) {
    scoped_text char *program = language_find_program(language, err);
    if (!program || language_write_driver(language, sandbox, err) < 0)
        return -1;
    scoped_text char *folder = driver_folder(language, sandbox);
    *argv = value_pack("[o]", value_text(program, strlen(program)));
    for (size_t i = 0; i < COUNT_OF(language->arguments) && language->arguments[i]; i++)
        json_array_append_new(*argv, expanded(language->arguments[i], folder));
    *env = value_pack("{ss}", "SANDFLEET_DRIVERS", folder);
    return 0;
}
