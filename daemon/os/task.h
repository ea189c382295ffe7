/* Slow work that must not hold up the loop: a thread each, with its end reported in the loop. */
#ifndef SB_OS_TASK_H
#define SB_OS_TASK_H

#include <pthread.h>

#include "daemon/os/loop.h"

struct task {
    void (*work)(struct task *task); /* touches nothing that the loop does */
    void (*on_done)(struct task *task);
    struct watcher finished;
    pthread_t thread;
    LIST_ENTRY(task) link;
};

/* False if no thread can be had. */
bool task_try_start(struct task *task);
/* Runs both steps before it returns. */
void task_run_here(struct task *task);

/* Waits for every task, other than the blocking ones below. */
void tasks_finish(void);

/*
 * A call that may never return and cannot be interrupted: a look-up of a name or a user, or a read
 * from a hung file system. The daemon stops waiting at a deadline, and never waits at its exit.
 * The thread may outlive whoever started it, so allocate the task with all that `work` touches.
 */
struct blocking_task {
    void (*work)(struct blocking_task *task);
    /* Called once, from the loop. If it timed out, `work` still runs: read none of its results. */
    void (*on_done)(struct blocking_task *task, bool timed_out);
    /* Frees the task, when `work` has returned and after on_done. */
    void (*release)(struct blocking_task *task);
    struct task thread;
    struct timer deadline;
};

/* For each `work` function, so that hung calls of one sort leave room for the others. */
#define MAX_BLOCKING_TASKS 64

/* False if too many are running, or no thread can be had. The caller then still owns the task. */
bool blocking_task_start(struct blocking_task *task, int64_t timeout_ns);
/* Only before on_done, which is then never called. The task is still released. */
void blocking_task_cancel(struct blocking_task *task);
/* At exit, once the loop has stopped. */
void blocking_tasks_abandon(void);

#endif
