/* What http.c and duplex.c share in order to run libcurl transfers on the event loop. multi.c implements it. */
#pragma once

#include <curl/curl.h>

#include "common/net/http/http.h"

/* A multi handle whose sockets and timer are on the loop. `progressed` runs after each turn, outside libcurl. */
struct multi;
struct multi *multi_open(uv_loop_t *loop, void (*progressed)(void *arg), void *arg);
CURLM *multi_handle(struct multi *multi);
void multi_wake(struct multi *multi);  /* Has `progressed` run soon. */
void multi_close(struct multi *multi); /* Takes multi, which must hold no transfer. */

struct transfer_detail {
    char text[CURL_ERROR_SIZE];
    CURL *local; /* The transfer, if it is over a Unix socket. */
};

/* A transfer with the options that all share. Failures are explained in `detail`, which must outlive it. */
CURL *transfer_new(const char *url, const struct http_route *route, struct transfer_detail *detail);
int transfer_error(CURLcode code, const struct transfer_detail *detail, struct error *err); /* Returns -1. */
