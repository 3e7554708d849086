/* Drives a libcurl multi handle from libuv, and turns libcurl's failures into our errors. internal.h declares
 * it. */
#include <string.h>
#include <utlist.h>

#include "common/base/memory.h"
#include "common/net/http/easy.h"
#include "common/net/http/internal.h"

struct watch {
    uv_poll_t poll;
    curl_socket_t fd;
    struct multi *multi;
    struct watch *prev, *next;
};

struct multi {
    CURLM *handle;
    uv_timer_t timer;
    uv_idle_t wake;
    int open_handles;
    struct watch *watches;
    void (*progressed)(void *arg);
    void *arg;
};

static void turn(struct multi *multi, curl_socket_t fd, int events) {
    int running;
    curl_multi_socket_action(multi->handle, fd, events, &running);
    multi->progressed(multi->arg);
}

static void on_poll(uv_poll_t *poll, int status, int events) {
    struct watch *watch = poll->data;
    /* After an error the socket may still hold an answer, and reading it names the cause. */
    if (status < 0)
        events = UV_READABLE | UV_WRITABLE;
    turn(watch->multi, watch->fd,
         (events & UV_READABLE ? CURL_CSELECT_IN : 0) | (events & UV_WRITABLE ? CURL_CSELECT_OUT : 0));
}

static void on_timer(uv_timer_t *timer) {
    turn(timer->data, CURL_SOCKET_TIMEOUT, 0);
}

static void on_wake(uv_idle_t *wake) {
    struct multi *multi = wake->data;
    uv_idle_stop(wake);
    multi->progressed(multi->arg);
}

static void free_watch(uv_handle_t *poll) {
    free(poll->data);
}

static void unwatch(struct watch *watch) {
    DL_DELETE(watch->multi->watches, watch);
    uv_close((uv_handle_t *)&watch->poll, free_watch);
}

static int set_socket(CURL *easy, curl_socket_t fd, int what, void *arg, void *assigned) {
    struct multi *multi = arg;
    struct watch *watch = assigned;
    if (what == CURL_POLL_REMOVE) {
        if (watch)
            unwatch(watch);
        return 0;
    }
    if (!watch) {
        watch = memory_zeroed(sizeof *watch);
        if (uv_poll_init_socket(multi->timer.loop, &watch->poll, fd) < 0) {
            free(watch);
            return 0; /* The transfer's own time limit ends it; -1 would end every other too. */
        }
        watch->poll.data = watch;
        watch->fd = fd;
        watch->multi = multi;
        DL_APPEND(multi->watches, watch);
        curl_multi_assign(multi->handle, fd, watch);
    }
    uv_poll_start(&watch->poll, (what & CURL_POLL_IN ? UV_READABLE : 0) | (what & CURL_POLL_OUT ? UV_WRITABLE : 0),
                  on_poll);
    return 0;
}

static int set_timer(CURLM *handle, long timeout_ms, void *arg) {
    struct multi *multi = arg;
    if (timeout_ms < 0)
        uv_timer_stop(&multi->timer);
    else
        uv_timer_start(&multi->timer, on_timer, (uint64_t)timeout_ms, 0);
    return 0;
}

struct multi *multi_open(uv_loop_t *loop, void (*progressed)(void *arg), void *arg) {
    http_easy_prepare();
    struct multi *multi = memory_zeroed(sizeof *multi);
    multi->handle = must(curl_multi_init());
    multi->progressed = progressed;
    multi->arg = arg;
    uv_timer_init(loop, &multi->timer);
    uv_idle_init(loop, &multi->wake);
    multi->timer.data = multi->wake.data = multi;
    multi->open_handles = 2;
    curl_multi_setopt(multi->handle, CURLMOPT_SOCKETFUNCTION, set_socket);
    curl_multi_setopt(multi->handle, CURLMOPT_SOCKETDATA, multi);
    curl_multi_setopt(multi->handle, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(multi->handle, CURLMOPT_TIMERDATA, multi);
    curl_multi_setopt(multi->handle, CURLMOPT_MAXCONNECTS, 256L);
    /* Pausing one of several streams on a connection would buffer it without limit. */
    curl_multi_setopt(multi->handle, CURLMOPT_PIPELINING, CURLPIPE_NOTHING);
    return multi;
}

CURLM *multi_handle(struct multi *multi) {
    return multi->handle;
}

void multi_wake(struct multi *multi) {
    uv_idle_start(&multi->wake, on_wake);
}

static void on_closed(uv_handle_t *handle) {
    struct multi *multi = handle->data;
    if (--multi->open_handles == 0)
        free(multi);
}

void multi_close(struct multi *multi) {
    curl_multi_cleanup(multi->handle);
    while (multi->watches)
        unwatch(multi->watches);
    uv_close((uv_handle_t *)&multi->timer, on_closed);
    uv_close((uv_handle_t *)&multi->wake, on_closed);
}

CURL *transfer_new(const char *url, const struct http_route *route, struct transfer_detail *detail) {
    CURL *easy = must(curl_easy_init());
    http_easy_configure(easy, url);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, detail->text);
    detail->local = route->unix_socket ? easy : NULL;
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, (long)HTTP_CONNECT_TIMEOUT_MS);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    if (route->unix_socket)
        curl_easy_setopt(easy, CURLOPT_UNIX_SOCKET_PATH, route->unix_socket);
    if (route->unix_socket || route->no_proxy)
        curl_easy_setopt(easy, CURLOPT_PROXY, "");
    if (route->ca_file) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, route->ca_file);
        curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    }
    if (route->cert_file)
        curl_easy_setopt(easy, CURLOPT_SSLCERT, route->cert_file);
    if (route->key_file)
        curl_easy_setopt(easy, CURLOPT_SSLKEY, route->key_file);
    return easy;
}

int transfer_error(CURLcode code, const struct transfer_detail *detail, struct error *err) {
    const char *message = *detail->text ? detail->text : curl_easy_strerror(code);
    if (code == CURLE_COULDNT_CONNECT && detail->local) { /* libcurl would name the URL's host and port. */
        long number = 0;
        curl_easy_getinfo(detail->local, CURLINFO_OS_ERRNO, &number);
        return error_set(err, ERROR_TRANSIENT, "cannot connect to the socket: %s",
                         number ? strerror((int)number) : curl_easy_strerror(code));
    }
    switch (code) {
    case CURLE_URL_MALFORMAT:
    case CURLE_UNSUPPORTED_PROTOCOL:
        return error_set(err, ERROR_INVALID, "not a valid http or https URL");
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CERTPROBLEM:
    case CURLE_SSL_CACERT_BADFILE:
        return error_set(err, ERROR_SYSTEM, "%s", message);
    default:
        return error_set(err, ERROR_TRANSIENT, "%s", message);
    }
}
