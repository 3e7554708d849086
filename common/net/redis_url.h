/* Parses the --redis setting for redis_connection.h. It is redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB] or
 * unix://[[USER]:PASSWORD@]/PATH, with the query parameters db, ssl_ca_certs, ssl_certfile and ssl_keyfile. */
#pragma once

#include <stdbool.h>

#include "common/base/error.h"

/* NULL for what the URL leaves out. */
struct redis_url {
    char *host, *port, *path; /* A host and a port, or a socket's path. */
    char *user, *password, *db;
    bool tls;
    char *ca_file, *cert_file, *key_file;
};

/* The error never quotes the text. Call redis_url_clear() whatever it returns. */
int redis_url_parse(struct redis_url *url, const char *text, struct error *err);
void redis_url_clear(struct redis_url *url);
