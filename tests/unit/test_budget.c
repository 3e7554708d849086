/* Which waiting jobs are held in memory, and the order in which deferred ones return. */
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "tests/unit/check.h"
#include "tests/unit/dice.h"
#include "worker/fleet/kafka/budget.h"
#include "worker/fleet/kafka/offsets.h"

#define RECORDS 20000
#define SESSIONS 300
#define LARGEST (64 * KIB)

static void offsets_come_back_in_order(void **state) {
    static int64_t pushed[RECORDS];
    struct offsets offsets = {0};
    struct dice dice = {1};
    size_t in = 0, out = 0;
    int64_t next = 0;
    while (out < RECORDS) {
        for (size_t n = dice_below(&dice, 400); n && in < RECORDS; n--) {
            bool long_runs = in / 2000 % 2;
            next += dice_below(&dice, long_runs ? 300 : 2) ? 0 : (int64_t)1 << dice_below(&dice, 40);
            offsets_push(&offsets, pushed[in++] = next++);
        }
        struct offsets_cursor cursor = offsets.first;
        for (size_t i = out; i < in; i++, offsets_advance(&offsets, &cursor))
            assert_int_equal(cursor.offset, pushed[i]);
        for (size_t n = dice_below(&dice, 380); n && out < in; n--, out++)
            offsets_pop(&offsets);
        assert_int_equal(offsets.count, in - out);
    }
    assert_null(offsets.runs.data);
}

static void a_run_takes_a_few_bytes_however_long(void **state) {
    struct offsets offsets = {0};
    for (int64_t offset = 0; offset < 1000000; offset++)
        if (offset != 10)
            offsets_push(&offsets, offset);
    assert_int_equal(offsets.runs.len, 4);
    offsets_clear(&offsets);
    for (int64_t offset = 0; offset < 1000; offset++)
        offsets_push(&offsets, offset * 100);
    assert_int_equal(offsets.runs.len, 2 * 999);
    offsets_clear(&offsets);
}

/* One partition, whose jobs are answered in any order that their sessions allow. */
static struct scene {
    struct budget_limits limits;
    struct budget *budget;
    struct budget_partition *partition;
    struct planned {
        int session, user; /* Session 0 is none. */
        size_t size;
        bool given, answered;
        struct budget_charge charge;
    } jobs[RECORDS];
    int64_t read, last_given[SESSIONS];
    size_t given, held_bytes;
} scene;

static void set_up(struct budget_limits limits) {
    memset(&scene, 0, sizeof scene);
    scene.limits = limits;
    scene.budget = budget_open(&scene.limits);
    scene.partition = budget_partition_open(scene.budget);
}

/* Lent until the next call. */
static const struct record *record_at(int64_t offset) {
    static char key[16], value[LARGEST];
    static struct record record;
    const struct planned *job = &scene.jobs[offset];
    int key_len = snprintf(key, sizeof key, "%d", job->session);
    (void)snprintf(value, sizeof value, "{\"session\":%s,\"user\":\"u%d\"}", job->session ? key : "null", job->user);
    record =
        (struct record){.place.offset = offset,
                        .message = {.key = key, .key_len = (size_t)key_len, .value = value, .value_len = job->size}};
    return &record;
}

static void note_given(int64_t offset) {
    struct planned *job = &scene.jobs[offset];
    assert_false(job->given);
    assert_true(!job->session || offset >= scene.last_given[job->session]);
    scene.last_given[job->session] = offset;
    job->given = true;
    scene.given++;
    scene.held_bytes += (size_t)job->charge.bytes;
    assert_true(scene.held_bytes <= scene.limits.record_bytes + (scene.limits.startable + 1) * (LARGEST + 2 * KIB));
}

static bool arrive(int session, int user, size_t size) {
    int64_t offset = scene.read++;
    scene.jobs[offset] = (struct planned){.session = session, .user = user, .size = size};
    if (budget_admit(scene.partition, record_at(offset), &scene.jobs[offset].charge))
        note_given(offset);
    return scene.jobs[offset].given;
}

static void fetch(void) {
    struct budget_candidate candidates[100];
    size_t count = budget_list_candidates(scene.partition, candidates, COUNT_OF(candidates), MIB);
    for (const struct budget_candidate *candidate = candidates; candidate < candidates + count; candidate++) {
        struct budget_charge charge;
        if (budget_take(candidate, record_at(candidate->offset), &charge)) {
            scene.jobs[candidate->offset].charge = charge;
            note_given(candidate->offset);
        }
    }
}

static void answer(struct planned *job) {
    if (!job->given || job->answered)
        return;
    job->answered = true;
    scene.held_bytes -= (size_t)job->charge.bytes;
    budget_release(scene.partition, &job->charge);
}

static void check_deferred(void) {
    int64_t lowest = INT64_MAX;
    size_t bytes = 0;
    for (int64_t offset = scene.read - 1; offset >= 0; offset--) {
        const struct planned *job = &scene.jobs[offset];
        lowest = job->given ? lowest : offset;
        bytes += job->given ? 0 : job->size + 1 + (job->session > 9) + (job->session > 99);
    }
    assert_int_equal(budget_lowest_deferred(scene.partition), lowest);
    assert_int_equal(budget_deferred(scene.budget).records, (size_t)scene.read - scene.given);
    assert_int_equal(budget_deferred(scene.budget).bytes, bytes);
}

static void answer_all_and_close(void) {
    for (size_t given_before = SIZE_MAX; scene.given != given_before;) {
        given_before = scene.given;
        for (int64_t offset = 0; offset < scene.read; offset++)
            answer(&scene.jobs[offset]);
        for (int i = 0; i < 50; i++)
            fetch();
        check_deferred();
    }
    assert_int_equal(scene.given, scene.read);
    budget_partition_close(scene.partition);
    budget_close(scene.budget);
}

static void each_job_is_held_once_in_its_sessions_order_and_memory_is_bounded(void **state) {
    for (uint64_t seed = 1; seed <= 12; seed++) {
        struct dice dice = {seed};
        set_up((struct budget_limits){(size_t)64 * KIB << seed % 4, MIB, 1 + seed % 3});
        for (int i = 0; i < 3000; i++) {
            int session = (int)dice_below(&dice, dice_below(&dice, 2) ? 4 : SESSIONS);
            arrive(session, session ? session % 3 : (int)dice_below(&dice, 3), dice_below(&dice, 50) ? 50 : LARGEST);
            for (int tries = 0; tries < 3; tries++)
                answer(&scene.jobs[dice_below(&dice, (size_t)scene.read)]);
            if (!dice_below(&dice, 20))
                fetch();
        }
        check_deferred();
        assert_true(scene.given < 2500);
        answer_all_and_close();
    }
}

static void blocked_sessions_and_floods_leave_room_for_every_newcomer(void **state) {
    set_up((struct budget_limits){4 * MIB, MIB, 1});
    for (int session = 1; session <= 50; session++)
        for (int i = 0; i < 200; i++)
            assert_true(arrive(session, 0, i % 2 ? LARGEST : 50) || i);
    for (int session = 51; session < SESSIONS - 2; session++)
        assert_true(arrive(session, 0, 50));
    for (int user = 0; user < 10; user++)
        for (int i = 0; i < 900; i++)
            assert_true(arrive(0, user, 50) || i);
    assert_false(scene.jobs[scene.read - 1].given);
    assert_true(arrive(SESSIONS - 2, 0, 50));
    assert_true(arrive(SESSIONS - 1, 99, LARGEST));
    answer_all_and_close();
}

static void a_flood_holds_three_quarters_of_the_memory(void **state) {
    set_up((struct budget_limits){4 * MIB, MIB, 1});
    for (int i = 0; i < 5000; i++)
        arrive(0, 0, 50);
    assert_in_range(scene.held_bytes, 3 * MIB, 4 * MIB);
    answer_all_and_close();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(offsets_come_back_in_order),
        cmocka_unit_test(a_run_takes_a_few_bytes_however_long),
        cmocka_unit_test(each_job_is_held_once_in_its_sessions_order_and_memory_is_bounded),
        cmocka_unit_test(blocked_sessions_and_floods_leave_room_for_every_newcomer),
        cmocka_unit_test(a_flood_holds_three_quarters_of_the_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
