/* The guest's side of a save or a restore. It answers the worker's checkpoint frames, using variables.c for the
 * kernels' variables and the archive for the files. A transfer is not a job, and leaves the job count as it is. */
#pragma once

#include "worker/guest/checkpoint/archive.h"
#include "worker/guest/checkpoint/variables.h"
#include "worker/guest/job/job.h"

enum transfer_state {
    TRANSFER_NONE,
    TRANSFER_QUEUED, /* A save, behind an abandoned one whose kernel is still at work. */
    TRANSFER_SAVING,
    TRANSFER_SENDING,
    TRANSFER_RECEIVING,
    TRANSFER_LOADING,
};

struct transfer {
    struct job *job;
    struct variables variables;
    struct archive_root roots[ARCHIVE_MAX_ROOTS + 1];
    char *packages_folder, *home_folder;
    struct piece_cache *cache;
    bool restored; /* A restore has begun. A sandbox allows only one. */

    enum transfer_state state;
    json_t *id;
    emit_fn *emit;
    void *arg;
    struct packer *packer;
    struct unpacker *unpacker;
    json_t *known; /* Its keys are those of the pieces that the worker has. */
    int64_t credit_bytes;
    bool joins_keys;    /* The worker takes the keys of many such pieces in one frame. */
    struct buffer keys; /* For that frame. */
};

void transfer_init(struct transfer *transfer, struct job *job);
/* Sees each frame of the owner's before the job does. emit reaches that owner, until transfer_abandon(). */
void transfer_take_frame(struct transfer *transfer, const json_t *frame, emit_fn *emit, void *arg);
void transfer_abandon(struct transfer *transfer);
void transfer_watch(const struct transfer *transfer, struct watches *watches);
void transfer_advance(struct transfer *transfer);
