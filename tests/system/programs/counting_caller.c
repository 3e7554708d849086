/* Counts up in the session that is named, until its stdin closes. It is compiled with the first release's header. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/client/sandfleet.h"

#define MOST_STEPS 10000

static void expect(sandfleet_client *client, const char *session, const char *code, const char *text) {
    char job[256];
    (void)snprintf(job, sizeof job, "{\"session\": \"%s\", \"code\": \"%s\"}", session, code);
    sandfleet_reply *result = NULL;
    if (sandfleet_call(client, job, strlen(job), &result) != SANDFLEET_OK ||
        !strstr(sandfleet_reply_data(result), text)) {
        (void)fprintf(stderr, "no %s in: %s\n", text, result ? sandfleet_reply_data(result) : sandfleet_error(client));
        exit(1);
    }
    sandfleet_reply_free(result);
}

int main(int argc, char **argv) {
    sandfleet_client *client = sandfleet_new();
    if (argc != 2 || sandfleet_set(client, "brokers", getenv("SANDFLEET_BROKERS")) != SANDFLEET_OK ||
        sandfleet_set(client, "namespace", getenv("SANDFLEET_NAMESPACE")) != SANDFLEET_OK)
        return 2;
    expect(client, argv[1], "n = 0", "\"session_state\":\"new\"");
    struct pollfd input = {.fd = 0, .events = POLLIN};
    for (int step = 1; step < MOST_STEPS && poll(&input, 1, 50) == 0; step++) {
        char text[64];
        (void)snprintf(text, sizeof text, "\"stdout\":\"%d\\n\"", step);
        expect(client, argv[1], "n += 1; print(n)", text);
        (void)puts("{\"event\": \"step\"}");
        (void)fflush(stdout);
    }
    sandfleet_free(client);
    return 0;
}
