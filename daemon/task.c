#include "daemon/task.h"

#include <sys/eventfd.h>

#define STACK_SIZE ((size_t)1024 * 1024)

static LIST_HEAD(, task) running;

static void *run(void *argument)
{
    struct task *task = argument;
    task->work(task);
    eventfd_write(task->finished.fd, 1);
    return NULL;
}

static void finish(struct watcher *watcher)
{
    struct task *task = CONTAINER_OF(watcher, struct task, finished);
    pthread_join(task->thread, NULL);
    LIST_REMOVE(task, link);
    loop_close_watcher(watcher);
    task->on_done(task);
}

static bool start_thread(struct task *task)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    bool started = pthread_create(&task->thread, &attributes, run, task) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

void task_run_here(struct task *task)
{
    task->work(task);
    task->on_done(task);
}

bool task_try_start(struct task *task)
{
    task->finished = (struct watcher){.fd = eventfd(0, EFD_CLOEXEC), .on_ready = finish};
    if (task->finished.fd >= 0 && loop_watch(&task->finished) == 0 && start_thread(task)) {
        LIST_INSERT_HEAD(&running, task, link);
        return true;
    }
    loop_close_watcher(&task->finished);
    return false;
}

void task_start(struct task *task)
{
    if (!task_try_start(task))
        task_run_here(task);
}

void tasks_finish(void)
{
    while (!LIST_EMPTY(&running))
        finish(&LIST_FIRST(&running)->finished);
}
