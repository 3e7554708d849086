#include "worker/guest/kernels/pip.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/kernels/languages.h"

#define SETTINGS_MARK "@SETTINGS@"

static void write_stand_in(const struct sandbox *sandbox, const char *path) {
    scoped_fd int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0755);
    if (fd < 0)
        return;
    const struct driver_file *file = driver_files;
    while (strcmp(file->language, "pip") != 0)
        file++;
    const char *mark =
        must(memmem(file->start, (size_t)(file->end - file->start), SETTINGS_MARK, strlen(SETTINGS_MARK)));
    const char *rest = mark + strlen(SETTINGS_MARK);
    scoped_buffer struct buffer text = {0};
    buffer_printf(&text, "%.*s%s %s", (int)(mark - file->start), file->start, sandbox->install_socket,
                  value_get_flag(sandbox->options, "network") ? "online" : "offline");
    size_t index;
    const json_t *host;
    json_array_foreach (value_get(sandbox->options, "hosts"), index, host) /* None has a space or a quote. */
        buffer_printf(&text, " %s", value_is_text(host) ? json_string_value(host) : "");
    buffer_append(&text, rest, (size_t)(file->end - rest));
    if (io_write_all(fd, text.data, text.len) < 0)
        unlink(path);
}

void pip_offer(const struct sandbox *sandbox) {
    static const char *const commands[] = {"pip", "pip3"};
    if (sandbox->writable)
        return;
    scoped_text char *folder = sandbox_folder(sandbox, "bin"), *path = text_format("%s/pip.py", folder);
    write_stand_in(sandbox, path);
    for (size_t i = 0; i < COUNT_OF(commands); i++) { /* For an image that has no pip. */
        scoped_text char *link = text_format("%s/%s", folder, commands[i]);
        if (symlink("pip.py", link) < 0 && errno != EEXIST)
            return;
    }
}
