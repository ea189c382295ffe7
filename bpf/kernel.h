/* The few kernel fields that the probes read. libbpf finds their real offsets at load time. */
#ifndef SB_BPF_KERNEL_H
#define SB_BPF_KERNEL_H

#include <linux/types.h>
#include <stdbool.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct {
    int counter;
} atomic_t;

struct list_head {
    struct list_head *next;
};

struct upid {
    int nr;
};

struct pid {
    unsigned int level;
    struct upid numbers[1];
};

struct mm_struct {
    atomic_t mm_users;
};

struct signal_struct {
    atomic_t live;
    struct list_head thread_head;
    int group_exit_code;
    unsigned int flags;
    struct task_struct *group_exec_task;
};

struct signal_struct___before_5_17 {
    struct task_struct *group_exit_task;
};

struct task_struct {
    struct mm_struct *mm;
    int exit_code;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    struct list_head thread_node;
    char comm[16];
    struct signal_struct *signal;
};

#pragma clang attribute pop

#define SIGNAL_GROUP_EXIT 0x4

#endif
