/* Stores an object on S3, unless it is there already. To send equal bytes again would take time, and some servers allow
 * only one write a second to a key. s3.h declares it. */
#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/store/s3.h"
#include "worker/store/xml.h"

/* An object that someone else has put under our name lacks this, and so is replaced. */
#define HASH_HEADER "x-amz-meta-sha256"

/* Threads with equal bytes take turns, so that the later ones find the object there. */
struct commit {
    const char *key;
    struct error
        outage; /* Set if an earlier commit of this key met an outage. Waiting again in each turn would take minutes. */
    struct commit *prev, *next;
};

/* A copy onto itself, which S3 makes without the bytes passing here. */
static int copy_in_place(const struct s3 *self, const char *key, struct error *err) {
    scoped_text char *start = text_format("/%s/", self->bucket), *source = s3_path_of(self, start, key);
    struct sigv4_request request = {.method = "PUT",
                                    .headers = PAIRS("x-amz-copy-source", source, "x-amz-metadata-directive", "REPLACE",
                                                     HASH_HEADER, strrchr(key, '/') + 1)};
    scoped_fetch struct fetch fetch = {.upload = &(struct spool){.fd = -1}};
    if (s3_request(self, key, request, &fetch, err) < 0)
        return -1;
    scoped_text char *code = xml_find(&fetch.body, "Code"); /* A copy can fail after its 200. */
    return code ? s3_refusal(self, &fetch, err) : 0;
}

int s3_renew(struct backend *base, const char *key, struct error *err) {
    struct attempts attempts = {.started_ms = clock_steady_ms()};
    while (copy_in_place((struct s3 *)base, key, err) < 0)
        if (!s3_should_retry(&attempts, err))
            return -1;
    return 0;
}

/* Succeeds if the object is there, and will now last for a whole TTL. */
static int reuse(const struct s3 *self, const char *key, int64_t size, const char *sha256, struct error *err) {
    scoped_fetch struct fetch fetch = {0};
    if (s3_request(self, key, (struct sigv4_request){.method = "HEAD"}, &fetch, err) < 0)
        return -1;
    if (strcmp(fetch_header(HASH_HEADER), sha256) != 0 || strtoll(fetch_header("content-length"), NULL, 10) != size)
        return error_set(err, ERROR_GONE, "another object has its name");
    /* Both headers are in whole seconds, rounded down. */
    int64_t age_ms = fetch_header_time_ms("date", clock_wall_ms()) + 1000 - fetch_header_time_ms("last-modified", 0);
    return age_ms <= self->artifact_slack_ms ? 0 : copy_in_place(self, key, err);
}

static int store_once(const struct s3 *self, const char *key, struct spool *spool, const char *sha256, bool look,
                      struct error *err) {
    if (look && reuse(self, key, spool->size, sha256, err) == 0)
        return 0;
    /* Other failures leave it to the PUT. Without the right to list, S3 answers 403 for an object that is absent. */
    if (look && err->kind == ERROR_TRANSIENT)
        return -1;
    scoped_fetch struct fetch fetch = {.upload = spool};
    struct sigv4_request request = {.method = "PUT", .headers = PAIRS(HASH_HEADER, sha256), .sha256 = sha256};
    return s3_request(self, key, request, &fetch, err);
}

static bool has_turn(const struct s3 *self, const struct commit *commit) {
    for (const struct commit *earlier = self->commits; earlier != commit; earlier = earlier->next)
        if (strcmp(earlier->key, commit->key) == 0)
            return false;
    return true;
}

static void await_turn(struct s3 *self, struct commit *commit) {
    pthread_mutex_lock(&self->lock);
    DL_APPEND(self->commits, commit);
    while (!has_turn(self, commit))
        pthread_cond_wait(&self->committed, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

static void end_turn(struct s3 *self, struct commit *commit, const struct error *outage) {
    pthread_mutex_lock(&self->lock);
    for (struct commit *later = commit->next; outage && later; later = later->next)
        if (strcmp(later->key, commit->key) == 0)
            later->outage = *outage;
    DL_DELETE(self->commits, commit);
    pthread_cond_broadcast(&self->committed);
    pthread_mutex_unlock(&self->lock);
}

int s3_commit(struct backend *base, const char *key, struct spool *spool, const char *sha256, struct error *err) {
    struct s3 *self = (struct s3 *)base;
    if (spool->size > OBJECT_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "an object on S3 may take at most 5 GiB");
    struct commit commit = {.key = key};
    await_turn(self, &commit);
    if (commit.outage.kind) {
        end_turn(self, &commit, NULL);
        *err = commit.outage;
        return -1;
    }
    /* A checkpoint's objects are salted, so one can be there only if the answer to our own PUT was lost. */
    bool look = !store_key_is_checkpoint(key);
    struct attempts attempts = {.started_ms = clock_steady_ms()};
    int result;
    do {
        result = store_once(self, key, spool, sha256, look || attempts.failed, err);
    } while (result < 0 && s3_should_retry(&attempts, err));
    end_turn(self, &commit, result < 0 && err->kind == ERROR_TRANSIENT ? err : NULL);
    return result;
}
