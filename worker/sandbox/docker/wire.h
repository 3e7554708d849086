/* The formats that the Docker backend reads and writes: engine addresses and the framing of an exec's output
 * (wire.c), and the bodies of requests (config.c). Nothing here uses the network, so unit tests and fuzzers call it
 * directly. */
#pragma once

#include "common/base/buffer.h"
#include "worker/sandbox/docker/mounts.h"
#include "worker/sandbox/sandboxes.h"

#define DOCKER_LABEL_FLEET "sandfleet.fleet"
#define DOCKER_LABEL_NAMESPACE "sandfleet.namespace"
#define DOCKER_LABEL_PIDS "sandfleet.pids" /* The container's process limit, unless it is raised for a moment. */
#define DOCKER_TAR_BLOCK_BYTES ((size_t)512)

/* Where an engine is. Every text is from malloc(), or NULL. */
struct docker_endpoint {
    char *name; /* For messages. */
    char *url, *unix_socket;
    char *ca_file, *cert_file, *key_file;
};

struct docker_variables {
    const char *host, *tls, *cert_path, *home; /* DOCKER_HOST, DOCKER_TLS_VERIFY, DOCKER_CERT_PATH, HOME; or NULL. */
};

/* `address` is another worker's endpoint's url, or NULL for DOCKER_HOST. Free the endpoint whatever this returns. */
int docker_endpoint_read(struct docker_endpoint *endpoint, const struct docker_variables *variables,
                         const char *address, struct error *err);
void docker_endpoint_free(struct docker_endpoint *endpoint);

/* Takes filters, and adds them to a path that already has a query. The result is to be freed. */
char *docker_filtered_path(const char *path, json_t *filters);

/* The body that creates a sandbox of the image, which is the engine's description of it. */
json_t *docker_container_config(const struct settings *settings, const struct sandbox_spec *spec, const json_t *image);
bool docker_may_mount(const struct settings *settings, const json_t *info); /* By the engine's /info. */
void docker_add_mounts(json_t *container_config, const struct docker_mounts *mounts);
/* `offer` is from docker_listener_offer(), or NULL. */
void docker_add_writable_mounts(json_t *container_config, const struct docker_mounts *mounts, const char *offer);
/* The body that creates the exec of a stream. `variable` is for its environment, or NULL. */
json_t *docker_relay_config(const char *id, const char *variable);
/* The options, by name, whose limits are missing from the engine's description of a container. "swap" is added if it
 * limits memory but not swap. */
void docker_dropped_limits(const json_t *container, struct text_list *options);
/* What goes before the guest's bytes in a tar file. Zeroes follow them, to a whole block and then two more. */
void docker_guest_tar_header(char header[DOCKER_TAR_BLOCK_BYTES], size_t guest_len);

/* The answer to an exec's start: an HTTP head, then frames with an 8-byte header. All zeroes is a new one. */
struct docker_output {
    bool upgraded, guest_spoke;
    struct buffer error_text; /* The start of what is not the guest's: a refusal, stderr, a failed exec's message. */
    struct buffer head;
    size_t left;
    bool from_guest;
};

/* Appends the guest's bytes to `out`. False if the engine refused, or this is not its protocol. */
bool docker_output_read(struct docker_output *output, const char *bytes, size_t len, struct buffer *out);
void docker_output_free(struct docker_output *output);
