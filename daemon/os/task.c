#include "daemon/os/task.h"

#include <sys/eventfd.h>

#define STACK_SIZE ((size_t)1024 * 1024)

LIST_HEAD(task_list, task);

static struct task_list running;
static struct task_list blocking;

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

static bool start_in(struct task_list *list, struct task *task)
{
    task->finished = (struct watcher){.fd = eventfd(0, EFD_CLOEXEC), .on_ready = finish};
    if (task->finished.fd >= 0 && loop_watch(&task->finished) == 0 && start_thread(task)) {
        LIST_INSERT_HEAD(list, task, link);
        return true;
    }
    loop_close_watcher(&task->finished);
    return false;
}

bool task_try_start(struct task *task)
{
    return start_in(&running, task);
}

void tasks_finish(void)
{
    while (!LIST_EMPTY(&running))
        finish(&LIST_FIRST(&running)->finished);
}

void blocking_tasks_abandon(void)
{
    struct task *task = NULL;
    LIST_FOREACH (task, &blocking, link)
        pthread_detach(task->thread);
}

static struct blocking_task *blocking_task_of(struct task *thread)
{
    return CONTAINER_OF(thread, struct blocking_task, thread);
}

static void make_blocking_call(struct task *thread)
{
    blocking_task_of(thread)->work(blocking_task_of(thread));
}

/* The deadline is pending for exactly as long as on_done is owed. */
static void on_call_returned(struct task *thread)
{
    struct blocking_task *task = blocking_task_of(thread);
    if (task->deadline.pending) {
        timer_stop(&task->deadline);
        task->on_done(task, false);
    }
    task->release(task);
}

static void on_deadline(struct timer *deadline)
{
    struct blocking_task *task = CONTAINER_OF(deadline, struct blocking_task, deadline);
    task->on_done(task, true);
}

bool blocking_task_start(struct blocking_task *task, int64_t timeout_ns)
{
    unsigned alike = 0;
    struct task *other = NULL;
    LIST_FOREACH (other, &blocking, link)
        alike += blocking_task_of(other)->work == task->work;
    task->thread = (struct task){.work = make_blocking_call, .on_done = on_call_returned};
    task->deadline = (struct timer){.on_time = on_deadline};
    if (alike >= MAX_BLOCKING_TASKS || !start_in(&blocking, &task->thread))
        return false;
    timer_start(&task->deadline, timeout_ns);
    return true;
}

void blocking_task_cancel(struct blocking_task *task)
{
    timer_stop(&task->deadline);
}
