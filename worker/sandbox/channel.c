#include "worker/sandbox/channel.h"

#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "common/wire/channel.h"
#include "common/wire/channel_data.h"

#define FRAME_DATA_BYTES (128 * KIB)

enum channel_state { CHANNEL_OPENING, CHANNEL_OPEN, CHANNEL_FAILED };

struct channel {
    struct link *link;
    int64_t route;
    int port;
    enum channel_state state;
    bool guest_ended;
    size_t own_window, own_credit, guest_credit;
    const struct channel_hooks *hooks;
    void *arg;
};

void channel_tell(const struct channel *channel, const char *type, json_t *fields) {
    scoped_json json_t *frame = value_pack("{sssI}", "type", type, "route", (json_int_t)channel->route);
    if (fields)
        json_object_update_new(frame, fields);
    link_send(channel->link, frame, &(struct error){0});
}

static void explain_close(const struct channel *channel, const json_t *frame, struct error *err) {
    bool opening = channel->state == CHANNEL_OPENING;
    if (opening && value_has_text(frame, "reason", "refused"))
        error_set(err, ERROR_GONE, "nothing listens on port %d of the sandbox's loopback", channel->port);
    else if (opening && value_has_text(frame, "reason", "timeout"))
        error_set(err, ERROR_GONE, "the server on port %d does not accept connections", channel->port);
    else if (opening && value_has_text(frame, "reason", "full"))
        error_set(err, ERROR_FULL, "the sandbox has no room for another connection; the limit is %d", CHANNELS_MAX);
    else
        error_set(err, ERROR_TRANSIENT, "the server on port %d reset the connection", channel->port);
}

/* A hook may close the channel, so each is the last thing that is done. */
static void on_frame(void *arg, json_t *frame) {
    struct channel *channel = arg;
    size_t len;
    const char *bytes = value_bytes(value_get(frame, "data"), &len);
    uint64_t credit = (uint64_t)value_get_int(frame, "bytes", 0);
    bool open = channel->state == CHANNEL_OPEN, receiving = open && !channel->guest_ended;
    if (channel->state == CHANNEL_FAILED)
        return;
    if (channel->state == CHANNEL_OPENING && value_has_text(frame, "type", "channel_opened")) {
        channel->state = CHANNEL_OPEN;
        channel->hooks->opened(channel->arg);
    } else if (receiving && value_has_text(frame, "type", "channel_data") && len && len <= channel->guest_credit) {
        channel->guest_credit -= len;
        channel->hooks->data(channel->arg, bytes, len);
    } else if (open && value_has_text(frame, "type", "channel_credit") && credit &&
               credit <= channel->own_window - channel->own_credit) {
        channel->own_credit += credit;
        channel->hooks->credit(channel->arg, credit);
    } else if (receiving && value_has_text(frame, "type", "channel_end")) {
        channel->guest_ended = true;
        channel->hooks->ended(channel->arg);
    } else {
        struct error err;
        if (value_has_text(frame, "type", "channel_close"))
            explain_close(channel, frame, &err);
        else
            error_set(&err, ERROR_INVALID, "the guest broke the protocol of channels");
        channel->state = CHANNEL_FAILED;
        channel->hooks->failed(channel->arg, &err);
    }
}

static struct channel *channel_new(struct link *link, size_t window, const struct channel_hooks *hooks, void *arg) {
    struct channel *channel = memory_zeroed(sizeof *channel);
    *channel = (struct channel){.link = link,
                                .own_window = window,
                                .own_credit = window,
                                .guest_credit = CHANNEL_UP_WINDOW_BYTES,
                                .hooks = hooks,
                                .arg = arg};
    return channel;
}

struct channel *channel_open(struct link *link, int port, const struct channel_hooks *hooks, void *arg) {
    struct channel *channel = channel_new(link, CHANNEL_DOWN_WINDOW_BYTES, hooks, arg);
    channel->route = link_add_route(link, on_frame, channel);
    channel->port = port;
    channel_tell(channel, "channel_open", value_pack("{si}", "port", port));
    return channel;
}

struct channel *channel_accept(struct link *link, int64_t route, const struct channel_hooks *hooks, void *arg) {
    struct channel *channel = channel_new(link, EGRESS_DOWN_WINDOW_BYTES, hooks, arg);
    channel->route = route;
    channel->state = CHANNEL_OPEN;
    link_accept_route(link, route, on_frame, channel);
    return channel;
}

bool channel_write(struct channel *channel, const void *bytes, size_t len) {
    if (channel->state != CHANNEL_OPEN || len > channel->own_credit)
        return false;
    channel->own_credit -= len;
    static char frame[CHANNEL_DATA_HEAD_BYTES + FRAME_DATA_BYTES];
    for (size_t at = 0, part; (part = MIN(len - at, FRAME_DATA_BYTES)); at += part) {
        channel_data_write_head(frame, channel->route, part);
        memcpy(frame + CHANNEL_DATA_HEAD_BYTES, (const char *)bytes + at, part);
        link_send_encoded(channel->link, frame, CHANNEL_DATA_HEAD_BYTES + part);
    }
    return true;
}

bool channel_grant(struct channel *channel, size_t len) {
    if (channel->state != CHANNEL_OPEN || len > CHANNEL_UP_WINDOW_BYTES - channel->guest_credit)
        return false;
    channel->guest_credit += len;
    channel_tell(channel, "channel_credit", value_pack("{sI}", "bytes", (json_int_t)len));
    return true;
}

void channel_end(struct channel *channel) {
    channel_tell(channel, "channel_end", NULL);
}

void channel_close(struct channel *channel) {
    if (!channel)
        return;
    channel_tell(channel, "channel_close", NULL);
    link_remove_route(channel->link, channel->route);
    free(channel);
}
