/* Slow work that must not hold up the loop: a thread each, with its end reported in the loop. */
#ifndef SB_TASK_H
#define SB_TASK_H

#include <pthread.h>

#include "daemon/loop.h"

struct task {
    void (*work)(struct task *task); /* touches nothing that the loop does */
    void (*on_done)(struct task *task);
    struct watcher finished;
    pthread_t thread;
    LIST_ENTRY(task) link;
};

/* If no thread can be had, both steps run before this returns. */
void task_start(struct task *task);
bool task_try_start(struct task *task);
void task_run_here(struct task *task);

void tasks_finish(void);

#endif
