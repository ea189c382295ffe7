/* What the exit probe and its loader share. */
#ifndef SB_BPF_EXIT_H
#define SB_BPF_EXIT_H

#include <linux/types.h>

/* Task storage on a member's leader. A process without one is never reported. */
struct exit_watch {
    __u64 cookie;
};

enum exit_kind {
    EXIT_THREAD,  /* one thread, while the rest run on */
    EXIT_PROCESS, /* the last thread; something else may still run in its address space */
    EXIT_QUIET,   /* the last thread, and nothing else can */
};

struct exit_event {
    __u64 cookie;
    __u64 time_ns;
    __u32 kind;
    __u32 tid;    /* as its own PID namespace numbers it */
    __s32 status; /* as from wait(2) */
    char comm[16];
};

#endif
