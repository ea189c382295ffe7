/* What the wait probes and their loader share. PIDs are as the pool's daemon numbers them. */
#ifndef SB_BPF_WAIT_H
#define SB_BPF_WAIT_H

#include <linux/types.h>

#include "common/member_facts.h"

#define WAIT_NAME_SIZE 64
#define WAIT_BUCKETS 40 /* bucket N counts the waits of under 2^N microseconds */
#define WAIT_SLOTS_SCANNED 256
#define WAIT_HOLDS 8
#define WAIT_STACK_SIZE (32 * 1024)
#define WAIT_STUCK_NS 1000000000
#define WAIT_SLOT_SIZE 64 /* the loader checks this against the layout */

struct wait_settings {
    __u64 min_ns;
    __u32 pid;                 /* 0 for all */
    __u8 stacks;               /* events about waits carry a snapshot */
    __u8 histogram;            /* waits are counted, and raise no events */
    char pool[WAIT_NAME_SIZE]; /* "" for all */
};

/* A pool's member, slot, cell or bucket. */
struct wait_key {
    __u64 pool_id;
    __u64 index;
};

struct wait_hold {
    __u64 since_ns;
    __u64 until_ns;
    __u64 pid;
};

struct wait_slot {
    /* A stack, in a ring, of those who held it while others waited: each longer than the next. */
    struct wait_hold holds[WAIT_HOLDS];
    __u32 top;
    __u32 depth;
    __u64 lease;        /* the last word that a scan found, or 0 */
    __u64 first_holder; /* until then: 1 + the member that held it as the trace began, or 0 */
    __u64 lease_since_ns;
};

enum wait_stage {
    WAIT_UNREPORTED,
    WAIT_LASTS, /* it has lasted a recheck, and min_ns */
    WAIT_STUCK, /* and WAIT_STUCK_NS */
    WAIT_ENDED,
};

/* The latest wait in a cell. */
struct wait_state {
    __u64 ticket;
    __u64 began_ns;
    __u32 stage;
    __u32 behind;
};

enum wait_event_kind {
    WAIT_EVENT_WAIT,
    WAIT_EVENT_JOINING,
    WAIT_EVENT_MEMBER,
    WAIT_EVENT_RECLAIM,
    WAIT_EVENT_DEATH,
};

struct wait_event {
    __u64 time_ns;
    __u64 pool_id;
    __u32 kind;
    __u32 pid;
    __u32 tid;
    __s32 slot;
    union {
        struct {
            struct wait_state state;
            __s32 outcome;
            __s32 queue;
            __u32 need;
            __u32 cell;
        } wait;
        struct {
            __u32 daemon; /* as given to wait_probe_watch_daemon() */
            char pool[WAIT_NAME_SIZE];
            struct sb_member_facts facts;
        } member;
        struct {
            __u32 held;
            char manner[48];
        } death;
    };
};

/* Most programs keep no frame pointers, so the kernel cannot unwind them: libdw does, from this. */
struct wait_snapshot {
    __u64 registers[34]; /* as struct user_regs_struct */
    __u64 address;
    __u8 stack[WAIT_STACK_SIZE];
};

#endif
