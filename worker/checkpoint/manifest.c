#include "worker/checkpoint/manifest.h"

#include <assert.h>
#include <msgpack.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/codec.h"
#include "common/wire/digest.h"

#define FORMAT "sandfleet checkpoint"
#define PLAIN_VERSION 1 /* Release 0.1.0 reads it. */
#define IMAGE_VERSION 2 /* It has an `image`. */
#define OBJECT_MAGIC "sandfleet piece 1\n"
#define SALT_DIGITS 32
_Static_assert(sizeof OBJECT_MAGIC - 1 + SALT_DIGITS == OBJECT_HEAD_BYTES, "the head is the magic and the salt");
_Static_assert(6 * MANIFEST_MAX_PIECES + 100 < CODEC_MAX_ITEMS, "the largest manifest can be read");

struct manifest *manifest_new(void) {
    return manifest_hold(memory_zeroed(sizeof(struct manifest)));
}

struct manifest *manifest_hold(struct manifest *manifest) {
    manifest->references++;
    return manifest;
}

void manifest_release(struct manifest *manifest) {
    if (!manifest || --manifest->references)
        return;
    struct piece *piece = manifest->pieces;
    HASH_CLEAR(hh, manifest->pieces);
    for (struct piece *next; piece; piece = next) {
        next = piece->hh.next;
        free(piece->data);
        free(piece);
    }
    free((void *)manifest->order);
    free(manifest->image);
    free(manifest->snapshot);
    free(manifest);
}

struct piece *manifest_find(const struct manifest *manifest, const char *key) {
    struct piece *piece = NULL;
    if (manifest)
        HASH_FIND(hh, manifest->pieces, key, GUEST_KEY_BYTES, piece);
    return piece;
}

struct piece *manifest_define(struct manifest *manifest, const char *key, size_t size, const char *data) {
    assert(!manifest_find(manifest, key));
    struct piece *piece = memory_zeroed(sizeof *piece);
    *piece = (struct piece){.size = size,
                            .index = HASH_COUNT(manifest->pieces),
                            .place = data ? PIECE_INLINE : PIECE_OWN,
                            .data = data ? memory_copy(data, size) : NULL};
    memcpy(piece->key, key, GUEST_KEY_BYTES);
    HASH_ADD(hh, manifest->pieces, key, GUEST_KEY_BYTES, piece);
    manifest->inline_bytes += data ? size : 0;
    return piece;
}

void manifest_append(struct manifest *manifest, struct piece *piece) {
    size_t count = manifest->count++;
    if ((count & (count - 1)) == 0)
        manifest->order = (struct piece **)must(realloc((void *)manifest->order, (2 * count + 1) * sizeof(void *)));
    manifest->order[count] = piece;
    manifest->total_bytes += (int64_t)piece->size;
}

bool manifest_same_content(const struct manifest *one, const struct manifest *other) {
    bool same = one->count == other->count;
    for (size_t i = 0; same && i < one->count; i++)
        same = memcmp(one->order[i]->key, other->order[i]->key, GUEST_KEY_BYTES) == 0;
    return same;
}

static int append_packed(void *buffer, const char *bytes, size_t len) {
    buffer_append(buffer, bytes, len);
    return 0;
}

/* The two lists are packed directly. A value for each member would cost more than the rest of a save that has little
 * to store. */
static json_t *encode_pieces(const struct manifest *manifest) {
    scoped_buffer struct buffer bytes = {0};
    msgpack_packer packer;
    msgpack_packer_init(&packer, &bytes, append_packed);
    msgpack_pack_array(&packer, HASH_COUNT(manifest->pieces));
    for (const struct piece *piece = manifest->pieces; piece; piece = piece->hh.next) {
        msgpack_pack_array(&packer, 4);
        msgpack_pack_bin_with_body(&packer, piece->key, GUEST_KEY_BYTES);
        msgpack_pack_uint64(&packer, piece->size);
        msgpack_pack_int(&packer, (int)piece->place);
        if (piece->data)
            msgpack_pack_bin_with_body(&packer, piece->data, piece->size);
        else
            msgpack_pack_str_with_body(&packer, piece->sha256, strlen(piece->sha256));
    }
    return value_opaque(bytes.data, bytes.len);
}

static json_t *encode_order(const struct manifest *manifest) {
    scoped_buffer struct buffer bytes = {0};
    msgpack_packer packer;
    msgpack_packer_init(&packer, &bytes, append_packed);
    msgpack_pack_array(&packer, manifest->count);
    for (size_t i = 0; i < manifest->count; i++)
        msgpack_pack_uint64(&packer, manifest->order[i]->index);
    return value_opaque(bytes.data, bytes.len);
}

void manifest_encode(const struct manifest *manifest, struct buffer *out) {
    char salt[SALT_DIGITS + 1];
    random_hex(salt, SALT_DIGITS);
    scoped_json json_t *map =
        value_pack("{sssiss*sssbsIsoso}", "format", FORMAT, "version", manifest->image ? IMAGE_VERSION : PLAIN_VERSION,
                   "image", manifest->image, "salt", salt, "shared", manifest->shared, "fresh_ms",
                   (json_int_t)manifest->fresh_ms, "pieces", encode_pieces(manifest), "order", encode_order(manifest));
    if (manifest->snapshot)
        json_object_set_new(map, "snapshot", stored_snapshot_encode(manifest->snapshot));
    codec_encode(ENCODING_MSGPACK, map, out);
}

void object_encode(const char *data, size_t len, struct buffer *out) {
    char salt[SALT_DIGITS + 1];
    random_hex(salt, SALT_DIGITS);
    buffer_printf(out, OBJECT_MAGIC "%s", salt);
    buffer_append(out, data, len);
}

static struct piece *decode_piece(struct manifest *manifest, const json_t *row) {
    size_t key_len, len;
    const char *key = value_bytes(json_array_get(row, 0), &key_len);
    const char *content = value_bytes(json_array_get(row, 3), &len);
    json_int_t size = json_integer_value(json_array_get(row, 1)), place = json_integer_value(json_array_get(row, 2));
    if (key_len != GUEST_KEY_BYTES || manifest_find(manifest, key) || !content || size <= 0 ||
        size > (json_int_t)GUEST_PIECE_MAX_BYTES)
        return NULL;
    if (place == PIECE_INLINE)
        return len == (size_t)size ? manifest_define(manifest, key, len, content) : NULL;
    if ((place != PIECE_OWN && place != PIECE_SHARED) || len != 64 || strspn(content, "0123456789abcdef") != len)
        return NULL;
    struct piece *piece = manifest_define(manifest, key, (size_t)size, NULL);
    piece->place = (enum piece_place)place;
    memcpy(piece->sha256, content, len);
    return piece;
}

static bool decode_pieces(struct manifest *manifest, const json_t *rows, const json_t *order) {
    size_t count = json_array_size(rows);
    bool sound = count && count <= json_array_size(order) && json_array_size(order) <= MANIFEST_MAX_PIECES;
    struct piece **pieces = (struct piece **)memory_zeroed((count + 1) * sizeof(void *));
    for (size_t i = 0; sound && i < count; i++)
        sound = (pieces[i] = decode_piece(manifest, json_array_get(rows, i))) != NULL;
    for (size_t i = 0; sound && i < json_array_size(order); i++) {
        const json_t *index = json_array_get(order, i);
        sound = json_is_integer(index) && (size_t)json_integer_value(index) < count;
        if (sound)
            manifest_append(manifest, pieces[json_integer_value(index)]);
    }
    free((void *)pieces);
    return sound;
}

struct manifest *manifest_decode(const void *bytes, size_t len, struct error *err) {
    scoped_json json_t *map = codec_decode(ENCODING_MSGPACK, bytes, len, err);
    int64_t version = value_has_text(map, "format", FORMAT) ? value_get_int(map, "version", 0) : 0;
    if (version > IMAGE_VERSION) {
        error_set(err, ERROR_TRANSIENT, "it has version %lld, and this worker reads %d", (long long)version,
                  IMAGE_VERSION);
        return NULL;
    }
    struct manifest *manifest = manifest_new();
    manifest->shared = value_get_flag(map, "shared");
    manifest->fresh_ms = value_get_int(map, "fresh_ms", -1);
    text_replace(&manifest->image, value_get_text(map, "image"));
    manifest->snapshot = stored_snapshot_decode(value_get(map, "snapshot"));
    if (version == (manifest->image ? IMAGE_VERSION : PLAIN_VERSION) && manifest->fresh_ms >= 0 &&
        decode_pieces(manifest, value_get(map, "pieces"), value_get(map, "order")))
        return manifest;
    manifest_release(manifest);
    error_set(err, ERROR_GONE, "it is not a checkpoint");
    return NULL;
}

int object_verify(const void *bytes, size_t len, const char *sha256, struct error *err) {
    char found[65];
    digest_sha256_hex(found, bytes, len);
    return strcmp(found, sha256) == 0 ? 0 : error_set(err, ERROR_GONE, "the object %.64s is damaged", sha256);
}

const char *object_name_of(const char *uri) {
    const char *slash = strrchr(uri, '/');
    return slash ? slash + 1 : uri;
}

struct error object_read_error(const struct error *err) {
    struct error meant = *err;
    meant.kind = err->kind == ERROR_GONE || err->kind == ERROR_INVALID ? ERROR_GONE : ERROR_TRANSIENT;
    return meant;
}
