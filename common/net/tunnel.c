#include "common/net/tunnel.h"

#include <assert.h>
#include <errno.h>
#include <gnutls/gnutls.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "common/wire/frame.h"

#define PRIORITIES "NORMAL:-VERS-ALL:+VERS-TLS1.3:-KX-ALL:+ECDHE-PSK:-GROUP-ALL:+GROUP-X25519"
#define RECORD_BYTES (16 * KIB)
#define TICK_MS 3000

struct tunnel {
    gnutls_session_t tls;
    gnutls_psk_client_credentials_t client;
    gnutls_psk_server_credentials_t server;
    char key[TICKET_KEY_DIGITS + 1];
    const char *received; /* Lent, during tunnel_receive(). */
    size_t received_len;
    struct buffer plain, encrypted; /* What has come, and what is to go. */
    bool secured, over;

    /* Time is counted in ticks, so that a process that was itself frozen does not blame the other. */
    uv_timer_t timer;
    int64_t silent_ms;

    const struct tunnel_hooks *hooks;
    void *arg;
};

static ssize_t pull(gnutls_transport_ptr_t arg, void *bytes, size_t room) {
    struct tunnel *tunnel = arg;
    size_t len = MIN(room, tunnel->received_len);
    if (!len) {
        gnutls_transport_set_errno(tunnel->tls, EAGAIN);
        return -1;
    }
    memcpy(bytes, tunnel->received, len);
    tunnel->received += len;
    tunnel->received_len -= len;
    return (ssize_t)len;
}

static ssize_t push(gnutls_transport_ptr_t arg, const void *bytes, size_t len) {
    buffer_append(&((struct tunnel *)arg)->encrypted, bytes, len);
    return (ssize_t)len;
}

static void flush(struct tunnel *tunnel) {
    if (tunnel->encrypted.len && !tunnel->over)
        tunnel->hooks->send(tunnel->arg, tunnel->encrypted.data, tunnel->encrypted.len);
    buffer_free(&tunnel->encrypted);
}

static int give_key(gnutls_session_t tls, const char *identity, gnutls_datum_t *key) {
    const struct tunnel *tunnel = gnutls_transport_get_ptr(tls);
    key->size = (unsigned)strlen(tunnel->key);
    key->data = memcpy(must(gnutls_malloc(key->size + 1)), tunnel->key, key->size);
    return 0;
}

static void fail(struct tunnel *tunnel, const struct error *err) {
    tunnel->over = true;
    uv_timer_stop(&tunnel->timer);
    tunnel->hooks->broken(tunnel->arg, err);
}

static void fail_tls(struct tunnel *tunnel, int code) {
    struct error err;
    error_set(&err, ERROR_TRANSIENT, "TLS: %s", code ? gnutls_strerror(code) : "the other end has closed");
    fail(tunnel, &err);
}

void tunnel_send(struct tunnel *tunnel, json_t *frame) {
    assert(tunnel->secured);
    scoped_buffer struct buffer bytes = {0};
    frame_encode(frame, &bytes, &(struct error){0});
    json_decref(frame);
    ssize_t count = 1; /* It fails only on a session that has broken, which the next read reports. */
    for (size_t at = 0; at < bytes.len && count > 0 && !tunnel->over; at += (size_t)count)
        count = gnutls_record_send(tunnel->tls, bytes.data + at, bytes.len - at);
    flush(tunnel);
}

static void on_tick(uv_timer_t *timer) {
    struct tunnel *tunnel = timer->data;
    struct error err;
    if (tunnel->silent_ms >= TUNNEL_SILENCE_MS) {
        error_set(&err, ERROR_TRANSIENT, "no answer for %d s", TUNNEL_SILENCE_MS / 1000);
        fail(tunnel, &err);
        return;
    }
    tunnel->silent_ms += TICK_MS;
    if (tunnel->secured)
        tunnel_send(tunnel, value_pack("{ss}", "type", "ping"));
}

static void shake_hands(struct tunnel *tunnel) {
    int code = gnutls_handshake(tunnel->tls);
    flush(tunnel);
    if (code == GNUTLS_E_SUCCESS && gnutls_auth_get_type(tunnel->tls) != GNUTLS_CRD_PSK)
        code = GNUTLS_E_INSUFFICIENT_CREDENTIALS;
    tunnel->secured = code == GNUTLS_E_SUCCESS;
    if (tunnel->secured)
        tunnel->hooks->secured(tunnel->arg);
    else if (code != GNUTLS_E_AGAIN)
        fail_tls(tunnel, code);
}

static void take_frames(struct tunnel *tunnel) {
    while (!tunnel->over) {
        scoped_json json_t *frame = NULL;
        struct error err;
        int found = frame_decode(&tunnel->plain, &frame, &err);
        if (found < 0)
            fail(tunnel, &err);
        if (found <= 0)
            return;
        if (!value_has_text(frame, "type", "ping"))
            tunnel->hooks->frame(tunnel->arg, frame);
    }
}

static void read_record(struct tunnel *tunnel) {
    ssize_t count = gnutls_record_recv(tunnel->tls, buffer_reserve(&tunnel->plain, RECORD_BYTES), RECORD_BYTES);
    if (count > 0) {
        tunnel->silent_ms = 0; /* Only a record that decrypts keeps the tunnel open. */
        buffer_commit(&tunnel->plain, (size_t)count);
        take_frames(tunnel);
    } else if (count != GNUTLS_E_AGAIN) {
        fail_tls(tunnel, (int)count);
    }
}

void tunnel_receive(struct tunnel *tunnel, const char *bytes, size_t len) {
    tunnel->received = bytes;
    tunnel->received_len = len;
    while (tunnel->received_len && !tunnel->over) {
        if (tunnel->secured)
            read_record(tunnel);
        else
            shake_hands(tunnel);
    }
    tunnel->received_len = 0;
    if (!tunnel->plain.len)
        buffer_free(&tunnel->plain);
}

/* These calls fail only for want of memory. */
static void check(int code) {
    if (code < 0)
        must(NULL);
}

struct tunnel *tunnel_open(uv_loop_t *loop, bool is_worker, const char *key, const struct tunnel_hooks *hooks,
                           void *arg) {
    struct tunnel *tunnel = memory_zeroed(sizeof *tunnel);
    *tunnel = (struct tunnel){.hooks = hooks, .arg = arg};
    (void)snprintf(tunnel->key, sizeof tunnel->key, "%s", key);
    uv_timer_init(loop, &tunnel->timer);
    tunnel->timer.data = tunnel;
    uv_timer_start(&tunnel->timer, on_tick, TICK_MS, TICK_MS);
    check(gnutls_init(&tunnel->tls, (is_worker ? GNUTLS_SERVER : GNUTLS_CLIENT) | GNUTLS_NONBLOCK | GNUTLS_NO_TICKETS));
    check(gnutls_priority_set_direct(tunnel->tls, PRIORITIES, NULL));
    gnutls_handshake_set_timeout(tunnel->tls, 0);
    gnutls_transport_set_ptr(tunnel->tls, tunnel);
    gnutls_transport_set_pull_function(tunnel->tls, pull);
    gnutls_transport_set_push_function(tunnel->tls, push);
    if (is_worker) {
        check(gnutls_psk_allocate_server_credentials(&tunnel->server));
        gnutls_psk_set_server_credentials_function(tunnel->server, give_key);
        check(gnutls_credentials_set(tunnel->tls, GNUTLS_CRD_PSK, tunnel->server));
        return tunnel;
    }
    gnutls_datum_t datum = {(unsigned char *)tunnel->key, (unsigned)strlen(tunnel->key)};
    check(gnutls_psk_allocate_client_credentials(&tunnel->client));
    check(gnutls_psk_set_client_credentials(tunnel->client, "gateway", &datum, GNUTLS_PSK_KEY_RAW));
    check(gnutls_credentials_set(tunnel->tls, GNUTLS_CRD_PSK, tunnel->client));
    (void)gnutls_handshake(tunnel->tls); /* It only sends the hello. The next call reports any fault. */
    flush(tunnel);
    return tunnel;
}

static void on_closed(uv_handle_t *timer) {
    struct tunnel *tunnel = timer->data;
    gnutls_deinit(tunnel->tls);
    if (tunnel->client)
        gnutls_psk_free_client_credentials(tunnel->client);
    if (tunnel->server)
        gnutls_psk_free_server_credentials(tunnel->server);
    buffer_free(&tunnel->plain);
    buffer_free(&tunnel->encrypted);
    free(tunnel);
}

/* The memory lasts until the loop's next turn, so a caller of a hook can still look at `over`. */
void tunnel_close(struct tunnel *tunnel) {
    if (!tunnel)
        return;
    tunnel->over = true;
    uv_close((uv_handle_t *)&tunnel->timer, on_closed);
}
