#include "common/net/http/duplex.h"

#include <errno.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/net/http/internal.h"

#define READ_BYTES (128 * KIB)
#define READS_PER_TURN 8

struct duplex {
    int fd;              /* Ours only if there is no transfer. */
    struct multi *multi; /* Its own: libcurl may close any idle connection of a shared one. */
    CURL *transfer;
    struct transfer_detail detail;
    struct curl_slist *addresses;
    void (*prepare_tls)(void *ssl_context, void *tls_arg);
    void *tls_arg;
    bool may_buffer; /* A layer such as TLS may buffer input, so more may follow a short read. */

    uv_poll_t poll;
    uv_idle_t again;
    int open_handles, events;
    bool polled, over, read_failed, unwritable, paused, ending;
    struct error err;

    /* TLS wants a write that must wait to be repeated from the same address, so `sending` never grows. */
    struct buffer sending, queued;
    size_t sent;

    const struct duplex_hooks *hooks;
    void *arg;
};

/* Both return a count, or -1 if the socket is not ready, or 0 if it never will be again. */
static ssize_t send_some(struct duplex *duplex, const char *bytes, size_t len) {
    if (duplex->transfer) {
        CURLcode code = curl_easy_send(duplex->transfer, bytes, len, &len);
        return code == CURLE_OK ? (ssize_t)len : code == CURLE_AGAIN ? -1 : 0;
    }
    ssize_t count = send(duplex->fd, bytes, len, MSG_NOSIGNAL);
    return count >= 0 || errno == EAGAIN || errno == EINTR ? count : 0;
}

static ssize_t receive_some(struct duplex *duplex, char *bytes, size_t len) {
    if (duplex->transfer) {
        CURLcode code = curl_easy_recv(duplex->transfer, bytes, len, &len);
        duplex->read_failed = code != CURLE_OK && code != CURLE_AGAIN;
        return code == CURLE_OK ? (ssize_t)len : code == CURLE_AGAIN ? -1 : 0;
    }
    ssize_t count = recv(duplex->fd, bytes, len, 0);
    duplex->read_failed = count < 0 && errno != EAGAIN && errno != EINTR;
    return duplex->read_failed ? 0 : count;
}

static void on_poll(uv_poll_t *poll, int status, int events);

static void watch_events(struct duplex *duplex) {
    int events = (duplex->paused ? 0 : UV_READABLE) | (duplex->sending.len ? UV_WRITABLE : 0);
    if (events != duplex->events)
        uv_poll_start(&duplex->poll, duplex->events = events, on_poll);
}

/* A failed write ends nothing: what the peer said before it left is still there to read. */
static void flush(struct duplex *duplex) {
    if (!duplex->polled || duplex->over)
        return;
    while (duplex_unsent_bytes(duplex) > 0) {
        if (duplex->sending.len == 0) {
            duplex->sending = duplex->queued;
            duplex->queued = (struct buffer){0};
        }
        ssize_t count = send_some(duplex, duplex->sending.data + duplex->sent, duplex->sending.len - duplex->sent);
        if (count < 0)
            break;
        duplex->sent += (size_t)count;
        duplex->unwritable = count == 0;
        if (duplex->unwritable)
            buffer_free(&duplex->queued);
        if (duplex->unwritable || duplex->sent == duplex->sending.len) {
            buffer_free(&duplex->sending);
            duplex->sent = 0;
        }
    }
    if (duplex->ending && !duplex->unwritable && !duplex->sending.len) {
        shutdown(duplex->fd, SHUT_WR);
        duplex->unwritable = true;
    }
    watch_events(duplex);
}

static void end(struct duplex *duplex) {
    duplex->over = true;
    if (duplex->polled)
        uv_poll_stop(&duplex->poll);
    duplex->read_failed |= duplex->err.kind != 0;
    if (!duplex->err.kind)
        error_set(&duplex->err, ERROR_TRANSIENT, "the connection was closed");
    duplex->hooks->ended(duplex->arg, &duplex->err);
}

static void on_again(uv_idle_t *again);

static void receive(struct duplex *duplex) {
    char bytes[READ_BYTES];
    uv_idle_stop(&duplex->again);
    for (int reads = 0; !duplex->over && !duplex->paused; reads++) {
        if (reads == READS_PER_TURN) { /* TLS may hold bytes that the socket no longer shows. */
            uv_idle_start(&duplex->again, on_again);
            return;
        }
        ssize_t count = duplex->polled ? receive_some(duplex, bytes, sizeof bytes) : 0;
        if (count > 0)
            duplex->hooks->data(duplex->arg, bytes, (size_t)count);
        else if (count == 0 || duplex->err.kind)
            end(duplex);
        if (count < 0 || (!duplex->may_buffer && !duplex->err.kind && count < (ssize_t)sizeof bytes))
            return;
    }
}

static void on_again(uv_idle_t *again) {
    receive(again->data);
}

static void on_poll(uv_poll_t *poll, int status, int events) {
    struct duplex *duplex = poll->data;
    if (status < 0) /* libuv has stopped the poll. */
        error_set(&duplex->err, ERROR_TRANSIENT, "the connection was reset");
    if (events & UV_WRITABLE)
        flush(duplex);
    if (events & UV_WRITABLE && !duplex_unsent_bytes(duplex) && duplex->hooks->drained)
        duplex->hooks->drained(duplex->arg);
    if (status < 0 || events & UV_READABLE)
        receive(duplex);
}

static void watch(struct duplex *duplex) {
    int code = uv_poll_init_socket(duplex->again.loop, &duplex->poll, duplex->fd);
    if (code < 0) {
        error_set(&duplex->err, ERROR_SYSTEM, "watch a socket: %s", uv_strerror(code));
        uv_idle_start(&duplex->again, on_again);
        return;
    }
    duplex->polled = true;
    duplex->poll.data = duplex;
    duplex->open_handles++;
    flush(duplex);
}

static struct duplex *duplex_new(uv_loop_t *loop, int fd, const struct duplex_hooks *hooks, void *arg) {
    struct duplex *duplex = memory_zeroed(sizeof *duplex);
    *duplex = (struct duplex){.fd = fd, .open_handles = 1, .hooks = hooks, .arg = arg};
    uv_idle_init(loop, &duplex->again);
    duplex->again.data = duplex;
    return duplex;
}

struct duplex *duplex_adopt(uv_loop_t *loop, int fd, const struct duplex_hooks *hooks, void *arg) {
    struct duplex *duplex = duplex_new(loop, fd, hooks, arg);
    watch(duplex);
    return duplex;
}

static void on_dial_progress(void *arg) {
    struct duplex *duplex = arg;
    int left;
    const CURLMsg *message = curl_multi_info_read(multi_handle(duplex->multi), &left);
    if (!message)
        return;
    CURLcode code = message->data.result;
    if (code == CURLE_OK)
        code = curl_easy_getinfo(duplex->transfer, CURLINFO_ACTIVESOCKET, &duplex->fd);
    if (code == CURLE_OK) {
        watch(duplex);
        if (duplex->polled && duplex->hooks->connected)
            duplex->hooks->connected(duplex->arg);
    } else {
        transfer_error(code, &duplex->detail, &duplex->err);
        uv_idle_start(&duplex->again, on_again);
    }
}

static struct duplex *start_dial(struct duplex *duplex) {
    duplex->multi = multi_open(duplex->again.loop, on_dial_progress, duplex);
    curl_easy_setopt(duplex->transfer, CURLOPT_CONNECT_ONLY, 1L);
    CURLMcode code = curl_multi_add_handle(multi_handle(duplex->multi), duplex->transfer);
    if (code != CURLM_OK) {
        error_set(&duplex->err, ERROR_SYSTEM, "%s", curl_multi_strerror(code));
        uv_idle_start(&duplex->again, on_again);
    }
    return duplex;
}

struct duplex *duplex_dial(uv_loop_t *loop, const char *url, const struct http_route *route,
                           const struct duplex_hooks *hooks, void *arg) {
    struct duplex *duplex = duplex_new(loop, -1, hooks, arg);
    duplex->transfer = transfer_new(url, route, &duplex->detail);
    duplex->may_buffer = true;
    return start_dial(duplex);
}

/* libcurl tries all the addresses that are put in its cache, but tells a proxy only one that it is to connect to. */
static void pin_addresses(struct duplex *duplex, const struct duplex_target *target) {
    int first_len = (int)strcspn(target->addresses, ",");
    bool single = target->proxy || !target->addresses[first_len];
    scoped_text char *entry = single ? text_format("::%.*s:%d", first_len, target->addresses, target->port)
                                     : text_format("*:%d:%s", target->port, target->addresses);
    duplex->addresses = must(curl_slist_append(NULL, entry));
    if (single)
        curl_easy_setopt(duplex->transfer, CURLOPT_CONNECT_TO, duplex->addresses);
    else
        curl_easy_setopt(duplex->transfer, CURLOPT_RESOLVE, duplex->addresses);
}

static CURLcode on_tls_context(CURL *easy, void *ssl_context, void *arg) {
    const struct duplex *duplex = arg;
    duplex->prepare_tls(ssl_context, duplex->tls_arg);
    return CURLE_OK;
}

struct duplex *duplex_dial_target(uv_loop_t *loop, const struct duplex_target *target, const struct duplex_hooks *hooks,
                                  void *arg) {
    struct duplex *duplex = duplex_new(loop, -1, hooks, arg);
    CURL *easy = duplex->transfer =
        transfer_new(target->url, &(struct http_route){.ca_file = target->ca_file}, &duplex->detail);
    curl_easy_setopt(easy, CURLOPT_PROXY, target->proxy ? target->proxy : "");
    curl_easy_setopt(easy, CURLOPT_HTTPPROXYTUNNEL, 1L);
    duplex->may_buffer = target->proxy || strncmp(target->url, "http:", strlen("http:")) != 0;
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L); /* Or closing would wait for the lookup of a proxy's name. */
    duplex->prepare_tls = target->prepare_tls;
    duplex->tls_arg = target->tls_arg;
    if (target->prepare_tls) {
        curl_easy_setopt(easy, CURLOPT_SSL_CTX_FUNCTION, on_tls_context);
        curl_easy_setopt(easy, CURLOPT_SSL_CTX_DATA, duplex);
    }
    if (target->ignores_no_proxy)
        curl_easy_setopt(easy, CURLOPT_NOPROXY, "");
    if (target->addresses)
        pin_addresses(duplex, target);
    /* The system's folder of authorities is read as needed, but its bundle whole, which would hold up the loop. */
    char *folder = NULL;
    if (!target->ca_file && curl_easy_getinfo(easy, CURLINFO_CAPATH, &folder) == CURLE_OK && folder) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, NULL);
        curl_easy_setopt(easy, CURLOPT_PROXY_CAINFO, NULL);
    }
    return start_dial(duplex);
}

void duplex_write(struct duplex *duplex, const void *bytes, size_t len) {
    if (duplex->over || duplex->unwritable)
        return;
    bool may_skip_queue = !duplex->transfer && duplex->polled && !duplex_unsent_bytes(duplex);
    ssize_t count = may_skip_queue ? send_some(duplex, bytes, len) : 0;
    size_t sent = count > 0 ? (size_t)count : 0;
    if (sent == len)
        return;
    buffer_append(&duplex->queued, (const char *)bytes + sent, len - sent);
    if (duplex->sending.len == 0)
        flush(duplex);
}

size_t duplex_unsent_bytes(const struct duplex *duplex) {
    return duplex->sending.len - duplex->sent + duplex->queued.len;
}

void duplex_end(struct duplex *duplex) {
    duplex->ending = true;
    if (duplex->sending.len == 0)
        flush(duplex);
}

/* It does not flush, so that only on_poll() finds the queue drained. */
void duplex_pause(struct duplex *duplex, bool paused) {
    if (duplex->paused == paused || duplex->over)
        return;
    duplex->paused = paused;
    watch_events(duplex);
    if (!paused) /* TLS may hold bytes that the socket no longer shows. */
        uv_idle_start(&duplex->again, on_again);
}

void duplex_wait_for(struct duplex *duplex, size_t len) {
    setsockopt(duplex->fd, SOL_SOCKET, SO_RCVLOWAT, &(int){(int)len}, sizeof(int));
}

bool duplex_ended_cleanly(const struct duplex *duplex) {
    return !duplex->read_failed;
}

static void on_closed(uv_handle_t *handle) {
    struct duplex *duplex = handle->data;
    if (--duplex->open_handles > 0)
        return;
    buffer_free(&duplex->sending);
    buffer_free(&duplex->queued);
    free(duplex);
}

void duplex_close(struct duplex *duplex) {
    if (!duplex)
        return;
    duplex->over = true;
    if (duplex->polled)
        uv_close((uv_handle_t *)&duplex->poll, on_closed);
    uv_close((uv_handle_t *)&duplex->again, on_closed);
    if (duplex->transfer) {
        curl_multi_remove_handle(multi_handle(duplex->multi), duplex->transfer);
        curl_easy_cleanup(duplex->transfer);
        multi_close(duplex->multi);
        curl_slist_free_all(duplex->addresses);
    } else {
        close_fd(&duplex->fd);
    }
}
