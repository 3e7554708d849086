/* Finds the server name in the ClientHello that begins a TLS connection. Nothing is decrypted. It is strict: a hello
 * from which a server could read another name is invalid. No I/O. */
#pragma once

#include "common/base/host.h"

#define CLIENT_HELLO_MAX_BYTES 32768 /* With the headers of its records. */

enum client_hello { CLIENT_HELLO_WANTS_MORE, CLIENT_HELLO_READ, CLIENT_HELLO_INVALID };

/* Whether a server might take a connection that begins with this byte for TLS. */
bool client_hello_may_begin(char first);
/* Give it all the bytes so far. Once it is read, the name is empty if the hello has none. The port is 0. */
enum client_hello client_hello_read(const char *bytes, size_t len, struct host *server);
