/* Serves a job's package installs. The kernel asks which wheels it needs, worker/packages resolves them, and the
 * guest then reads them in chunks. The guest can ask for no other wheel. */
#include <string.h>

#include "worker/run/internal.h"

#define WHEEL_PREFIX "wheel:"
#define INSTALLS_MAX_COUNT 1000 /* In one job. */

static void end_read(struct run *run) {
    run->runner->transfers -= run->installs.source != NULL;
    free(run->installs.source);
    run->installs.source = NULL;
}

void installs_stop(struct run *run) {
    struct installs *installs = &run->installs;
    if (installs->install)
        install_close(installs->install);
    installs->install = NULL;
    json_decref(installs->call);
    installs->call = NULL;
    end_read(run);
}

static json_t *error_of(const char *status, const char *name, const char *message) {
    return value_pack("{ssssss}", "status", status, "name", name, "message", message);
}

/* Takes error. */
static void refuse_call(struct run *run, json_t *call, json_t *error) {
    run->installs.refusal = value_has_text(error, "status", "rejected")      ? "rejected"
                            : value_has_text(error, "status", "unavailable") ? "unavailable"
                                                                             : NULL;
    run_send(run, value_pack("{sssOso}", "type", "answer", "call", call, "error", error));
}

static void on_resolved(void *arg, json_t *filenames, json_t *error) {
    struct run *run = arg;
    scoped_json json_t *call = run->installs.call;
    run->installs.call = NULL;
    if (error) {
        refuse_call(run, call, json_incref(error));
        return;
    }
    run->installs.refusal = NULL;
    json_t *wheels = must(json_array()), *filename;
    size_t index;
    json_array_foreach (filenames, index, filename)
        json_array_append_new(
            wheels, value_pack("{sOss+}", "filename", filename, "source", WHEEL_PREFIX, json_string_value(filename)));
    run_send(run, value_pack("{sssOsoss*}", "type", "answer", "call", call, "wheels", wheels, "warnings",
                             install_warnings(run->installs.install)));
}

void installs_resolve(struct run *run, const json_t *frame) {
    struct installs *installs = &run->installs;
    json_t *call = value_get(frame, "call"), *error = NULL;
    if (!value_is_text(call) || json_string_length(call) > NAME_MAX_BYTES || json_equal(call, installs->call) ||
        run->cancelled)
        return;
    /* These two errors are not `rejected`, which would mean that no code ran: the kernel may ask at any point in a
     * job. */
    if (installs->call || installs->source) {
        error = error_of("error", "NotAllowed", "packages: another install is under way");
    } else if (++installs->count > INSTALLS_MAX_COUNT) {
        error = error_of("error", "NotAllowed", "packages: one job may install at most 1000 times");
    } else {
        installs_stop(run);
        installs->install = install_start(run->runner->packages, value_get(frame, "packages"),
                                          value_get(frame, "python"), run_disk_bytes(run), on_resolved, run, &error);
    }
    if (!error) {
        installs->call = json_incref(call);
        return;
    }
    refuse_call(run, call, error);
}

/* If `unavailable` is false, the kernel is at fault. */
static void refuse_input(struct run *run, const char *source, int64_t offset, bool unavailable, const char *name,
                         const char *why) {
    run->installs.refusal = unavailable ? "unavailable" : NULL;
    scoped_text char *message = text_format("packages: %s: %s", source + strlen(WHEEL_PREFIX), why);
    run_send(run, value_pack("{sssssIso}", "type", "input_data", "source", source, "offset", (json_int_t)offset,
                             "error", error_of(unavailable ? "unavailable" : "error", name, message)));
}

static void on_read(void *arg, const struct buffer *bytes, const struct error *err) {
    struct run *run = arg;
    const struct installs *installs = &run->installs;
    int64_t size = install_wheel_size(installs->install, installs->source + strlen(WHEEL_PREFIX));
    if (err)
        refuse_input(run, installs->source, installs->offset, true, "PackageSourceFailed", err->message);
    else
        run_send(run, value_pack("{sssssIsosb}", "type", "input_data", "source", installs->source, "offset",
                                 (json_int_t)installs->offset, "data", value_binary(bytes->data, bytes->len), "eof",
                                 installs->offset >= size - (int64_t)bytes->len));
    end_read(run);
}

bool installs_serve(struct run *run, const char *source, int64_t offset, size_t length) {
    struct installs *installs = &run->installs;
    if (strncmp(source, WHEEL_PREFIX, strlen(WHEEL_PREFIX)) != 0 || strlen(source) > KIB)
        return false;
    if (installs->source)
        return true;
    const char *filename = source + strlen(WHEEL_PREFIX);
    if (!installs->install || install_wheel_size(installs->install, filename) < 0) {
        if (installs->count)
            refuse_input(run, source, offset, false, "NotAllowed", "another install has begun");
        else /* An earlier run of this job chose the wheel. This error's name makes the kernel ask again. */
            refuse_input(run, source, offset, true, "InstallInterrupted", "the worker changed during the install");
        return true;
    }
    installs->source = text_copy(source);
    installs->offset = offset;
    run->runner->transfers++;
    size_t share = run_chunk_bytes(run);
    install_read(installs->install, filename, offset, length < share ? length : share, on_read, run);
    return true;
}
