/* One HTTP request to the gateway, and the helpers that every route uses to read it, submit its job and answer it.
 * gateway.c creates and frees requests, and the routes declared at the end handle them. */
#pragma once

#include "common/base/memory.h"
#include "common/base/metrics.h"
#include "common/net/httpd/httpd.h"
#include "worker/gateway/dispatcher.h"
#include "worker/gateway/gateway.h"
#include "worker/gateway/mcp/mcp.h"

#define JSON_TYPE "application/json"
#define EVENT_STREAM_TYPE "text/event-stream"
#define TICKET_DIGITS 28
#define TICKETS_KEPT 4096
#define ROUTES_MAX 128

struct route_counts {
    const char *method, *pattern; /* NULL in a place that is free, and empty for requests with no route. */
    uint64_t by_class[6];         /* The status's hundreds. 0 is a client that left. */
    struct histogram duration;
};

struct gateway {
    const struct settings *settings;
    const struct keys *keys;
    struct identity anyone;            /* Without keys. */
    struct identity anyone_in_browser; /* The same with a random secret, so that no page can sign a grant. */
    struct dispatcher *dispatcher;
    struct httpd *httpd; /* NULL once closed. */
    struct mcp mcp;
    char *url;
    struct buffer description;
    size_t requests, e2b_searches;
    struct execution *e2b_cells; /* Those that have no result yet. */
    uv_timer_t drain;
    int64_t drain_by_ms; /* 0 until it drains. */
    bool has_cancelled_cells;
    struct route_counts counts[ROUTES_MAX];
    /* The latest tickets given out, for a caller who polls without one. A new one may push out any other. */
    struct kept_ticket {
        char owner[17], ticket[TICKET_DIGITS + 1];
    } tickets[TICKETS_KEPT];
};

struct request;
typedef void request_fn(struct request *request);
typedef void result_fn(struct request *request, const struct client_reply *result);

struct route {
    /* The method * is any. In the pattern, {name} is one segment, and {path} all that is left. What is left at {port}
     * is for the route to read. */
    const char *method, *pattern;
    request_fn *handle;
    bool public;
};

struct route_table {
    const struct route *routes;
    size_t count;
};

/* Lives until its exchange ends, and then lets go of whatever it is waiting for. */
struct request {
    struct gateway *gateway;
    struct exchange *exchange;
    const struct route *route;
    const struct identity *identity;
    int64_t began_us;
    char trace[TRACE_SIZE]; /* Empty without a valid traceparent. */
    char *name, *path;      /* From the pattern. */
    enum encoding encoding;
    void (*on_body)(struct request *request, json_t *body);

    struct submission *submission;
    result_fn *on_result;
    char *id, ticket[TICKET_DIGITS + 1];
    int64_t submitted_at_ms;
    bool wants_stream, streaming, wait_is_over;
    uv_timer_t timer;

    struct view_query *query;
    struct store_download *download;
    struct store_upload *upload;
    int port; /* Set before the route runs only at a port's own origin. */
    struct proxy *proxy;
    struct code_run *code_run;
    struct e2b_call *e2b; /* Set if the request is for E2B's API. */
    json_t *kept;         /* What a route keeps from one callback to the next. */
    struct holding connection, transfer, body;
    bool downloading, in_mcp;
};

/* Each answers the request. */
void request_send(struct request *request, int status, const json_t *body);
void request_send_result(struct request *request, int status, const struct client_reply *result);
result_fn request_send_outcome; /* 200 with the result, or its failure. */
result_fn request_send_nothing; /* 204, or its failure. */
/* For a route that is not about jobs: answers and returns true unless the result is `ok`. */
bool request_refuse_failure(struct request *request, const struct client_reply *result);

bool request_accepts(const struct request *request, const char *media_type);
void request_send_event(struct request *request, const char *name, const json_t *data); /* Begins the stream. */
void request_begin_stream_soon(struct request *request); /* If there is no answer by then, so that proxies wait. */

/* Each of these answers a bad request itself, and then returns false or does not call back. */
/* *text is NULL if the parameter is absent. The caller frees it. */
bool request_query_text(struct request *request, const char *name, char **text);
bool request_query_number(struct request *request, const char *name, double least, double most, double *number);
bool request_check_name(struct request *request, const char *what, const char *name);
bool request_take_one(struct request *request, enum limit limit, struct holding *holding); /* Of its user's share. */
/* Counts that much as what the request keeps of a body, in place of any earlier amount. */
bool request_hold_body(struct request *request, size_t bytes);
bool request_needs_redis(struct request *request);
bool request_redis_answered(struct request *request, const struct error *err); /* First thing in a view_fn. */
/* The body is a lent map, and empty if there was none. */
void request_read(struct request *request, void (*on_body)(struct request *request, json_t *body));

/* Takes the job. on_result runs unless the job gets no result, and then the error is answered. */
void request_submit(struct request *request, json_t *job, result_fn *on_result);

/* polling.c */
void polling_make_ticket(struct request *request, const char *hash);
void polling_answer_later(struct request *request); /* 202, for the request's own job. */

/* rest/files.c. Answers with an artifact of a result, as a download. */
void files_send_artifact(struct request *request, const json_t *artifact);

/* e2b/routes.c */
const struct route_table *e2b_open(struct request *request); /* NULL unless the request is for E2B's API. */
bool e2b_is_for_sandbox(const struct request *request);
bool e2b_authenticate(struct request *request); /* Such a request, which has a token. False if it has answered. */
void e2b_note_end(struct request *request);     /* Of any request, before it lets go of its job. */
void e2b_close(struct e2b_call *call);          /* Takes it, or NULL. */

/* e2b/interpreter/execute.c. Fails the requests of e2b_cells, and cancels their jobs. */
void e2b_abort_cells(struct gateway *gateway);

/* run_code/route.c */
request_fn route_run_code, code_run_close;

/* ports/proxy.c */
void proxy_close(struct proxy *proxy); /* Takes it, or NULL. */

/* ports/browser.c. The last two return false if they have answered the request. */
int browser_check_settings(const struct settings *settings, struct error *err);
/* The domain and port under which ports have their hosts, or NULL if there is none. The caller frees it. */
char *browser_ports_authority(const struct request *request);
bool browser_is_under_ports_origin(const struct request *request); /* Whether its host is under --ports-origin. */
bool browser_is_at_port_origin(const struct request *request);
bool browser_authenticate(struct request *request); /* At such an origin. Sets the identity, the name and the port. */
bool browser_check_site(struct request *request);

bool authority_is_loopback(const char *authority); /* HOST or HOST:PORT. */

request_fn route_port, route_link_port;
request_fn route_submit, route_execute, route_execute_code, route_cancel, route_poll;
request_fn route_create_session, route_get_session, route_list_sessions, route_delete_session;
request_fn route_update_session, route_suspend_session;
request_fn route_list_files, route_download_file, route_upload_file, route_delete_file, route_download_artifact;
request_fn route_upload_artifact;
request_fn route_health, route_ready, route_metrics, route_description, route_mcp;
