// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Reports members' threads as they exit, before the kernel frees the process's memory. */
#include "bpf/exit.h"
#include "bpf/kernel.h"

#include <linux/bpf.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

#define MAX_THREADS 256 /* still listed when the last exits; with more, wait for the pidfd */

char LICENSE[] SEC("license") = "Dual MIT/GPL";

struct {
    __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __type(key, int);
    __type(value, struct exit_watch);
} watched SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 128 * 1024);
} events SEC(".maps");

__u64 dropped = 0;

/* An exec ends the other threads, and waits for them with this field set. */
static __always_inline bool is_ended_by_exec(struct task_struct *task)
{
    struct signal_struct *signal = BPF_CORE_READ(task, signal);
    struct signal_struct___before_5_17 *older = (void *)signal;
    return bpf_core_field_exists(signal->group_exec_task) ? BPF_CORE_READ(signal, group_exec_task)
                                                          : BPF_CORE_READ(older, group_exit_task);
}

/*
 * Every user of the address space must be one of the exiting threads: a vfork child is not. The
 * users are counted first, so a thread that lets go meanwhile can only cause doubt.
 */
static __always_inline bool only_exiting_threads_use(struct task_struct *task, struct mm_struct *mm)
{
    int users = BPF_CORE_READ(mm, mm_users.counter);
    struct signal_struct *signal = BPF_CORE_READ(task, signal);
    struct list_head *head = __builtin_preserve_access_index(&signal->thread_head);
    struct list_head *node = BPF_CORE_READ(head, next);
    for (int i = 0; i < MAX_THREADS && node != head; i++) {
        struct task_struct *thread =
            (void *)((char *)node - bpf_core_field_offset(task->thread_node));
        /* Arithmetic, since a branch here would double the verifier's work for each thread. */
        __u64 differs = (__u64)BPF_CORE_READ(thread, mm) ^ (__u64)mm;
        __u64 negated = -differs;
        barrier_var(negated);
        users -= 1 - (int)((differs | negated) >> 63);
        node = BPF_CORE_READ(node, next);
    }
    return node == head && users <= 0;
}

/* I/O that is still in flight does not count: a dead holder's buffer gets new pages. */
static __always_inline bool is_quiet(struct task_struct *task)
{
    struct mm_struct *mm = BPF_CORE_READ(task, mm); /* gone already, under a late hook */
    return mm && only_exiting_threads_use(task, mm);
}

static __always_inline __u32 own_tid(struct task_struct *task)
{
    struct pid *pid = BPF_CORE_READ(task, thread_pid);
    char *numbers = (char *)pid + bpf_core_field_offset(pid->numbers);
    struct upid *innermost =
        (void *)(numbers + (__u64)BPF_CORE_READ(pid, level) * bpf_core_type_size(struct upid));
    return (__u32)BPF_CORE_READ(innermost, nr);
}

static __always_inline int report_exit(void)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct exit_watch *watch = bpf_task_storage_get(&watched, task->group_leader, 0, 0);
    if (!watch)
        return 0;

    /* The leader's exit is not the process's: that is when no thread is left alive. */
    bool last = BPF_CORE_READ(task, signal, live.counter) == 0;
    bool together = BPF_CORE_READ(task, signal, flags) & SIGNAL_GROUP_EXIT;
    if (!last && (together || is_ended_by_exec(task)))
        return 0;

    struct exit_event event = {.cookie = watch->cookie, .time_ns = bpf_ktime_get_ns()};
    event.tid = own_tid(task);
    event.status =
        together ? BPF_CORE_READ(task, signal, group_exit_code) : BPF_CORE_READ(task, exit_code);
    BPF_CORE_READ_STR_INTO(&event.comm, task, group_leader, comm);
    if (last)
        event.kind = is_quiet(task) ? EXIT_QUIET : EXIT_PROCESS;
    if (bpf_ringbuf_output(&events, &event, sizeof(event), 0) < 0)
        __sync_fetch_and_add(&dropped, 1);
    return 0;
}

SEC("raw_tp/sched_process_exit")
int on_tracepoint(void *context)
{
    (void)context;
    return report_exit();
}

SEC("fentry/taskstats_exit")
int on_taskstats(void *context)
{
    (void)context;
    return report_exit();
}
