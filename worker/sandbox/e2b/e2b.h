/* The E2B backend, whose sandboxes are microVMs in E2B's cloud. A site is one key on one API. The API creates and
 * kills sandboxes; envd, E2B's agent in each of them, takes the guest and runs it. This header declares what the
 * backend's files share, and e2b.c has the `struct backend`.
 *
 * Loop thread only. No callback here runs before its call returns. */
#pragma once

#include "worker/sandbox/backend.h"
#include "worker/sandbox/e2b/wire.h"

#define E2B_GUEST_PATH "/opt/sandfleet/guest"
#define E2B_SOCKET_FORMAT "sandfleet-%s"
#define E2B_LABEL_ID "sandfleet_id"
#define E2B_LABEL_FLEET "sandfleet_fleet"
#define E2B_LABEL_NAMESPACE "sandfleet_namespace"
#define E2B_LABEL_ATTEMPT "sandfleet_attempt"
#define E2B_CLOCK_SLACK_MS 30000 /* Between our clock and the API's. */

struct e2b_site {
    struct site site;
    struct e2b_account account;
    bool old_create, old_list; /* The server lacks the v2 route. */
    size_t stray_searches;
};

/* The address and access token of one sandbox's envd. The token is a secret, so this is never stored. */
struct e2b_envd {
    char handle[128], url[512], token[256];
};

/* From the API's description of a sandbox. Fails if it is not secured. */
int e2b_envd_read(struct e2b_envd *envd, const struct e2b_site *e2b, const json_t *sandbox, struct error *err);

/* call.c: one request, with its retries. */

struct e2b_call;

/* Copied by e2b_send(), with all that it points to. */
struct e2b_request {
    const struct e2b_envd *envd; /* NULL for the API. */
    const char *method, *path;
    const json_t *json;       /* The body, if it is JSON. */
    const struct buffer *raw; /* The body otherwise. */
    const char *content_type; /* The type of `raw`. */
    bool at_most_once;        /* Sent again only after an answer which shows that it had no effect. */
    bool single_try;          /* Never sent again, and given little time. */
    void (*data)(void *arg, const char *bytes, size_t len); /* Takes a 2xx body in pieces. It may cancel the call. */
};

struct e2b_answer {
    int status;             /* 0 if no whole answer came. */
    json_t *json;           /* NULL if the body is not JSON. */
    const char *next_token; /* Of a list, or NULL. */
};

/* All is lent. err is NULL after a 2xx. It is ERROR_GONE only when the API itself says that it has no such thing, and
 * ERROR_INVALID never. Its message holds no secret. */
typedef void e2b_answered_fn(void *arg, const struct e2b_answer *answer, const struct error *err);

struct e2b_call *e2b_send(struct e2b_site *e2b, const struct e2b_request *request, e2b_answered_fn *done, void *arg);
void e2b_cancel(struct e2b_call *call); /* Takes call, or NULL. Only before its done has begun. */
/* Sets a transient error from words of the server's, with the key and envd's token (may be NULL) hidden. */
int e2b_quote(struct error *err, const struct e2b_site *e2b, const struct e2b_envd *envd, const char *words);

/* process.c: a program that runs as root in a sandbox. */

struct e2b_process;

/* Each may call e2b_process_detach(). */
struct e2b_process_hooks {
    void (*started)(void *arg, int64_t pid);                  /* May be NULL. */
    void (*output)(void *arg, const char *bytes, size_t len); /* May be NULL. */
    /* Once. exit_code is E2B_EXIT_UNKNOWN if the stream failed first. `why` says what happened in either case. */
    void (*ended)(void *arg, int64_t exit_code, const struct error *why);
};

#define E2B_EXIT_UNKNOWN (-2)

/* start is envd's StartRequest. Copies envd and borrows hooks. */
struct e2b_process *e2b_process_start(struct e2b_site *e2b, const struct e2b_envd *envd, const json_t *start,
                                      const struct e2b_process_hooks *hooks, void *arg);
void e2b_process_detach(struct e2b_process *process); /* Takes process, or NULL, ended or not. The program runs on. */

/* sandbox.c: the API's calls on one sandbox. */

/* Its ERROR_GONE is no proof: E2B also answers 404 here when its own store fails. */
struct e2b_call *e2b_describe(struct e2b_site *e2b, const char *handle, bool single_try, e2b_answered_fn *done,
                              void *arg);
/* Whether it is running, in a single try. Here a failure of E2B's store is a 500, so ERROR_GONE means that the sandbox
 * is gone or paused. It never shortens the sandbox's life, and adds at most 15 s. */
struct e2b_call *e2b_refresh(struct e2b_site *e2b, const char *handle, e2b_answered_fn *done, void *arg);
/* Sets its timeout, which the plan may cut short in silence. So done gets the description, and how long is left. */
typedef void e2b_extended_fn(void *arg, const json_t *sandbox, int64_t left_ms, const struct error *err);
void e2b_extend(struct e2b_site *e2b, const char *handle, int64_t lifetime_ms, e2b_extended_fn *done, void *arg);
void e2b_kill(struct e2b_site *e2b, const char *handle, done_fn *done, void *arg); /* Succeeds if it was gone. */

/* list.c: sandboxes by their labels, a map of texts. */

void e2b_list(struct e2b_site *e2b, const json_t *labels, site_listed_fn *listed, void *arg);
void e2b_kill_labelled(struct e2b_site *e2b, const json_t *labels, done_fn *done, void *arg);
/* Kills, in the background, a sandbox that a request may have made or may still make. */
void e2b_kill_stray(struct e2b_site *e2b, const json_t *labels);

/* create.c and stream.c: those calls of struct backend. */

void e2b_create(struct site *site, const struct sandbox_spec *spec, created_fn *created, void *arg);
struct stream *e2b_connect(struct site *site, const struct sandbox_ref *ref, const struct stream_hooks *hooks,
                           void *arg);
