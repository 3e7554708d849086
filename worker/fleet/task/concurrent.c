#include "worker/fleet/task/concurrent.h"

#include "common/base/clock.h"
#include "common/wire/reply.h"
#include "worker/fleet/task/claim.h"

/* Whether a second run, in another sandbox, could be noticed. */
static bool has_effect(const struct job *job) {
    static const char *const actions[] = {"stdin", "data", "signal", "terminal"};
    for (size_t i = 0; i < COUNT_OF(actions); i++)
        if (value_get(job->body, actions[i]))
            return true;
    return op_traits(job->op)->changes_state || value_get_flag(job->body, "close_stdin");
}

static int64_t wait_ms(struct task *task) {
    return (int64_t)(json_number_value(value_get(task_job(task)->body, "wait_s")) * 1000);
}

static int64_t waited_ms(const struct task *task) {
    int64_t waited = clock_wall_ms() - task->received_at_ms;
    return waited > 0 ? waited : 0;
}

void concurrent_add_args(struct task *task, json_t *args) {
    const struct job *job = task_job(task);
    json_object_update_new(args, value_pack("{sbsbsIsI}", "has_effect", has_effect(job), "is_optional",
                                            !op_traits(job->op)->concurrent, "wait_ms", (json_int_t)wait_ms(task),
                                            "waited_ms", (json_int_t)waited_ms(task)));
}

void concurrent_shorten_wait(struct task *task) {
    json_t *wait_s = value_get(task_job(task)->body, "wait_s");
    if (!wait_s)
        return;
    if (!task->wait_ends_at_ms)
        task->wait_ends_at_ms = task->received_at_ms + wait_ms(task);
    int64_t left_ms = task->wait_ends_at_ms - clock_wall_ms();
    json_real_set(wait_s, left_ms > 0 ? (double)left_ms / 1000 : 0);
}

enum task_event concurrent_judge_failure(struct task *task, const struct error *why, bool started) {
    struct claim *claim = task->claim;
    claim_close_run(task);
    observer_detach(&task->observer);
    task->hinted = false;
    if (task_failing_for_ms(task) >= task->tenant->context->settings->unreachable_timeout_ms) {
        bool unknown = started && has_effect(task_job(task));
        claim->result = result_failure(unknown ? "interrupted" : "unavailable", "SandboxUnreachable", why->message);
        claim->ending = value_pack("{sOsb}", "refusal", claim->result, "uses_id", unknown);
    } else if (why->kind == ERROR_GONE) {
        claim->ending = value_pack("{sssb}", "cause", "SandboxGone", "unstarted", !started);
    }
    return claim->ending ? EVENT_GIVEN_UP : EVENT_DISCONNECTED;
}
