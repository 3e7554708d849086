/* Tells a long job from a fleet that does not answer. While calls wait in silence, it probes for a live worker, and
 * fails them all if none replies in time. */
#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/client/internal.h"

#define PROBE_AFTER_MS 5000 /* Of silence, before asking whether any worker is alive. */
#define FAILOVER_WAITS 4    /* After a broker's death, workers can need over 20 s to get their partitions back. */

void client_end_silence(struct client *client) {
    client->silent_ms = 0;
    client->probed = client->noticed = client->kafka_impaired = false;
}

static void on_probe_delivered(void *arg, const struct error *err) {
    struct client *client = arg;
    client->undelivered--;
}

/* Checks for a live worker, since silence may only mean a long job or a long queue. The probe is a cancel for a job
 * that does not exist, which any live worker answers at once. */
static void probe(struct client *client, const char *reply_topic) {
    char id[7 + TOKEN_DIGITS] = "probe-";
    random_hex(id + 6, TOKEN_DIGITS);
    scoped_json json_t *job = value_pack("{ssssss+}", "id", id, "op", "cancel", "target", id, "-target");
    if (strstr(reply_topic, ".replies."))
        json_object_set_new(job, "reply_to", json_string(reply_topic));
    scoped_buffer struct buffer value = {0};
    codec_encode(ENCODING_JSON, job, &value);
    struct message message = {
        .topic = client->queues[QUEUE_CONTROL].topic, .value = value.data, .value_len = value.len};
    client_send_marked(client, message, NULL, on_probe_delivered, client);
    client->probed = true;
}

void client_note_workers(struct client *client, enum client_workers workers) {
    client->workers = workers;
}

/* A reason to think that a Kafka failover is causing the silence, so that it will pass. NULL if there is none. */
static const char *sign_of_failover(const struct client *client) {
    if (client->kafka_impaired && client->workers != WORKERS_ABSENT)
        return "a Kafka broker is down";
    return client->workers == WORKERS_ALIVE && !client->undelivered ? "workers are alive but out of Kafka's reach"
                                                                    : NULL;
}

static char *describe_silence(const struct client *client, const char *sign) {
    if (client->undelivered && !sign)
        return client_describe_outage(client);
    return text_format("%s%sno worker of the namespace %s has answered for %" PRId64 " s", sign ? sign : "",
                       sign ? ", and " : "", client->settings->namespaces.items[0], client->silent_ms / 1000);
}

void client_watch_silence(struct client *client, int64_t elapsed_ms) {
    const struct client_call *sent = client->calls;
    while (sent && !sent->was_sent)
        sent = sent->hh.next;
    if (!sent || client->settings->embedded) {
        client_end_silence(client);
        return;
    }
    client->silent_ms += elapsed_ms;
    int64_t wait_ms = client->options.wait_ms, probe_ms = wait_ms / 4 < PROBE_AFTER_MS ? wait_ms / 4 : PROBE_AFTER_MS;
    client->unchecked_ms += elapsed_ms;
    /* Check the topics even when there is no silence, since replies to other calls could hide a lost one. */
    if (client->unchecked_ms >= probe_ms) {
        client->unchecked_ms = 0;
        inbox_refresh(client->inbox);
    }
    if (client->silent_ms >= probe_ms && !client->probed) {
        probe(client, sent->envelope.reply_topic);
    } else if (client->silent_ms >= wait_ms || client->silent_ms >= probe_ms + NOTICE_AFTER_MS) {
        const char *sign = sign_of_failover(client);
        scoped_text char *reason = describe_silence(client, sign);
        if (client->silent_ms / (sign ? FAILOVER_WAITS : 1) < wait_ms) {
            client_notice(client, &client->noticed, reason);
            return;
        }
        client_end_silence(client);
        client_fail_all(client, client->undelivered || sign ? BLAME_QUEUE : BLAME_WORKERS, reason);
    }
}
