/* The set of spawned programs, which run beside the sandbox's jobs. Each has its own pipes or terminal. On each turn of
 * the loop this module feeds their input and keeps their output, in memory that is bounded for all of them together.
 * A program that has ended stays in the set, so that its output and exit code can be read. A watch is a program
 * with no process, whose output is its folder's events. */
#pragma once

#include "worker/guest/files/folder_watch.h"
#include "worker/guest/process/spawn.h"
#include "worker/guest/programs/input.h"
#include "worker/guest/programs/output.h"
#include "worker/guest/watches.h"

#define PROGRAMS_MAX_RUNNING 64
#define PROGRAMS_MAX_KEPT 128
#define PROGRAMS_MAX_WATCHES 16

struct program {
    json_t *name, *argv; /* argv is shortened. name is NULL once a later program has taken it. */
    json_t *labels;      /* Its spawn's, or NULL. */
    pid_t child;         /* What the guest started. */
    pid_t group;         /* The program's process group. 0 while it is still starting inside `child`, a bwrap. */
    int64_t started_ms;
    bool running;
    int exit_code, signal; /* signal is 0 unless one killed it. */
    int64_t kill_at_ms;    /* 0 for never. */
    bool timed_out;

    /* Until hold_until_ms, a stream is left in its pipe while much of it lies beyond what has been asked for. */
    int64_t hold_ms, hold_until_ms, asked[2];

    json_t *watched;            /* The folder's path, if it is a watch. Then child and group are 0. */
    struct folder_watch *watch; /* While that runs. */

    struct input input;
    struct output outputs[2];
    int output_fds[2]; /* With a terminal, the first is its master side and the second is -1. */
    int terminal_fd;   /* The program's side. Holding it open lets a program close it and open it again. */
    struct program *prev, *next;
};

/* Starts as zeroes, but for sandbox. */
struct programs {
    const struct sandbox *sandbox;
    struct program *list; /* Oldest first. */
};

struct program *programs_find(const struct programs *programs, const json_t *name); /* NULL if there is none. */
struct program *programs_find_pid(const struct programs *programs, int64_t pid);    /* The newest, or NULL. */
int programs_check_room(const struct programs *programs, const json_t *name, struct failure *failure);
/* Needs room. Fills in spawn's descriptors. `fields` are those of a `spawn` job. Fails as spawn_start(). */
int programs_start(struct programs *programs, json_t *name, struct spawn *spawn, const json_t *fields,
                   struct error *err);
/* Needs room. `fields` are those of a `watch` job. */
int programs_start_watch(struct programs *programs, json_t *name, const json_t *fields, struct failure *failure);
json_t *programs_running_names(const struct programs *programs); /* NULL if none runs. */
int64_t programs_input_room(const struct programs *programs);    /* In bytes, for input_add(). */
bool programs_may_have_processes(const struct programs *programs);
void programs_clear(struct programs *programs); /* Forgets them all. It kills none. */

/* Someone reads that stream from that offset, and so has had all that comes before. */
void program_note_read(struct program *program, size_t stream, int64_t offset, int64_t now_ms);
void program_resize(const struct program *program, const json_t *terminal);
void program_signal(struct program *program, int number); /* Any ends a watch. */
bool program_is_starting(const struct program *program);  /* It cannot take a signal yet. */

void programs_watch(const struct programs *programs, struct watches *watches, int64_t now_ms);
void programs_pump(struct programs *programs, const struct watches *watches, int64_t now_ms);
void programs_take_exit(struct programs *programs, pid_t child, int status); /* Of any child that the guest reaps. */
