/* Only a sender that knows both of a receiver's secrets can pass a socket through it. */
#include "tests/unit/check.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

#include "common/base/descriptors.h"
#include "common/base/memory.h"
#include "worker/sandbox/docker/receiver.h"

/* Sends one end of a new pair, `count` times over, and returns the other. */
static int send_socket(const struct sockaddr_un *address, const char *proof, size_t count) {
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    scoped_fd int fd = socket(AF_UNIX, SOCK_DGRAM, 0);
    assert_int_equal(connect(fd, (const struct sockaddr *)address, sizeof *address), 0);
    assert_int_equal(descriptors_send(fd, proof, strlen(proof), (int[]){ends[0], ends[0]}, count), 0);
    close(ends[0]);
    return ends[1];
}

static bool is_hung_up(int fd) {
    return read(fd, &(char){0}, 1) == 0;
}

static void a_receiver_takes_one_socket_with_the_proof_and_keeps_no_other(void **state) {
    char folder[] = "/tmp/sandfleet-receiver-XXXXXX";
    uv_loop_t loop;
    assert_non_null(mkdtemp(folder));
    assert_int_equal(uv_loop_init(&loop), 0);
    struct docker_receiver *receiver = docker_receiver_open(&loop, folder, NULL, NULL);
    const char *name = strrchr(docker_receiver_variable(receiver), '/'), *proof = strchr(name, ' ') + 1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "%s%.*s", folder, (int)(proof - 1 - name), name);

    scoped_text char *longer = text_format("%s0", proof), *other = text_format("x%s", proof + 1);
    const char *wrong[] = {"", proof + 1, longer, other};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        scoped_fd int ours = send_socket(&address, wrong[i], 2);
        assert_int_equal(docker_receiver_take(receiver), -1);
        assert_true(is_hung_up(ours));
    }
    scoped_fd int unsent = send_socket(&address, proof, 0);
    assert_int_equal(docker_receiver_take(receiver), -1);

    scoped_fd int ours = send_socket(&address, proof, 2);
    int taken = docker_receiver_take(receiver);
    assert_false(is_hung_up(ours));
    assert_int_equal(close(taken), 0);
    assert_true(is_hung_up(ours));

    docker_receiver_close(receiver);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);
    assert_int_equal(rmdir(folder), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_receiver_takes_one_socket_with_the_proof_and_keeps_no_other)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
