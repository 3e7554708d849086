/* Brings a checkpoint's snapshot from the store into files on this machine. Each object is verified, and nobody sees
 * the files until all have been. Those who want the same snapshot share one download. */
#include <fcntl.h>
#include <string.h>
#include <utlist.h>

#include "worker/checkpoint/manifest_cache.h"
#include "worker/checkpoint/snapshot_cache.h"
#include "worker/offload/files.h"

struct snapshot_fetch {
    struct checkpoints *all;
    char *namespace, *uri;
    snapshot_fn *done; /* NULL once it is abandoned. */
    void *arg;
    struct snapshot_fetch *next;
};

struct snapshot_download {
    struct checkpoints *all;
    char *space;
    struct manifest *manifest;
    struct snapshot *files;
    size_t next_object, running;
    struct error err; /* Its kind is 0 until something fails. */
    struct snapshot_fetch *waiting;
    struct snapshot_download *prev, *next;
};

/* One object, which the store reads and a thread then verifies and writes. */
struct arrival {
    struct snapshot_download *download;
    size_t index;
    struct buffer bytes;
    struct error err;
};

static void answer(struct snapshot_fetch *fetch, struct snapshot *files, const struct error *err) {
    if (fetch->done)
        fetch->done(fetch->arg, files, err);
    checkpoints_release(fetch->all);
    free(fetch->namespace);
    free(fetch->uri);
    free(fetch);
}

static void finish(struct snapshot_download *download) {
    struct checkpoints *all = download->all;
    const struct error *err = download->err.kind ? &download->err : NULL;
    DL_DELETE(all->downloads, download);
    if (!err && download->manifest->shared)
        snapshot_cache_put(all, download->waiting->uri, download->files);
    struct snapshot_fetch *fetch, *next;
    LL_FOREACH_SAFE (download->waiting, fetch, next)
        answer(fetch, err ? NULL : download->files, err);
    snapshot_release_soon(all, download->files);
    manifest_release(download->manifest);
    all->transfers--;
    checkpoints_release(all);
    free(download->space);
    free(download);
}

static void advance(struct snapshot_download *download);

static void on_written(void *arg) {
    struct arrival *arrival = arg;
    struct snapshot_download *download = arrival->download;
    if (!download->err.kind)
        download->err = arrival->err;
    buffer_free(&arrival->bytes);
    free(arrival);
    download->running--;
    advance(download);
}

static void write_part(void *arg) {
    struct arrival *arrival = arg;
    const struct stored_snapshot *stored = arrival->download->manifest->snapshot;
    struct snapshot_part part = stored_snapshot_part(stored, arrival->index);
    const char *name = stored->objects[arrival->index];
    if (object_verify(arrival->bytes.data, arrival->bytes.len, name, &arrival->err) < 0)
        return;
    if (arrival->bytes.len != OBJECT_HEAD_BYTES + part.len) {
        error_set(&arrival->err, ERROR_GONE, "the object %s has the wrong size", name);
        return;
    }
    for (size_t at = 0; at < part.len && !arrival->err.kind;) {
        ssize_t len = pwrite(arrival->download->files->files[part.file].fd,
                             arrival->bytes.data + OBJECT_HEAD_BYTES + at, part.len - at, part.offset + (off_t)at);
        if (len < 0)
            files_error(&arrival->err, "write it to --changes-dir");
        else
            at += (size_t)len;
    }
}

static void on_loaded(void *arg, const void *bytes, size_t len, const struct error *err) {
    struct arrival *arrival = arg;
    if (err) {
        arrival->err = object_read_error(err);
        on_written(arrival);
        return;
    }
    buffer_append(&arrival->bytes, bytes, len);
    threads_run(checkpoints_threads(arrival->download->all), write_part, on_written, arrival);
}

static bool is_wanted(const struct snapshot_download *download) {
    for (const struct snapshot_fetch *fetch = download->waiting; fetch; fetch = fetch->next)
        if (fetch->done)
            return download->all->store;
    return false;
}

static void advance(struct snapshot_download *download) {
    struct checkpoints *all = download->all;
    const struct stored_snapshot *stored = download->manifest->snapshot;
    if (!is_wanted(download))
        error_set(&download->err, ERROR_TRANSIENT, "its download was abandoned");
    while (!download->err.kind && download->next_object < stored->object_count &&
           download->running < checkpoints_window(all)) {
        struct arrival *arrival = memory_zeroed(sizeof *arrival);
        *arrival = (struct arrival){.download = download, .index = download->next_object++};
        download->running++;
        scoped_text char *uri = store_uri_of(all->store, download->space, stored->objects[arrival->index]);
        store_get(all->store, download->space, uri, OBJECT_HEAD_BYTES + SNAPSHOT_PART_BYTES, on_loaded, arrival);
    }
    if (!download->running)
        finish(download);
}

static void make_files(void *arg) {
    struct snapshot_download *download = arg;
    const struct stored_snapshot *stored = download->manifest->snapshot;
    const char *folder = download->all->settings->changes_dir;
    files_make_folder(folder, 0700, &download->err);
    for (size_t i = 0; i < stored->file_count && !download->err.kind; i++) {
        scoped_text char *path = text_format("%s/.snapshot-XXXXXX", folder);
        int fd = mkostemp(path, O_CLOEXEC);
        if (fd < 0) {
            files_error(&download->err, "make a file in --changes-dir");
            return;
        }
        unlink(path);
        snapshot_add(download->files, stored->files[i].name, fd, stored->files[i].size, &download->err);
    }
}

static void on_files_made(void *download) {
    advance(download);
}

static void join_download(struct snapshot_fetch *fetch, struct manifest *manifest) {
    struct checkpoints *all = fetch->all;
    struct snapshot_download *download = all->downloads;
    while (download && strcmp(download->waiting->uri, fetch->uri) != 0)
        download = download->next;
    if (!download) {
        download = memory_zeroed(sizeof *download);
        *download = (struct snapshot_download){.all = checkpoints_hold(all),
                                               .space = store_checkpoint_space(fetch->namespace),
                                               .manifest = manifest_hold(manifest),
                                               .files = snapshot_new()};
        DL_APPEND(all->downloads, download);
        all->transfers++;
        threads_run(checkpoints_threads(all), make_files, on_files_made, download);
    }
    LL_APPEND(download->waiting, fetch);
}

static void on_manifest(void *arg, struct manifest *manifest, const struct error *failure) {
    struct snapshot_fetch *fetch = arg;
    if (failure || !manifest->snapshot || !manifest->snapshot->file_count) {
        struct error err;
        error_set(&err, ERROR_GONE, "the checkpoint has none in a format that this worker knows");
        answer(fetch, NULL, failure ? failure : &err);
        return;
    }
    checkpoint_keep(fetch->all, fetch->namespace, fetch->uri);
    struct snapshot *cached = snapshot_cache_find(fetch->all, fetch->uri);
    if (cached)
        answer(fetch, cached, NULL);
    else
        join_download(fetch, manifest);
}

/* The manifest never comes from memory: a snapshot must not outlive its checkpoint. */
struct snapshot_fetch *checkpoint_fetch_snapshot(struct checkpoints *all, const char *namespace, const char *uri,
                                                 snapshot_fn *done, void *arg) {
    struct snapshot_fetch *fetch = memory_zeroed(sizeof *fetch);
    *fetch = (struct snapshot_fetch){.all = checkpoints_hold(all),
                                     .namespace = text_copy(namespace),
                                     .uri = text_copy(uri),
                                     .done = done,
                                     .arg = arg};
    scoped_text char *space = store_checkpoint_space(namespace);
    manifest_cache_read(all, space, uri, on_manifest, fetch);
    return fetch;
}

void snapshot_fetch_abandon(struct snapshot_fetch *fetch) {
    fetch->done = NULL;
}
