#include "worker/fleet/redis/mail.h"

#include <string.h>

#include "common/wire/codec.h"
#include "worker/fleet/redis/connection.h"

#define MAIL_VERSION 1

/* A worker keeps its channel when it takes a new member name. */
static char *channel_of(const char *namespace, const char *member) {
    return text_format("%s:mail:%.*s", namespace, (int)strcspn(member, "+"), member);
}

void mail_channels(const struct settings *settings, const char *worker_id, struct text_list *channels) {
    for (size_t i = 0; i < settings->namespaces.count; i++) {
        scoped_text char *common = text_format("%s:mail", settings->namespaces.items[i]);
        scoped_text char *own = channel_of(settings->namespaces.items[i], worker_id);
        text_list_add(channels, common, strlen(common));
        text_list_add(channels, own, strlen(own));
    }
}

bool mail_is_for(const struct tenant *tenant, const char *channel) {
    size_t len = strlen(tenant->namespace);
    return strncmp(channel, tenant->namespace, len) == 0 && channel[len] == ':';
}

void mail_send(const struct tenant *tenant, const char *member, json_t *message) {
    json_object_set_new(message, "v", json_integer(MAIL_VERSION));
    scoped_buffer struct buffer packed = {0};
    codec_encode(ENCODING_MSGPACK, message, &packed);
    json_decref(message);
    scoped_text char *channel = channel_of(tenant->namespace, member);
    redis_publish(tenant->context->io.redis, tenant->index, channel, (struct bytes){packed.data, packed.len});
}
