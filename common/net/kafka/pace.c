#include "common/net/kafka/pace.h"

#include <pthread.h>
#include <sys/param.h>

#include "common/base/clock.h"

#define PERIOD_US 50000
/* Even the shortest wait includes the pauses of two fetches. With a smaller number, they would keep the pace up. */
#define WAIT_PER_PACE 3
#define LEAST_GATHERED 2 /* Records, or the delay would save nothing. */

/* The jobs of one period set the pace of the next. */
static struct {
    int64_t began_us, pace_us;
    int64_t jobs, shortest_wait_us;
} period;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The shortest wait counts, so that a long queue sets no pace while quick cells keep coming beside it. */
static void turn_period(void) {
    int64_t now_us = clock_steady_us(), length_us = now_us - period.began_us;
    if (length_us < PERIOD_US)
        return;
    int64_t pace = MIN(period.shortest_wait_us / WAIT_PER_PACE, PACE_MAX_US);
    bool is_recent = length_us < 2L * PERIOD_US;
    period.pace_us = is_recent && period.jobs * pace >= LEAST_GATHERED * length_us ? pace : 0;
    period.began_us = now_us;
    period.jobs = 0;
}

void pace_note_result(const json_t *result, int64_t since_sent_us) {
    double ran_us = json_number_value(value_get(result, "execution_time")) * 1e6;
    int64_t waited_us = ran_us >= 0 && ran_us < (double)since_sent_us ? since_sent_us - (int64_t)ran_us : 0;
    pthread_mutex_lock(&lock);
    turn_period();
    period.shortest_wait_us = period.jobs++ ? MIN(period.shortest_wait_us, waited_us) : waited_us;
    pthread_mutex_unlock(&lock);
}

int64_t pace_us(void) {
    pthread_mutex_lock(&lock);
    turn_period();
    int64_t pace = period.pace_us;
    pthread_mutex_unlock(&lock);
    return pace;
}
