/* Putting `submit`'s results back in the order of their jobs. */

#include "common/base/memory.h"
#include "tests/unit/check.h"
#include "tests/unit/dice.h"
#include "worker/cli/reorder.h"

#define ITEMS 3000
#define PLACES 16

static void describe(struct buffer *text, uint64_t place) {
    buffer_printf(text, "%*d", (int)(place % 90), (int)place);
}

static void shuffle_through(void) {
    struct reorder *reorder = reorder_open((struct reorder_limits){PLACES, 100, 500});
    struct dice dice = {7};
    uint64_t open[PLACES], given = 0, taken = 0;
    size_t count = 0;
    while (taken < ITEMS) {
        while (given < ITEMS && !reorder_is_full(reorder))
            assert_int_equal(open[count++] = reorder_reserve(reorder), given++);
        if (!count)
            abort(); /* Full, though nothing is awaited. */
        size_t pick = dice_below(&dice, count);
        scoped_buffer struct buffer text = {0};
        describe(&text, open[pick]);
        reorder_fill(reorder, open[pick], (int64_t)open[pick], text.data, text.len);
        open[pick] = open[--count];
        for (int64_t tag;; taken++) {
            scoped_buffer struct buffer found = {0};
            scoped_buffer struct buffer expected = {0};
            if (reorder_take(reorder, &tag, &found, &(struct error){0}) != 1)
                break;
            describe(&expected, taken);
            assert_int_equal(tag, taken);
            assert_string_equal(found.data, expected.data);
        }
    }
    assert_true(reorder_is_empty(reorder));
    reorder_close(reorder);
}

static bool is_full_after(size_t bytes) {
    struct reorder *reorder = reorder_open((struct reorder_limits){PLACES, 100, 500});
    scoped_text char *zeroes = memory_zeroed(bytes);
    reorder_reserve(reorder);
    reorder_fill(reorder, reorder_reserve(reorder), 0, zeroes, bytes);
    bool full = reorder_is_full(reorder);
    reorder_close(reorder);
    return full;
}

static void items_come_back_in_order_through_the_file(void **state) {
    setenv("TMPDIR", "/tmp", 1);
    shuffle_through();
    assert_false(is_full_after(500));
    assert_true(is_full_after(501));
}

static void without_a_file_nothing_is_lost_and_it_is_full_sooner(void **state) {
    setenv("TMPDIR", "/dev/null/none", 1);
    shuffle_through();
    assert_false(is_full_after(100));
    assert_true(is_full_after(101));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(items_come_back_in_order_through_the_file),
        cmocka_unit_test(without_a_file_nothing_is_lost_and_it_is_full_sooner),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
