/* The routes of E2B's API, which routes.c lists, and what they share with one another. */
#pragma once

#include "worker/gateway/e2b/call.h"

#define E2B_DEFAULT_TIMEOUT_S 300
#define E2B_ATTRIBUTE_PREFIX "user.e2b." /* Of the extended attributes that are a file's metadata. */

/* control/: the control plane. */
request_fn e2b_route_create, e2b_route_alias, e2b_route_get, e2b_route_list, e2b_route_kill, e2b_route_set_timeout;
request_fn e2b_route_refresh, e2b_route_pause, e2b_route_connect, e2b_route_fork;

/* Each answers a bad request itself, and then returns false. */
bool e2b_take_id(struct request *request); /* From the path. */
/* A field of whole seconds, as a job's `deadline_s`. */
bool e2b_read_seconds(struct request *request, const json_t *body, const char *field, int64_t otherwise,
                      double *seconds);
void e2b_read_and_find(struct request *request, e2b_json_fn *on_session); /* The body is in request->kept. */
request_fn e2b_fail_paused;
/* What creating, connecting and forking answer with: the id and the tokens. */
json_t *e2b_describe_access(const struct request *request, const char *id, const char *template);
const char *e2b_template_of(const json_t *session);
bool e2b_metadata_read(json_t *labels, const char *query); /* A list's filter. False if it is malformed. */

/* envd/: the agent that E2B has in each sandbox. */
request_fn e2b_route_health, e2b_route_start, e2b_route_follow, e2b_route_list_processes, e2b_route_signal;
request_fn e2b_route_resize, e2b_route_close_stdin, e2b_route_send_input, e2b_route_stream_input;
request_fn e2b_route_stat, e2b_route_list_folder, e2b_route_make_folder, e2b_route_move, e2b_route_remove;
request_fn e2b_route_download, e2b_route_upload;
request_fn e2b_route_watch, e2b_route_create_watcher, e2b_route_poll_watcher, e2b_route_remove_watcher;

/* Finds the program that a message's `process` selects, and lends the fields that name it in a job. */
void e2b_select(struct request *request, const json_t *message, e2b_json_fn *on_selected);
void e2b_read_and_select(struct request *request, e2b_json_fn *on_selected);
bool e2b_refuse_ended(struct request *request, const struct client_reply *result); /* Or any other failure. */
json_t *e2b_job_without_output(json_t *selected); /* A `process` job that reads nothing. */
json_t *e2b_terminal_of(const json_t *message);   /* Its `pty`, as a job's `terminal`, or NULL. */

/* As a job's path. A relative one starts from the user's home, as does NULL. */
json_t *e2b_path(const struct request *request, const char *path);
/* A file op as envd does it: with root's rights, for the request's user, and beside any cell. path may be NULL. */
json_t *e2b_file_job(const struct request *request, const char *op, json_t *path); /* Takes the path. */
/* The same for the path in that field of the call's message. NULL if it has answered. */
json_t *e2b_file_job_for(struct request *request, const char *op, const char *field);
/* Each takes an entry with details. */
json_t *e2b_entry(const json_t *entry); /* As E2B's EntryInfo. */
json_t *e2b_metadata_of(const json_t *entry);
const char *e2b_name_of(const json_t *entry);

/* interpreter/: the code interpreter. */
request_fn e2b_route_execute, e2b_route_create_context, e2b_route_list_contexts, e2b_route_restart_context;
request_fn e2b_route_remove_context;

const char *e2b_language_of(struct request *request, const json_t *body); /* As a job's. NULL if it has answered. */

/* signed.c. A request for /files may have a signature in place of a token. */
bool e2b_is_signed(const struct request *request);
/* Calls back once the sandbox and its owner are known, maybe at once. Answers if the signature is not valid. */
void e2b_check_signature(struct request *request, const char *operation, request_fn *on_valid);
