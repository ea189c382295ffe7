/*
 * The answer to a status request: a file of entries, passed by descriptor. The daemon comes
 * first. Then, for each pool: its members, its holders by index, its waiters in order, its
 * queues, its recent deaths, and last the pool itself, whose totals are of just those entries.
 */
#ifndef SB_COMMON_REPORT_H
#define SB_COMMON_REPORT_H

#include "common/limits.h"
#include "common/proc.h"
#include "common/settings.h"

enum sb_entry_type {
    SB_ENTRY_DAEMON,
    SB_ENTRY_POOL,
    SB_ENTRY_MEMBER,
    SB_ENTRY_LEFTOVER, /* as a member, for a process that outlives its job */
    SB_ENTRY_HOLDER,
    SB_ENTRY_WAITER,
    SB_ENTRY_QUEUE,
    SB_ENTRY_DEATH,
};

/* Its body follows, then the body's text; `size` covers all three, and is a multiple of 8. */
struct sb_entry {
    uint32_t type;
    uint32_t size;
};

struct sb_report_daemon {
    uint64_t dropped_events;
    uint32_t pid;
    uint32_t bpf;
    uint32_t descriptors; /* at least so many are open */
    uint32_t descriptor_limit;
    char version[16];
    char loop[16];
    char detail[]; /* the probes' hook, or why there are none */
};

struct sb_report_pool {
    char name[SB_NAME_SIZE];
    uint64_t id; /* by which the probes know it */
    uint64_t size;
    uint64_t borrows;
    uint64_t waits;
    uint64_t timeouts;
    uint64_t reclaimed;
    uint64_t stalls;
    uint64_t revocations;
    uint64_t rescues;
    uint32_t kind;
    uint32_t slots;
    uint32_t free;
    uint32_t held;
    uint32_t waiting;
    uint32_t members;
    uint32_t strict;
    uint32_t paused;
    uint32_t shut;
    uint32_t unmade;    /* slots that would be made on demand */
    uint32_t preparing; /* being made, checked, reset or destroyed */
    uint32_t queued;
    uint64_t made;
    uint64_t destroyed;
    uint64_t wait_buckets[SB_WAIT_BUCKETS];
    uint64_t waited_ns;
    uint64_t hold_buckets[SB_HOLD_BUCKETS];
    uint64_t held_us;
    int64_t leak_after_ns;
    uint32_t overdue; /* leases that have lasted that long */
    uint32_t unused;
    char description[SB_DESCRIPTION_SIZE];
    char server[SB_DESCRIPTION_SIZE]; /* `connect`, which has no password; cut short if need be */
    char trouble[];                   /* why the pool is shut, or why making slots fails */
};

struct sb_report_member {
    uint32_t member;
    uint32_t pid;    /* 0 if the daemon's PID namespace cannot see it */
    uint32_t keeper; /* of a job, all of whose processes are below it; else 0 */
    char comm[SB_COMM_SIZE];
    char label[];
};

struct sb_report_holder {
    int64_t held_ns;
    uint32_t index;
    uint32_t member;
    char value[];
};

struct sb_report_waiter {
    int64_t waited_ns;
    uint32_t member;
    uint32_t tid;
    uint32_t need;
    uint32_t stalled;
    char queue[]; /* that it receives from; "" for a borrower */
};

struct sb_report_queue {
    uint64_t sent; /* nearly: a death may add one */
    uint64_t redelivered;
    uint64_t dropped;
    uint64_t depth;
    char name[];
};

#define SB_DEATHS_KEPT 8u /* for each pool */

struct sb_report_death {
    int64_t ago_ns;
    uint32_t pid;
    uint32_t reclaimed;
    char comm[SB_COMM_SIZE];
    char description[]; /* how it died, and with what */
};

#endif
