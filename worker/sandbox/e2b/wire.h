/* The formats that the E2B backend reads and writes: the account's variables, the addresses of sandboxes, and the
 * frames of envd's streams. It does no I/O, so unit tests and fuzzers call it directly. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/value.h"

#define E2B_ENVD_PORT "49983"
#define E2B_MAX_FRAME_BYTES ((size_t)1 << 20) /* envd sends 32 KiB of output at a time. */

/* The four variables. NULL or empty is unset. */
struct e2b_variables {
    const char *api_key, *domain, *api_url, *sandbox_url;
};

struct e2b_account {
    char *key, *domain;
    char *api_url, *sandbox_url; /* With no slash at the end. sandbox_url may be NULL. */
};

/* ERROR_INVALID names the variable and never quotes it. Free the account either way. */
int e2b_account_read(struct e2b_account *account, const struct e2b_variables *variables, struct error *err);
void e2b_account_free(struct e2b_account *account);
/* Where a sandbox's envd answers. domain is the one that the API gave for it, or NULL. NULL if either name is unfit
 * for a URL; otherwise the caller frees it. */
char *e2b_envd_url(const struct e2b_account *account, const char *handle, const char *domain);
bool e2b_handle_is_valid(const char *handle); /* Whether it can be a sandbox_ref.handle, and part of a path. */

/* Appends the value of a list's `metadata` parameter, for a map of texts. */
void e2b_metadata_query(struct buffer *out, const json_t *metadata);

enum e2b_event_kind {
    E2B_EVENT_OTHER, /* A keepalive, or something newer than this code. */
    E2B_EVENT_START,
    E2B_EVENT_STDOUT,
    E2B_EVENT_STDERR,
    E2B_EVENT_END,
    E2B_EVENT_CLOSE, /* The stream's last frame. */
};

struct e2b_event {
    enum e2b_event_kind kind;
    int64_t number;      /* START: the pid. END: the exit code, or -1 after a signal. */
    struct buffer bytes; /* The output. CLOSE: what went wrong, or nothing. The caller frees it. */
};

/* Takes the first frame off the front of `in`: 1 with *event set, 0 if it has not all come yet, or -1. */
int e2b_event_decode(struct buffer *in, struct e2b_event *event, struct error *err);
