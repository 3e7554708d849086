/* Simulated time and chance. The linker puts these in place of the real clock and random numbers. */
#include <stdarg.h>
#include <stdio.h>

#include "tests/simulation/sim.h"

#define MAX_EVENTS 65536

struct event {
    int64_t at_ms;
    uint64_t serial;
    struct node *node;
    event_fn *fn;
    void *arg;
};

struct sim sim;
bool sim_verbose;
static struct event events[MAX_EVENTS]; /* The next is last. */
static size_t event_count;
static uint64_t serials, random_state;
static struct buffer allocations;
static json_t *kept;

static void insert(struct event event) {
    if (event_count == MAX_EVENTS)
        abort();
    size_t at = event_count++;
    for (; at && (events[at - 1].at_ms < event.at_ms ||
                  (events[at - 1].at_ms == event.at_ms && events[at - 1].serial < event.serial));
         at--)
        events[at] = events[at - 1];
    events[at] = event;
}

void sim_after(int64_t delay_ms, struct node *node, event_fn *fn, void *arg) {
    insert((struct event){sim.now_ms + (delay_ms > 0 ? delay_ms : 0), serials++, node, fn, arg});
}

bool sim_step(void) {
    if (!event_count)
        return false;
    struct event event = events[--event_count];
    sim.now_ms = event.at_ms;
    if (event.node && event.node->frozen_until_ms > sim.now_ms) {
        event.at_ms = event.node->frozen_until_ms;
        insert(event);
    } else {
        event.fn(event.arg);
    }
    return true;
}

void sim_seed(uint64_t seed) {
    random_state = seed;
}

static uint64_t next_random(void) { /* SplitMix64 */
    uint64_t mixed = random_state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
}

int64_t sim_between(int64_t least, int64_t most) {
    return least + (int64_t)(next_random() % (uint64_t)(most - least + 1));
}

bool sim_chance(int percent) {
    return sim_between(0, 99) < percent;
}

int64_t sim_latency_ms(void) {
    return sim_between(1, sim_chance(10) ? 40 : 4);
}

void *sim_allocate(size_t size) {
    void *block = memory_zeroed(size);
    buffer_append(&allocations, (const void *)&block, sizeof block);
    return block;
}

json_t *sim_keep(json_t *value) {
    if (!kept)
        kept = json_array();
    json_array_append_new(kept, must(value));
    return value;
}

void sim_release(void) {
    for (size_t i = 0; i < allocations.len / sizeof(void *); i++)
        free(((void **)allocations.data)[i]);
    buffer_free(&allocations);
    json_decref(kept);
    kept = NULL;
}

const struct error *sim_error(enum error_kind kind) {
    static struct error errors[ERROR_FULL + 1];
    errors[kind] = (struct error){kind, "a simulated fault"};
    return &errors[kind];
}

void sim_violation(const char *format, ...) {
    if (sim.violation[0])
        return;
    va_list args;
    va_start(args, format);
    (void)vsnprintf(sim.violation, sizeof sim.violation, format, args);
    va_end(args);
    sim_trace("VIOLATION %s", sim.violation);
}

void sim_trace(const char *format, ...) {
    if (!sim_verbose)
        return;
    va_list args;
    va_start(args, format);
    printf("%6lld ", (long long)(sim.now_ms - sim.began_at_ms));
    vprintf(format, args);
    putchar('\n');
    va_end(args);
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names.
int64_t __wrap_clock_steady_ms(void);
int64_t __wrap_clock_wall_ms(void);
void __wrap_random_bytes(void *out, size_t len);
void __wrap_random_hex(char *out, size_t digits);

int64_t __wrap_clock_steady_ms(void) {
    return sim.now_ms;
}

int64_t __wrap_clock_wall_ms(void) {
    return sim.now_ms;
}

void __wrap_random_bytes(void *out, size_t len) {
    for (size_t i = 0; i < len; i++)
        ((uint8_t *)out)[i] = (uint8_t)next_random();
}

void __wrap_random_hex(char *out, size_t digits) {
    for (size_t i = 0; i < digits; i++)
        out[i] = "0123456789abcdef"[next_random() % 16];
    out[digits] = '\0';
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
