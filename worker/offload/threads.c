#include "worker/offload/threads.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

struct task {
    task_fn *work, *done;
    void *arg;
    int64_t due_ms; /* By the steady clock, or 0 for at once. */
    struct task *prev, *next;
};

struct threads {
    uv_async_t wake; /* Keeps the loop alive only while a task is pending. */
    size_t limit, started, pending;
    pthread_t *ids;
    atomic_bool stopping;
    task_fn *closed;
    void *closed_arg;

    pthread_mutex_t lock; /* Guards what follows. */
    pthread_cond_t changed;
    struct task *waiting, *finished;
    bool leave;
};

/* The first task that is due. Otherwise it waits until there may be one, and returns NULL. */
static struct task *await_task(struct threads *threads) {
    int64_t now_ms = clock_steady_ms(), soonest_ms = INT64_MAX;
    for (struct task *task = threads->waiting; task; task = task->next) {
        if (task->due_ms <= now_ms || threads->stopping)
            return task;
        soonest_ms = task->due_ms < soonest_ms ? task->due_ms : soonest_ms;
    }
    if (threads->waiting)
        pthread_cond_clockwait(&threads->changed, &threads->lock, CLOCK_MONOTONIC,
                               &(struct timespec){soonest_ms / 1000, soonest_ms % 1000 * 1000000});
    else
        pthread_cond_wait(&threads->changed, &threads->lock);
    return NULL;
}

static void *serve(void *arg) {
    struct threads *threads = arg;
    pthread_mutex_lock(&threads->lock);
    while (!threads->leave) {
        struct task *task = await_task(threads);
        if (!task)
            continue;
        DL_DELETE(threads->waiting, task);
        pthread_mutex_unlock(&threads->lock);
        task->work(task->arg);
        pthread_mutex_lock(&threads->lock);
        DL_APPEND(threads->finished, task);
        uv_async_send(&threads->wake);
    }
    pthread_mutex_unlock(&threads->lock);
    return NULL;
}

static void on_closed(uv_handle_t *handle) {
    struct threads *threads = handle->data;
    threads->closed(threads->closed_arg);
    pthread_cond_destroy(&threads->changed);
    pthread_mutex_destroy(&threads->lock);
    free(threads->ids);
    free(threads);
}

static void end_idle_threads(struct threads *threads) {
    pthread_mutex_lock(&threads->lock);
    threads->leave = true;
    pthread_cond_broadcast(&threads->changed);
    pthread_mutex_unlock(&threads->lock);
    for (size_t i = 0; i < threads->started; i++)
        pthread_join(threads->ids[i], NULL);
    uv_close((uv_handle_t *)&threads->wake, on_closed);
}

static void on_wake(uv_async_t *wake) {
    struct threads *threads = wake->data;
    pthread_mutex_lock(&threads->lock);
    struct task *finished = threads->finished, *task, *next;
    threads->finished = NULL;
    pthread_mutex_unlock(&threads->lock);
    DL_FOREACH_SAFE (finished, task, next) {
        task->done(task->arg);
        threads->pending--;
        free(task);
    }
    if (threads->pending)
        return;
    if (threads->stopping)
        end_idle_threads(threads);
    else
        uv_unref((uv_handle_t *)wake);
}

struct threads *threads_open(uv_loop_t *loop, size_t limit) {
    struct threads *threads = memory_zeroed(sizeof *threads);
    threads->limit = limit;
    threads->ids = memory_zeroed(limit * sizeof *threads->ids);
    if (pthread_mutex_init(&threads->lock, NULL) || pthread_cond_init(&threads->changed, NULL) ||
        uv_async_init(loop, &threads->wake, on_wake) < 0)
        abort();
    threads->wake.data = threads;
    uv_unref((uv_handle_t *)&threads->wake);
    return threads;
}

static void start_thread(struct threads *threads) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* Signals are the loop's, and SIGPIPE and SIGXFSZ become errors. */
    if (pthread_create(&threads->ids[threads->started], NULL, serve, threads) == 0)
        threads->started++;
    else if (!threads->started)
        abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static struct task *new_task(struct threads *threads, task_fn *work, task_fn *done, void *arg) {
    struct task *task = memory_zeroed(sizeof *task);
    *task = (struct task){.work = work, .done = done, .arg = arg};
    uv_ref((uv_handle_t *)&threads->wake);
    threads->pending++;
    return task;
}

void threads_run_after(struct threads *threads, int64_t delay_ms, task_fn *work, task_fn *done, void *arg) {
    struct task *task = new_task(threads, work, done, arg);
    task->due_ms = delay_ms > 0 ? clock_steady_ms() + delay_ms : 0;
    if (threads->pending > threads->started && threads->started < threads->limit)
        start_thread(threads);
    pthread_mutex_lock(&threads->lock);
    DL_APPEND(threads->waiting, task);
    /* Wake every idle thread for a delayed task, since any single one may be busy by the time it is due. */
    if (delay_ms > 0)
        pthread_cond_broadcast(&threads->changed);
    else
        pthread_cond_signal(&threads->changed);
    pthread_mutex_unlock(&threads->lock);
}

void threads_run(struct threads *threads, task_fn *work, task_fn *done, void *arg) {
    threads_run_after(threads, 0, work, done, arg);
}

void threads_defer(struct threads *threads, task_fn *done, void *arg) {
    struct task *task = new_task(threads, NULL, done, arg);
    pthread_mutex_lock(&threads->lock);
    DL_APPEND(threads->finished, task);
    pthread_mutex_unlock(&threads->lock);
    uv_async_send(&threads->wake);
}

const atomic_bool *threads_stopping(const struct threads *threads) {
    return &threads->stopping;
}

void threads_close(struct threads *threads, task_fn *closed, void *arg) {
    threads->closed = closed;
    threads->closed_arg = arg;
    threads->stopping = true;
    pthread_mutex_lock(&threads->lock);
    pthread_cond_broadcast(&threads->changed);
    pthread_mutex_unlock(&threads->lock);
    uv_ref((uv_handle_t *)&threads->wake);
    uv_async_send(&threads->wake);
}
