#include "worker/cli/commands/shell/keyboard.h"

#include <sys/ioctl.h>
#include <sys/param.h>

#include "common/base/memory.h"

#define CELLS_MAX 10000 /* The protocol's limit on rows and on columns. */

json_t *keyboard_size(void) {
    struct winsize size = {0};
    ioctl(STDIN_FILENO, TIOCGWINSZ, &size); /* A serial line, or a new pseudo-terminal, has the size 0. */
    return value_pack("{sisi}", "rows", size.ws_row ? MIN(size.ws_row, CELLS_MAX) : 24, "columns",
                      size.ws_col ? MIN(size.ws_col, CELLS_MAX) : 80);
}

static void on_fatal_signal(int number) {
    uv_tty_reset_mode(); // NOLINT(bugprone-signal-handler,cert-sig30-c): libuv makes it safe here.
    (void)raise(number);
}

static void restore_on_fatal_signals(void) {
    static const int harmless[] = {SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    sigset_t fatal;
    sigfillset(&fatal);
    for (size_t i = 0; i < COUNT_OF(harmless); i++)
        sigdelset(&fatal, harmless[i]);
    struct sigaction action = {.sa_handler = on_fatal_signal, .sa_flags = (int)(SA_RESETHAND | SA_NODEFER)}, old;
    for (int number = 1; number < NSIG; number++)
        if (sigismember(&fatal, number) == 1 && sigaction(number, NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            sigaction(number, &action, NULL);
}

/* As in ssh, ~ is special at the start of a line: ~. disconnects, and ~~ types one ~. Returns false to disconnect. */
static bool translate(struct keyboard *keyboard, char key, struct buffer *typed) {
    bool after_tilde = keyboard->after_tilde;
    if (after_tilde && key == '.')
        return false;
    if (after_tilde && key != '~')
        buffer_append(typed, "~", 1);
    keyboard->after_tilde = key == '~' && !keyboard->in_line;
    keyboard->in_line = key != '\r' && key != '\n';
    if (!keyboard->after_tilde)
        buffer_append(typed, &key, 1);
    return true;
}

static void lend_piece(uv_handle_t *tty, size_t suggested, uv_buf_t *room) {
    struct keyboard *keyboard = tty->data;
    *room = uv_buf_init(keyboard->piece, sizeof keyboard->piece);
}

static void on_read(uv_stream_t *tty, ssize_t len, const uv_buf_t *room) {
    struct keyboard *keyboard = tty->data;
    scoped_buffer struct buffer typed = {0};
    bool stays = len >= 0;
    for (ssize_t i = 0; stays && i < len; i++)
        stays = translate(keyboard, room->base[i], &typed);
    if (typed.len)
        keyboard->hooks->typed(keyboard->arg, typed.data, typed.len);
    if (!stays)
        keyboard->hooks->left(keyboard->arg);
}

static void on_signal(uv_signal_t *handle, int number) {
    struct keyboard *keyboard = handle->data;
    (number == SIGWINCH ? keyboard->hooks->resized : keyboard->hooks->left)(keyboard->arg);
}

int keyboard_open(struct keyboard *keyboard, uv_loop_t *loop, const struct keyboard_hooks *hooks, void *arg,
                  struct error *err) {
    int code = uv_tty_init(loop, &keyboard->tty, STDIN_FILENO, true);
    if (code < 0)
        return error_set(err, ERROR_SYSTEM, "open the terminal: %s", uv_strerror(code));
    keyboard->hooks = hooks;
    keyboard->arg = arg;
    keyboard->is_open = true;
    uv_signal_init(loop, &keyboard->resize);
    uv_signal_init(loop, &keyboard->hang_up);
    keyboard->tty.data = keyboard->resize.data = keyboard->hang_up.data = keyboard;
    uv_signal_start(&keyboard->resize, on_signal, SIGWINCH);
    uv_signal_start(&keyboard->hang_up, on_signal, SIGHUP);
    restore_on_fatal_signals();
    if ((code = uv_tty_set_mode(&keyboard->tty, UV_TTY_MODE_IO)) < 0) {
        keyboard_close(keyboard);
        return error_set(err, ERROR_SYSTEM, "put the terminal in raw mode: %s", uv_strerror(code));
    }
    keyboard_pause(keyboard, false);
    return 0;
}

void keyboard_pause(struct keyboard *keyboard, bool paused) {
    if (keyboard->is_open && paused)
        uv_read_stop((uv_stream_t *)&keyboard->tty);
    else if (keyboard->is_open)
        uv_read_start((uv_stream_t *)&keyboard->tty, lend_piece, on_read);
}

void keyboard_close(struct keyboard *keyboard) {
    if (!keyboard->is_open)
        return;
    keyboard->is_open = false;
    uv_tty_set_mode(&keyboard->tty, UV_TTY_MODE_NORMAL);
    uv_close((uv_handle_t *)&keyboard->tty, NULL);
    uv_close((uv_handle_t *)&keyboard->resize, NULL);
    uv_close((uv_handle_t *)&keyboard->hang_up, NULL);
}
