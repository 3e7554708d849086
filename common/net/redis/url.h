/* Parses the --redis setting. It is one of
 *
 *   redis[s]://[[USER]:PASSWORD@]HOST[:PORT],...[/DB]                one server, or nodes of a cluster
 *   redis[s]+sentinel://[[USER]:PASSWORD@]HOST[:PORT],.../NAME[/DB]  Sentinels, and their name for the primary
 *   unix://[[USER]:PASSWORD@]/PATH
 *
 * with the query parameters db, ssl_ca_certs, ssl_certfile, ssl_keyfile, sentinel_user and sentinel_password. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/base/error.h"

#define REDIS_URL_MAX_HOSTS 16

struct redis_address {
    char host[256], port[6];
};

/* NULL for what the URL leaves out. */
struct redis_url {
    struct redis_address addresses[REDIS_URL_MAX_HOSTS]; /* A socket has one, which is blank. */
    size_t address_count;
    char *path;         /* Of a socket. */
    char *primary_name; /* Set if the hosts are Sentinels. */
    char *user, *password, *db, *sentinel_user, *sentinel_password;
    bool tls;
    char *ca_file, *cert_file, *key_file;
};

/* The error never quotes the text. Call redis_url_clear() whatever it returns. */
int redis_url_parse(struct redis_url *url, const char *text, struct error *err);
void redis_url_clear(struct redis_url *url);

/* False, with the address unchanged, unless the host is printable and fits, and the port is from 1 to 65535. */
bool redis_address_set(struct redis_address *address, const char *host, size_t host_len, long long port);
bool redis_address_equals(const struct redis_address *a, const struct redis_address *b);
