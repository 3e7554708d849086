#include "worker/guest/programs/input.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <termios.h>
#include <utlist.h>

#include "common/base/memory.h"
#include "worker/guest/process/headroom.h"

#define PIECE_OVERHEAD_BYTES 256 /* More than a piece really costs, which keeps the list of pieces short. */
#define TYPED_MAX_BYTES 4096

struct input_piece {
    int64_t offset, end;
    struct input_piece *next;
    char bytes[];
};

void input_open(struct input *input, int fd, bool terminal) {
    *input = (struct input){.fd = fd, .terminal = terminal, .end = INT64_MAX, .eof_keys = 1};
}

static void drop_first(struct input *input) {
    struct input_piece *piece = input->pieces;
    input->pieces = piece->next;
    input->held_bytes -= piece->end - piece->offset + PIECE_OVERHEAD_BYTES;
    free(piece);
}

void input_close(struct input *input) {
    while (input->pieces)
        drop_first(input);
    close_fd(&input->fd);
    input->end = input->written = input->accepted;
}

static bool is_repeat(const struct input *input, int64_t offset, int64_t end) {
    if (end <= input->accepted || end == offset)
        return true;
    for (const struct input_piece *piece = input->pieces; piece && piece->offset <= offset; piece = piece->next)
        if (piece->end >= end)
            return true;
    return false;
}

/* A piece that arrives out of order must leave room for the missing piece before it. A short write to a program that
 * has read all its input always fits, however much other programs have left unread. */
static bool fits(const struct input *input, int64_t offset, int64_t len, int64_t room_bytes) {
    bool early = offset > input->accepted;
    if (!early && input->written == input->accepted && len <= TYPED_MAX_BYTES)
        return true;
    int64_t needed_bytes = len + PIECE_OVERHEAD_BYTES + (early ? (int64_t)MIB : 0);
    return needed_bytes <= MIN(room_bytes, INPUT_MAX_BYTES - input->held_bytes) && headroom_take((size_t)len);
}

static int by_offset(const struct input_piece *a, const struct input_piece *b) {
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static void insert(struct input *input, int64_t offset, const char *bytes, size_t len) {
    struct input_piece *piece = memory_zeroed(sizeof *piece + len);
    piece->offset = offset;
    piece->end = offset + (int64_t)len;
    memcpy(piece->bytes, bytes, len);
    LL_INSERT_INORDER(input->pieces, piece, by_offset);
    input->held_bytes += (int64_t)len + PIECE_OVERHEAD_BYTES;
    for (piece = input->pieces; piece && piece->offset <= input->accepted; piece = piece->next)
        input->accepted = MAX(input->accepted, MIN(piece->end, input->end));
}

int input_add(struct input *input, int64_t offset, const json_t *data, bool last, int64_t room_bytes,
              struct failure *failure) {
    size_t len;
    const char *bytes = value_bytes(data, &len);
    int64_t end = offset + (int64_t)len;
    if (!is_repeat(input, offset, end)) {
        if (end > input->end)
            return failure_set(failure, "error", "StdinClosed",
                               "nothing was written: the program's stdin was closed after %lld bytes, or the program "
                               "has ended",
                               (long long)input->end);
        if (!fits(input, offset, (int64_t)len, room_bytes))
            return failure_set(failure, "error", "StdinFull",
                               "nothing was written: there is no room for %zu more bytes. The program has yet to read "
                               "%lld, and the next stdin_offset is %lld",
                               len, (long long)(input->accepted - input->written), (long long)input->accepted);
        insert(input, offset, bytes, len);
    }
    if (last)
        input->end = MIN(input->end, MAX(end, input->accepted));
    return 0;
}

bool input_is_due(const struct input *input) {
    return input->fd >= 0 && (input->written < input->accepted || input->written == input->end);
}

/* Each of these two returns false, with errno, if it must stop. */
static bool write_first(struct input *input) {
    const struct input_piece *piece = input->pieces;
    int64_t len = MIN(piece->end, input->accepted) - input->written;
    if (len > 0) {
        const char *bytes = piece->bytes + (input->written - piece->offset);
        ssize_t written = write(input->fd, bytes, (size_t)len);
        if (written <= 0)
            return false;
        input->written += written;
        input->eof_keys = bytes[written - 1] == '\n' || bytes[written - 1] == '\r' ? 1 : 2;
    }
    if (input->written >= piece->end)
        drop_first(input);
    return true;
}

static bool write_end(struct input *input) {
    struct termios modes;
    if (input->terminal && tcgetattr(input->fd, &modes) == 0)
        for (; input->eof_keys; input->eof_keys--)
            if (write(input->fd, &modes.c_cc[VEOF], 1) < 0)
                return false;
    input_close(input);
    return true;
}

void input_flush(struct input *input) {
    while (input_is_due(input)) {
        errno = EAGAIN;
        if (input->written < input->accepted ? write_first(input) : write_end(input))
            continue;
        if (errno != EAGAIN)
            input_close(input);
        return;
    }
}
