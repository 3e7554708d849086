#include "worker/guest/job/program_ops.h"

#include <signal.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "worker/guest/job/command.h"

#define WAIT_MAX_S 3600
#define OFFSET_MAX ((int64_t)1 << 60)
#define END_WAIT_MS 2
#define ECHO_WAIT_MS 2 /* The answer to a write usually comes within this time, which saves the `acted` frame. */

static const char *const offset_fields[] = {"stdout_offset", "stderr_offset"};

static json_t *name_of(const struct job *job) {
    return value_get(job->body, "process") ? value_get(job->body, "process") : job->id;
}

/* With both a name and a pid, the program must have both. */
static struct program *program_of(const struct job *job) {
    int64_t pid = value_get_int(job->body, "pid", 0);
    if (pid && !value_get(job->body, "process"))
        return programs_find_pid(job->programs, pid);
    struct program *program = programs_find(job->programs, name_of(job));
    return program && (!pid || program->child == pid) ? program : NULL;
}

/* Takes the map, and adds what every answer says about a program. */
static json_t *with_state(const struct program *program, json_t *map) {
    json_object_update_new(map,
                           value_pack("{sOsbsisbso}", "process", program->name, "terminal", program->input.terminal,
                                      "pid", program->child, "running", program->running, "exit_code",
                                      program->running ? json_null() : json_integer(program->exit_code)));
    if (program->watched) {
        json_object_del(map, "pid");
        json_object_set(map, "watch", program->watched);
        json_object_set_new(map, "read_offset", json_integer(program->asked[0]));
    }
    if (program->signal)
        json_object_set_new(map, "signal", json_integer(program->signal));
    if (program->timed_out && !program->running)
        json_object_set_new(map, "timed_out", json_true());
    return map;
}

static int check_fields(struct job *job) {
    static const char *const sides[] = {"rows", "columns"};
    static const char *const offsets[] = {"stdin_offset", "stdout_offset", "stderr_offset"};
    const json_t *terminal = value_get(job->body, "terminal");
    if (!value_is_text(name_of(job)))
        return failure_set(&job->failure, "rejected", "InvalidJob", "process: must be text");
    for (size_t i = 0; terminal && i < COUNT_OF(sides); i++)
        if (value_get_int(terminal, sides[i], 0) < 1 || value_get_int(terminal, sides[i], 0) > UINT16_MAX)
            return failure_set(&job->failure, "rejected", "InvalidJob", "terminal.%s: must be from 1 to %d", sides[i],
                               UINT16_MAX);
    for (size_t i = 0; i < COUNT_OF(offsets); i++)
        if (value_get_int(job->body, offsets[i], 0) < 0 || value_get_int(job->body, offsets[i], 0) > OFFSET_MAX)
            return failure_set(&job->failure, "rejected", "InvalidJob", "%s: is out of range", offsets[i]);
    int64_t signal = value_get_int(job->body, "signal", 0);
    if (value_get(job->body, "signal") && (signal < 1 || signal >= NSIG))
        return failure_set(&job->failure, "rejected", "InvalidJob", "signal: must be a number from 1 to %d", NSIG - 1);
    return 0;
}

enum progress program_ops_check_spawn(struct job *job) {
    if (check_fields(job) < 0 ||
        (!job->repeated && programs_check_room(job->programs, name_of(job), &job->failure) < 0))
        return STEP_FAILED;
    return STEP_OVER;
}

static enum progress answer_spawn(struct job *job) {
    const struct program *program = programs_find(job->programs, name_of(job));
    json_object_set_new(job->result.frame, "value",
                        value_pack("{sOso*}", "process", name_of(job), "pid",
                                   program && program->child ? json_integer(program->child) : NULL));
    return STEP_OVER;
}

enum progress program_ops_spawn(struct job *job) {
    if (job->repeated)
        return answer_spawn(job);
    /* Check again: a concurrent spawn may have run while this job's files were delivered. */
    if (program_ops_check_spawn(job) == STEP_FAILED)
        return STEP_FAILED;
    const json_t *terminal = value_get(job->body, "terminal");
    scoped_json json_t *env = must(json_object());
    if (terminal && !value_get(value_get(job->sandbox->options, "env"), "TERM"))
        json_object_set_new(env, "TERM", json_string("xterm-256color"));
    json_object_update(env, value_get(job->body, "env"));
    struct spawn spawn;
    scoped_text char *cwd = NULL;
    if (command_describe(job, &spawn, &cwd) < 0)
        return STEP_FAILED;
    spawn.env = env;
    struct error err;
    if (programs_start(job->programs, name_of(job), &spawn, job->body, &err) < 0)
        return command_fail(job, &err);
    job->took_effect = job->kernels->have_run_code = true;
    return answer_spawn(job);
}

enum progress program_ops_watch(struct job *job) {
    if (!job->repeated && programs_start_watch(job->programs, name_of(job), job->body, &job->failure) < 0)
        return STEP_FAILED;
    job->took_effect = true;
    return answer_spawn(job);
}

/* Tells the worker, at that time, that later jobs need not wait for this one. */
static enum progress keep_waiting(struct job *job, int64_t tell_at_ms) {
    struct program_wait *wait = &job->program_wait;
    if (!wait->told && job->now_ms >= tell_at_ms && !job->crowded) {
        scoped_json json_t *acted = value_pack("{ss}", "type", "acted");
        job_emit(job, acted);
        wait->told = true;
    }
    job->wake_ms = wait->told ? wait->until_ms : MIN(tell_at_ms, wait->until_ms);
    return STEP_WAITING;
}

enum progress program_ops_find(struct job *job) {
    if (job->entering && check_fields(job) < 0)
        return STEP_FAILED;
    if (job->entering) {
        double wait_s = json_number_value(value_get(job->body, "wait_s"));
        job->program_wait.until_ms = job->now_ms + (wait_s > 0 ? (int64_t)(MIN(wait_s, WAIT_MAX_S) * 1000) + 1 : 0);
    }
    const struct program *program = program_of(job);
    if (program) {
        job->wake_ms = INT64_MAX;
        return program_is_starting(program) ? STEP_WAITING : STEP_OVER;
    }
    /* A caller that knows the pid has seen the spawn finish, so waiting is pointless. */
    if (value_get(job->body, "pid"))
        return failure_set(&job->failure, "rejected", "ProcessNotFound", "pid: no spawned program has the pid %lld",
                           (long long)value_get_int(job->body, "pid", 0));
    /* A repeated job does not wait, since its program has already come and gone. */
    if (job->now_ms < job->program_wait.until_ms && !job->repeated)
        return keep_waiting(job, job->now_ms);
    return failure_set(&job->failure, "rejected", "ProcessNotFound",
                       "process: no spawned program is named '%.200s' (see list_processes)",
                       json_string_value(name_of(job)));
}

/* Writes the result, if there is news of the program or `regardless` is set. */
static bool answer(struct job *job, const struct program *program, bool regardless) {
    scoped_buffer struct buffer out = {0}, err = {0};
    struct buffer *bytes[] = {&out, &err};
    const int64_t *asked = job->program_wait.offsets;
    int64_t next[2], dropped[2];
    bool more = false;
    for (size_t i = 0; i < 2; i++) {
        bool growing = program->running && program->output_fds[i] >= 0;
        int64_t from = program->watched ? output_read_lines(&program->outputs[i], asked[i], bytes[i])
                                        : output_read(&program->outputs[i], asked[i], growing, bytes[i]);
        next[i] = from + (int64_t)bytes[i]->len;
        dropped[i] = MAX(0, from - asked[i]);
        more |= bytes[i]->len && next[i] < program->outputs[i].end;
    }
    if (!regardless && program->running && !out.len && !err.len)
        return false;
    for (size_t i = 0; i < 2; i++)
        if (bytes[i]->len)
            capture_append(&job->result.output[i], bytes[i]->data, bytes[i]->len);
    const struct input *input = &program->input;
    json_object_set_new(
        job->result.frame, "value",
        with_state(program,
                   value_pack("{sIsIsIsIsbsIsI}", "stdout_offset", (json_int_t)next[0], "stderr_offset",
                              (json_int_t)next[1], "stdout_dropped", (json_int_t)dropped[0], "stderr_dropped",
                              (json_int_t)dropped[1], "more", more, "stdin_offset", (json_int_t)input->accepted,
                              "stdin_pending", (json_int_t)(input->accepted - input->written))));
    return true;
}

enum progress program_ops_act(struct job *job) {
    struct program *program = program_of(job);
    const json_t *terminal = value_get(job->body, "terminal");
    const json_t *data = value_get(job->body, value_get(job->body, "data") ? "data" : "stdin");
    bool last = value_get_flag(job->body, "close_stdin");
    int signal = (int)value_get_int(job->body, "signal", 0);
    for (size_t i = 0; i < 2; i++) {
        int64_t offset = value_get_int(job->body, offset_fields[i], 0);
        job->program_wait.offsets[i] = MIN(offset, program->outputs[i].end);
        program_note_read(program, i, offset, job->now_ms);
    }
    if (job->repeated || !(data || last || terminal || signal))
        return STEP_OVER;
    if (terminal && !program->input.terminal)
        return failure_set(&job->failure, "rejected", "InvalidJob", "terminal: '%.200s' was spawned without one",
                           json_string_value(program->name));
    int64_t offset = value_get_int(job->body, "stdin_offset", program->input.accepted);
    if (input_add(&program->input, offset, data, last, programs_input_room(job->programs), &job->failure) < 0) {
        answer(job, program, true);
        return STEP_FAILED;
    }
    if (terminal) /* Before the program can act on what was written. */
        program_resize(program, terminal);
    input_flush(&program->input);
    if (signal)
        program_signal(program, signal);
    job->took_effect = true;
    job->program_wait.tell_at_ms = data ? job->now_ms + ECHO_WAIT_MS : 0;
    return STEP_OVER;
}

/* A short command ends just after its first output. Waiting a moment for that saves its reader another job. */
static bool awaits_end(struct job *job, const struct program *program) {
    struct program_wait *wait = &job->program_wait;
    if (!program->running || program->input.terminal || program->watched || job->took_effect || job->crowded ||
        wait->offsets[0] || wait->offsets[1] || !(program->outputs[0].end || program->outputs[1].end))
        return false;
    wait->output_at_ms = wait->output_at_ms ? wait->output_at_ms : job->now_ms;
    job->wake_ms = wait->output_at_ms + END_WAIT_MS;
    return job->now_ms < job->wake_ms;
}

enum progress program_ops_read(struct job *job) {
    const struct program *program = program_of(job);
    if (!program)
        return failure_set(&job->failure, "rejected", "ProcessNotFound", "process: the program was ended by a reset");
    job->stoppable = true;
    bool due = job->cancelled || job->now_ms >= job->program_wait.until_ms || (job->crowded && job->took_effect);
    if (!due && awaits_end(job, program))
        return STEP_WAITING;
    return answer(job, program, due) ? STEP_OVER : keep_waiting(job, job->program_wait.tell_at_ms);
}

enum progress program_ops_list(struct job *job) {
    scoped_json json_t *list = must(json_array());
    for (const struct program *program = job->programs->list; program; program = program->next) {
        if (!program->name)
            continue;
        json_array_append_new(
            list, with_state(program, value_pack("{sOsO*sIsIsI}", "argv", program->argv, "labels", program->labels,
                                                 "stdout_bytes", (json_int_t)program->outputs[0].end, "stderr_bytes",
                                                 (json_int_t)program->outputs[1].end, "stdin_offset",
                                                 (json_int_t)program->input.accepted)));
    }
    result_set_value(&job->result, list);
    return STEP_OVER;
}
