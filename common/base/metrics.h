/* Prometheus's text format. A counter or a gauge is a plain number that its owner keeps and writes when scraped. */
#pragma once

#include <stdint.h>

#include "common/base/buffer.h"

#define METRICS_MEDIA_TYPE "text/plain; version=0.0.4; charset=utf-8"
#define HISTOGRAM_BUCKETS 17

/* Names and values in turn. Where a function takes labels, NULL is none. */
#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Counts durations from 1 ms to 5 min. A zeroed struct is an empty histogram. */
struct histogram {
    uint64_t buckets[HISTOGRAM_BUCKETS], count;
    double sum_s;
};

void histogram_observe(struct histogram *histogram, double seconds);

/* Once for each name, before its samples. type is "counter", "gauge" or "histogram"; help is one plain line. */
void metrics_describe(struct buffer *out, const char *name, const char *type, const char *help);
void metrics_sample(struct buffer *out, const char *name, const char *const *labels, double value);
void metrics_histogram(struct buffer *out, const char *name, const char *const *labels,
                       const struct histogram *histogram);
/* Describes and writes a metric that has no labels. */
void metrics_single(struct buffer *out, const char *name, const char *type, const char *help, double value);
