#include "worker/store/credentials.h"

#include <pthread.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/backoff.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/outages.h"

/* Avoids a busy loop: an agent may return the same credentials until they are about to expire. */
#define RENEWAL_MIN_MS 1000
#define RETRY_MAX_MS 5000
#define REREAD_MS 60000 /* For those that do not say when they expire. */

struct credentials {
    struct credential_source source;

    pthread_mutex_t lock; /* Guards what follows, and is not held during a renewal. */
    pthread_cond_t renewed;
    bool renewing, refused;
    struct aws_credentials keys;
    int64_t asked_at_ms, renew_at_ms, expires_at_ms; /* By the steady clock. */
    unsigned failures;
    struct error failure; /* Of the last renewal, or of no kind. */
};

static bool are_live(const struct credentials *self) {
    return self->keys.key_id && clock_steady_ms() < self->expires_at_ms;
}

static bool are_same(const struct aws_credentials *one, const struct aws_credentials *other) {
    return one->key_id && strcmp(one->key_id, other->key_id) == 0 && strcmp(one->secret, other->secret) == 0 &&
           strcmp(one->token ? one->token : "", other->token ? other->token : "") == 0;
}

/* Takes keys. */
static void adopt(struct credentials *self, struct aws_credentials keys, int64_t lifetime_ms) {
    bool expires = lifetime_ms != CREDENTIALS_NO_EXPIRY;
    aws_credentials_clear(&self->keys);
    self->keys = keys;
    self->expires_at_ms = expires ? clock_steady_ms() + lifetime_ms : INT64_MAX;
    self->renew_at_ms = clock_steady_ms() + (expires ? MAX(lifetime_ms / 2, RENEWAL_MIN_MS) : REREAD_MS);
    self->failures = 0;
    self->failure = (struct error){0};
}

static void log_renewal(const struct credentials *self, int64_t lifetime_ms) {
    char expires[CLOCK_TEXT_SIZE] = "";
    if (lifetime_ms != CREDENTIALS_NO_EXPIRY)
        clock_format(expires, clock_wall_ms() + lifetime_ms);
    log_info("store_credentials", "{ssss*}", "source", credential_source_name(&self->source), "expires_at",
             *expires ? expires : NULL);
}

/* Call it with the lock, which it lets go of meanwhile. */
static void renew(struct credentials *self, const atomic_bool *abandon) {
    struct aws_credentials keys = {0};
    int64_t lifetime_ms;
    struct error err;
    self->renewing = true;
    pthread_mutex_unlock(&self->lock);
    int result = credential_source_read(&self->source, abandon, &keys, &lifetime_ms, &err);
    pthread_mutex_lock(&self->lock);
    self->renewing = false;
    self->asked_at_ms = clock_steady_ms();
    if (result == 0) {
        if (self->failures || !are_same(&self->keys, &keys))
            log_renewal(self, lifetime_ms);
        adopt(self, keys, lifetime_ms);
    } else {
        if (!*abandon && strcmp(self->failure.message, err.message) != 0)
            log_warn("store_credentials_failed", "{ss}", "error", err.message);
        outages_count("store");
        self->failure = err;
        self->renew_at_ms = self->asked_at_ms + backoff_ms(self->failures++, RETRY_MAX_MS);
    }
    pthread_cond_broadcast(&self->renewed);
}

static void copy_keys(const struct credentials *self, struct aws_credentials *keys) {
    text_replace(&keys->key_id, self->keys.key_id);
    text_replace(&keys->secret, self->keys.secret);
    text_replace(&keys->token, self->keys.token);
}

int credentials_get(struct credentials *self, const atomic_bool *abandon, struct aws_credentials *keys,
                    struct error *err) {
    pthread_mutex_lock(&self->lock);
    if (!self->renewing && clock_steady_ms() >= self->renew_at_ms)
        renew(self, abandon);
    while (self->renewing && (self->refused || !are_live(self)))
        pthread_cond_wait(&self->renewed, &self->lock);
    bool live = are_live(self);
    if (live)
        copy_keys(self, keys);
    else if (self->failure.kind)
        *err = self->failure;
    else
        error_set(err, ERROR_TRANSIENT, "S3's credentials have expired");
    pthread_mutex_unlock(&self->lock);
    return live ? 0 : -1;
}

int64_t credentials_peek(struct credentials *self, struct aws_credentials *keys) {
    pthread_mutex_lock(&self->lock);
    int64_t left_ms = self->keys.key_id ? MAX(self->expires_at_ms - clock_steady_ms(), 0) : 0;
    if (left_ms > 0)
        copy_keys(self, keys);
    pthread_mutex_unlock(&self->lock);
    return left_ms;
}

void credentials_accepted(struct credentials *self, const struct aws_credentials *keys) {
    pthread_mutex_lock(&self->lock);
    if (self->refused && are_same(&self->keys, keys))
        self->refused = false;
    pthread_mutex_unlock(&self->lock);
}

void credentials_refused(struct credentials *self, const struct aws_credentials *keys, const struct error *why) {
    pthread_mutex_lock(&self->lock);
    if (are_same(&self->keys, keys)) {
        if (!self->refused)
            log_warn("store_credentials_failed", "{ss}", "error", why->message);
        self->refused = true;
        self->renew_at_ms = MIN(self->renew_at_ms, self->asked_at_ms + RETRY_MAX_MS);
    }
    pthread_mutex_unlock(&self->lock);
}

const char *credentials_trouble(struct credentials *self) {
    pthread_mutex_lock(&self->lock);
    const char *trouble = !self->keys.key_id ? "waiting for the store's credentials"
                          : !are_live(self)  ? "the store's credentials have expired, and could not be renewed"
                          : self->refused    ? "the store refuses its credentials"
                                             : NULL;
    pthread_mutex_unlock(&self->lock);
    return trouble;
}

const struct credential_source *credentials_source(const struct credentials *self) {
    return &self->source;
}

static int read_first(struct credentials *self, struct error *err) {
    struct aws_credentials keys = {0};
    int64_t lifetime_ms;
    if (credential_source_read(&self->source, NULL, &keys, &lifetime_ms, err) < 0)
        return -1;
    adopt(self, keys, lifetime_ms);
    return 0;
}

struct credentials *credentials_open(const struct aws_config *config, struct error *err) {
    struct credentials *self = memory_zeroed(sizeof *self);
    if (pthread_mutex_init(&self->lock, NULL) || pthread_cond_init(&self->renewed, NULL))
        abort();
    if (credential_source_find(&self->source, config, err) == 0 && (self->source.url || read_first(self, err) == 0))
        return self;
    credentials_close(self);
    return NULL;
}

void credentials_close(struct credentials *self) {
    if (!self)
        return;
    credential_source_clear(&self->source);
    aws_credentials_clear(&self->keys);
    pthread_cond_destroy(&self->renewed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}
