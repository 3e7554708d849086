/* One request to E2B's API, and what all of its routes use: E2B's form of errors, Connect's calls and streams, and
 * jobs for the sandbox's session. A sandbox is a writable session, and the gateway keeps nothing about it.
 *
 * exchange_fail() answers in the form that the request expects, also in the middle of a Connect stream. */
#pragma once

#include "worker/gateway/e2b/names.h"
#include "worker/gateway/request.h"

#define E2B_DEFAULT_USER "user"
#define E2B_MESSAGE_MAX_BYTES (8 * MIB)
#define E2B_STREAM_PATIENCE_S 120 /* For how long a stream that has begun waits for a worker. */
/* A session's labels hold the sandbox's metadata, plus the gateway's own labels below. */
#define E2B_LABEL_PREFIX "sandfleet.e2b."
#define E2B_LABEL_TEMPLATE E2B_LABEL_PREFIX "template"
#define E2B_LABEL_AUTO_RESUME E2B_LABEL_PREFIX "auto_resume_s" /* How long it runs once a request has resumed it. */

typedef void e2b_json_fn(struct request *request, json_t *value); /* The value is lent. */
typedef void e2b_bytes_fn(struct request *request, const char *bytes, size_t len);

struct e2b_call {
    int port;             /* Of the sandbox that the request is for. 0 for the control plane. */
    char id[E2B_ID_SIZE]; /* Empty until it is known. */
    char *user;           /* The account that the request names, or NULL. */
    enum { E2B_PLAIN, E2B_UNARY, E2B_STREAM } protocol;

    /* For the route. */
    void *state;
    void (*free_state)(void *state);
    result_fn *on_event;   /* Gets a job's events. May be NULL. */
    request_fn *on_paused; /* Answers if a job finds the sandbox paused. NULL for the default handling. */
    request_fn *on_ended;  /* Runs when the exchange has ended, before its job is abandoned. May be NULL. */
    int64_t patience_ms;   /* For how long a job is sent again, on request->timer, while the fleet is unavailable. */

    struct e2b_search *search; /* For the sandbox of a signed URL. */
    json_t *job, *tag;
    int64_t failing_since_ms;
    bool has_had_job; /* Only a request's first job may resume the sandbox. */
    e2b_json_fn *on_session, *on_value, *on_selected;
    e2b_bytes_fn *on_bytes;
    request_fn *on_drained;
};

void e2b_search_close(struct e2b_search *search); /* Takes it, or NULL. */

error_writer_fn e2b_write_error;
void e2b_fail_missing(struct request *request); /* The sandbox does not exist, or for a request to it, does not run. */
bool e2b_refuse_failure(struct request *request, const struct client_reply *result); /* Answers unless it is `ok`. */
bool e2b_has_error(const struct client_reply *result, const char *name);

/* 0 unless the header is a positive number of at most nine digits. */
int64_t e2b_header_number(const struct request *request, const char *name);
/* Reads the one message of a unary call or of a server's stream, and keeps it, counted, in request->kept. */
void e2b_read(struct request *request, e2b_json_fn *on_message);
void e2b_answer(struct request *request, json_t *message); /* Takes it. Answers a unary call, or any other with 200. */
result_fn e2b_answer_nothing;                              /* With an empty message, or with its failure. */
/* Each begins the response if need be. The second takes the message, and sends it as a frame of a Connect stream. */
void e2b_stream_write(struct request *request, const char *media_type, const struct buffer *bytes);
void e2b_stream_send(struct request *request, json_t *message);
/* Whether the client is behind with the response. If it is, `resume` runs once it has taken all of it. */
bool e2b_wait_for_client(struct request *request, request_fn *resume);
void e2b_stream_end(struct request *request);
bool e2b_needs_stream(struct request *request); /* Answers and returns false if the request is not a stream. */

/* Takes the job, and runs it in the sandbox, which must exist and be running, or else be one that resumes by itself.
 * on_result gets any other result, and may run before this returns. Every other outcome is answered. */
void e2b_submit(struct request *request, json_t *job, result_fn *on_result);
/* The same, but a failure is answered too, and on_value gets the result's `value`, from the store if it is there. */
void e2b_submit_for_value(struct request *request, json_t *job, e2b_json_fn *on_value);
/* Takes the job. Nothing waits for its result, and it neither creates nor resumes the sandbox. */
void e2b_send_and_forget(struct request *request, json_t *job);
/* Looks the sandbox up in Redis, and answers if there is none. The session is in the form of view_session(). */
void e2b_find(struct request *request, e2b_json_fn *on_session);
bool e2b_is_owned(const struct identity *identity, const json_t *session); /* Also false if the session is lost. */
bool e2b_is_paused(const json_t *session);

/* The bytes of an artifact, from the reply or the store. Failures are answered. It may call back before it returns. */
void e2b_load(struct request *request, const json_t *artifact, e2b_bytes_fn *on_bytes);
