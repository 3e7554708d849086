#include "worker/guest/programs/programs.h"

#include <errno.h>
#include <fcntl.h>
#include <pty.h>
#include <signal.h>
#include <string.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/utf8.h"
#include "worker/guest/io.h"
#include "worker/guest/process/headroom.h"
#include "worker/guest/process/platform.h"
#include "worker/guest/process/processes.h"

#define BUDGET_MAX_BYTES ((int64_t)32 << 20)
#define ARGV_KEPT_BYTES KIB
#define WORD_OVERHEAD_BYTES 8
#define LAST_READS 64 /* Enough to empty a pipe or a terminal, and a bound if its children go on writing. */
#define HOLD_BYTES ((int64_t)512 << 10)
#define GROUP_CHECK_MS 5
#define GROUP_WAIT_MS 5000

/* The memory for the output of all programs together. Their input has a separate budget of the same size. */
static int64_t budget_bytes(const struct programs *programs) {
    return MIN(BUDGET_MAX_BYTES, (sandbox_memory_mb(programs->sandbox) << 20) / 16);
}

struct program *programs_find(const struct programs *programs, const json_t *name) {
    struct program *program = programs->list;
    while (program && !json_equal(program->name, name))
        program = program->next;
    return program;
}

struct program *programs_find_pid(const struct programs *programs, int64_t pid) {
    struct program *found = NULL;
    for (struct program *program = programs->list; program; program = program->next)
        found = program->name && program->child == pid ? program : found;
    return found;
}

int programs_check_room(const struct programs *programs, const json_t *name, struct failure *failure) {
    const struct program *program = programs_find(programs, name);
    if (program && program->running)
        return failure_set(failure, "rejected", "ProcessExists", "process: '%.200s' is still running",
                           json_string_value(name));
    size_t running = 0;
    DL_FOREACH (programs->list, program)
        running += program->running;
    if (running >= PROGRAMS_MAX_RUNNING)
        return failure_set(failure, "rejected", "TooManyProcesses",
                           "%d spawned programs are running, which is the limit: end one first", PROGRAMS_MAX_RUNNING);
    return 0;
}

static void free_program(struct program *program) {
    input_close(&program->input);
    close_fd(&program->terminal_fd);
    for (size_t stream = 0; stream < 2; stream++) {
        close_fd(&program->output_fds[stream]);
        output_free(&program->outputs[stream]);
    }
    folder_watch_close(program->watch);
    json_decref(program->watched);
    json_decref(program->name);
    json_decref(program->argv);
    json_decref(program->labels);
    free(program);
}

static void forget(struct programs *programs, struct program *program) {
    DL_DELETE(programs->list, program);
    free_program(program);
}

void programs_clear(struct programs *programs) {
    while (programs->list)
        forget(programs, programs->list);
}

static bool has_writers(const struct program *program) {
    return program->output_fds[0] >= 0 || program->output_fds[1] >= 0;
}

bool programs_may_have_processes(const struct programs *programs) {
    const struct program *program = programs->list;
    while (program && (!program->running || program->watched) && !has_writers(program))
        program = program->next;
    return program;
}

/* Returns the ended program to forget when the list is full, or NULL. A program whose children still hold its pipes is
 * chosen last, since closing the pipes would kill them. */
static struct program *find_displaced(const struct programs *programs) {
    struct program *program, *chosen = NULL;
    size_t count;
    DL_COUNT(programs->list, program, count);
    if (count < PROGRAMS_MAX_KEPT)
        return NULL;
    DL_FOREACH (programs->list, program)
        if (!program->running && (!chosen || (has_writers(chosen) && !has_writers(program))))
            chosen = program;
    return chosen;
}

static json_t *shorten_argv(const json_t *argv) {
    json_t *kept = must(json_array());
    for (size_t i = 0, used = 0; i < json_array_size(argv) && used < ARGV_KEPT_BYTES; i++) {
        const char *word = json_string_value(json_array_get(argv, i));
        size_t len = strnlen(word, ARGV_KEPT_BYTES - used);
        json_array_append_new(kept, value_text(word, len - utf8_unfinished_suffix(word, len)));
        used += len + WORD_OVERHEAD_BYTES;
    }
    return kept;
}

static struct winsize size_of(const json_t *terminal) {
    return (struct winsize){.ws_row = (unsigned short)value_get_int(terminal, "rows", 0),
                            .ws_col = (unsigned short)value_get_int(terminal, "columns", 0)};
}

static int open_terminal(struct program *program, const json_t *terminal, int theirs[]) {
    struct winsize size = size_of(terminal);
    struct termios modes;
    if (openpty(&program->output_fds[0], &program->terminal_fd, NULL, NULL, &size) < 0 ||
        fcntl(program->output_fds[0], F_SETFL, O_NONBLOCK) < 0 || tcgetattr(program->terminal_fd, &modes) < 0)
        return -1;
    modes.c_iflag |= IUTF8; /* Backspace erases a whole character. */
    program->input.fd = dup(program->output_fds[0]);
    for (size_t i = 0; i <= STDERR_FILENO; i++)
        if ((theirs[i] = dup(program->terminal_fd)) < 0)
            return -1;
    return program->input.fd < 0 ? -1 : tcsetattr(program->terminal_fd, TCSANOW, &modes);
}

static int open_pipes(struct program *program, int theirs[]) {
    if (io_open_pipe(&program->input.fd, &theirs[STDIN_FILENO], true) < 0 ||
        io_open_pipe(&program->output_fds[0], &theirs[STDOUT_FILENO], false) < 0)
        return -1;
    return io_open_pipe(&program->output_fds[1], &theirs[STDERR_FILENO], false);
}

static int64_t duration_ms(const json_t *fields, const char *name) {
    double seconds = json_number_value(value_get(fields, name));
    return seconds > 0 ? (int64_t)(MIN(seconds, INT32_MAX) * 1000) + 1 : 0;
}

/* Frees an ended program's name and output. Its pipes stay open, since its children would otherwise get SIGPIPE. What
 * they write is dropped. */
static void drop_name(struct program *program) {
    json_decref(program->name);
    program->name = NULL;
    program->hold_ms = program->hold_until_ms = 0;
    for (size_t stream = 0; stream < 2; stream++) {
        output_free(&program->outputs[stream]);
        program->outputs[stream] = (struct output){0};
    }
}

static void add(struct programs *programs, struct program *program) {
    struct program *earlier = programs_find(programs, program->name), *next;
    if (earlier)
        drop_name(earlier);
    DL_FOREACH_SAFE (programs->list, earlier, next)
        if (!earlier->name && !has_writers(earlier))
            forget(programs, earlier);
    struct program *displaced = find_displaced(programs);
    if (displaced)
        forget(programs, displaced);
    DL_APPEND(programs->list, program);
}

int programs_start(struct programs *programs, json_t *name, struct spawn *spawn, const json_t *fields,
                   struct error *err) {
    const json_t *terminal = value_get(fields, "terminal");
    struct program *program = memory_zeroed(sizeof *program);
    program->output_fds[0] = program->output_fds[1] = program->terminal_fd = -1;
    input_open(&program->input, -1, terminal != NULL);
    memset(spawn->fds, -1, sizeof spawn->fds);
    spawn->beside_jobs = true;
    spawn->terminal = terminal != NULL;
    /* A program with a terminal must stay its session's leader. */
    spawn->allow_setsid = !terminal && value_get_flag(fields, "allow_setsid");
    if ((terminal ? open_terminal(program, terminal, spawn->fds) : open_pipes(program, spawn->fds)) < 0)
        program->child = error_errno(err, "make %s", terminal ? "a terminal" : "pipes");
    else
        program->child = spawn_start(programs->sandbox, spawn, err);
    for (size_t i = 0; i < SPAWN_MAX_FDS; i++)
        close_fd(&spawn->fds[i]);
    if (program->child < 0) {
        free_program(program);
        return -1;
    }
    program->name = json_incref(name);
    program->argv = shorten_argv(spawn->argv);
    program->labels = json_incref(value_get(fields, "labels"));
    program->group = programs->sandbox->config->bwrap ? 0 : program->child;
    program->started_ms = clock_steady_ms();
    program->running = true;
    program->hold_ms = duration_ms(fields, "hold_output_s");
    program->hold_until_ms = program->started_ms + program->hold_ms;
    if (duration_ms(fields, "kill_after_s"))
        program->kill_at_ms = program->started_ms + duration_ms(fields, "kill_after_s");
    if (value_get_flag(fields, "close_stdin")) {
        input_add(&program->input, 0, NULL, true, 0, &(struct failure){0});
        input_flush(&program->input);
    }
    add(programs, program);
    return 0;
}

int programs_start_watch(struct programs *programs, json_t *name, const json_t *fields, struct failure *failure) {
    size_t count = 0;
    for (const struct program *each = programs->list; each; each = each->next)
        count += each->watch != NULL;
    if (count >= PROGRAMS_MAX_WATCHES)
        return failure_set(failure, "rejected", "TooManyProcesses",
                           "%d watches are running, which is the limit: end one first", PROGRAMS_MAX_WATCHES);
    struct folder_watch *watch = folder_watch_open(programs->sandbox, fields, failure);
    if (!watch)
        return -1;
    struct program *program = memory_zeroed(sizeof *program);
    program->output_fds[0] = program->output_fds[1] = program->terminal_fd = -1;
    input_open(&program->input, -1, false);
    input_close(&program->input);
    program->name = json_incref(name);
    program->argv = must(json_array());
    program->watched = folder_watch_path(watch);
    program->watch = watch;
    if (duration_ms(fields, "kill_after_s"))
        program->kill_at_ms = clock_steady_ms() + duration_ms(fields, "kill_after_s");
    program->running = true;
    add(programs, program);
    return 0;
}

/* signal is 0 if its folder has gone. */
static void end_watch(struct program *program, int signal) {
    program->signal = signal;
    program->exit_code = signal ? 128 + signal : 0;
    folder_watch_close(program->watch);
    program->watch = NULL;
    program->running = false;
}

bool program_is_starting(const struct program *program) {
    return program->running && !program->group && !program->watched;
}

json_t *programs_running_names(const struct programs *programs) {
    json_t *names = NULL;
    for (const struct program *program = programs->list; program; program = program->next) {
        if (program->running && !names)
            names = must(json_array());
        if (program->running)
            json_array_append(names, program->name);
    }
    return names;
}

int64_t programs_input_room(const struct programs *programs) {
    int64_t room_bytes = budget_bytes(programs);
    for (const struct program *program = programs->list; program; program = program->next)
        room_bytes -= program->input.held_bytes;
    return room_bytes;
}

void program_note_read(struct program *program, size_t stream, int64_t offset, int64_t now_ms) {
    if (offset > program->outputs[stream].end) /* The job wants none of the output. */
        return;
    program->asked[stream] = MAX(program->asked[stream], offset);
    program->hold_until_ms = now_ms + program->hold_ms;
}

void program_resize(const struct program *program, const json_t *terminal) {
    struct winsize size = size_of(terminal);
    if (program->output_fds[0] >= 0)
        ioctl(program->output_fds[0], TIOCSWINSZ, &size);
}

/* Sends a signal by typing its key, because gVisor does not tell the master side of a terminal which group is in the
 * foreground. gVisor also leaves the key in the input line, so an erase follows. */
static bool type_key(const struct program *program, int number) {
    struct termios modes;
    if (tcgetattr(program->terminal_fd, &modes) < 0)
        return false;
    cc_t keys[] = {modes.c_cc[number == SIGINT ? VINTR : number == SIGQUIT ? VQUIT : VSUSP], modes.c_cc[VERASE]};
    return keys[0] != _POSIX_VDISABLE && write(program->output_fds[0], keys, modes.c_lflag & ICANON ? 2 : 1) > 0;
}

/* On a terminal, SIGINT, SIGQUIT and SIGTSTP go to the foreground group, as their keys would. So they stop a shell's
 * command and not the shell. */
void program_signal(struct program *program, int number) {
    if (program->watch)
        end_watch(program, number);
    if (!program->running)
        return; /* Its pid may have been reused by now. */
    bool has_key = number == SIGINT || number == SIGQUIT || number == SIGTSTP;
    if (program->input.terminal && has_key && platform_is_gvisor() && type_key(program, number))
        return;
    pid_t foreground = program->input.terminal && has_key ? tcgetpgrp(program->output_fds[0]) : 0;
    /* With allow_setsid, its group is not named after it, and may change. */
    pid_t group = program->group == program->child ? getpgid(program->child) : program->group;
    if (foreground > 1 || group > 1)
        killpg(foreground > 1 ? foreground : group, number);
}

/* Drops the oldest blocks of the longest streams. `added` blocks are new, and stay only if the sandbox has room. */
static void trim_output(struct programs *programs, int64_t added) {
    int64_t owed = headroom_take((size_t)(added * OUTPUT_BLOCK_BYTES)) ? 0 : added;
    for (;; owed--) {
        struct output *longest = &programs->list->outputs[0];
        int64_t blocks = 0;
        for (struct program *program = programs->list; program; program = program->next) {
            for (struct output *output = program->outputs; output < program->outputs + 2; output++) {
                blocks += output_block_count(output);
                longest = output_block_count(output) > output_block_count(longest) ? output : longest;
            }
        }
        if ((owed <= 0 && blocks * OUTPUT_BLOCK_BYTES <= budget_bytes(programs)) || output_block_count(longest) < 2)
            return;
        output_drop_block(longest);
    }
}

static void keep_output(struct programs *programs, struct output *output, const char *bytes, size_t len) {
    int64_t before = output_block_count(output);
    output_append(output, bytes, len);
    if (output_block_count(output) > before)
        trim_output(programs, output_block_count(output) - before);
}

static void read_events(struct programs *programs, struct program *program) {
    scoped_buffer struct buffer lines = {0};
    if (!folder_watch_read(program->watch, &lines))
        end_watch(program, 0);
    keep_output(programs, &program->outputs[0], lines.data, lines.len);
}

static bool read_output(struct programs *programs, struct program *program, size_t stream) {
    static char chunk[IO_CHUNK_BYTES];
    if (program->output_fds[stream] < 0)
        return false;
    ssize_t len = read(program->output_fds[stream], chunk, sizeof chunk);
    if (len == 0 || (len < 0 && errno != EAGAIN)) /* A terminal ends with EIO. */
        close_fd(&program->output_fds[stream]);
    if (len <= 0)
        return false;
    if (program->name)
        keep_output(programs, &program->outputs[stream], chunk, (size_t)len);
    return true;
}

/* bwrap starts an init, which starts the program, which then makes its own session. */
static void find_group(struct program *program, int64_t now_ms) {
    pid_t inner = process_first_child(process_first_child(program->child));
    if (inner && getpgid(inner) == inner)
        program->group = inner;
    else if (now_ms >= program->started_ms + GROUP_WAIT_MS)
        program->group = program->child;
}

static bool is_limited(const struct program *program) {
    return program->running && !program_is_starting(program) && program->kill_at_ms && !program->timed_out;
}

void programs_watch(const struct programs *programs, struct watches *watches, int64_t now_ms) {
    for (const struct program *program = programs->list; program; program = program->next) {
        for (size_t stream = 0; stream < 2; stream++) {
            if (now_ms < program->hold_until_ms && program->outputs[stream].end - program->asked[stream] >= HOLD_BYTES)
                watches_wake_at(watches, program->hold_until_ms);
            else
                watches_add(watches, program->output_fds[stream], POLLIN);
        }
        if (is_limited(program))
            watches_wake_at(watches, program->kill_at_ms);
        if (input_is_due(&program->input))
            watches_add(watches, program->input.fd, POLLOUT);
        if (program->watch)
            watches_add(watches, folder_watch_fd(program->watch), POLLIN);
        if (program_is_starting(program))
            watches_wake_at(watches, now_ms + GROUP_CHECK_MS);
    }
}

void programs_pump(struct programs *programs, const struct watches *watches, int64_t now_ms) {
    for (struct program *program = programs->list; program; program = program->next) {
        for (size_t stream = 0; stream < 2; stream++)
            if (program->output_fds[stream] >= 0 && watches_readable(watches, program->output_fds[stream]))
                read_output(programs, program, stream);
        if (input_is_due(&program->input) && watches_writable(watches, program->input.fd))
            input_flush(&program->input);
        if (program->watch && watches_readable(watches, folder_watch_fd(program->watch)))
            read_events(programs, program);
        if (program_is_starting(program))
            find_group(program, now_ms);
        if (is_limited(program) && now_ms >= program->kill_at_ms) {
            program->timed_out = true;
            program_signal(program, SIGKILL);
        }
    }
}

void programs_take_exit(struct programs *programs, pid_t child, int status) {
    struct program *program = programs->list;
    while (program && !(program->running && program->child == child))
        program = program->next;
    if (!program)
        return;
    program->running = false;
    program->signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    program->exit_code = program->signal ? 128 + program->signal : WEXITSTATUS(status);
    program->timed_out &= program->exit_code == 128 + SIGKILL; /* It may have ended just in time. */
    input_close(&program->input);
    close_fd(&program->terminal_fd);
    for (size_t stream = 0; stream < 2; stream++) /* Whoever learns of its end can read all that it wrote. */
        for (int reads = 0; reads < LAST_READS && read_output(programs, program, stream);)
            reads++;
}
