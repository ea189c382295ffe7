/*
 * The answer to a status request: a file of entries, passed by descriptor. The daemon comes
 * first. Then, for each pool: its members, its holders by index, its waiters in order, its queues,
 * its recent deaths, its drains and unavailable slots among all those, its cluster's hosts, and
 * last the pool itself, whose totals are of just those entries.
 */
#ifndef SB_COMMON_REPORT_H
#define SB_COMMON_REPORT_H

#include <inttypes.h>
#include <stdio.h>

#include "common/job_record.h"
#include "common/limits.h"
#include "common/proc.h"
#include "common/settings.h"
#include "common/text.h"

/* In a request's `index`. Commands can be long, so most readers go without. */
#define SB_REPORT_WITH_JOBS 1u

enum sb_entry_type {
    SB_ENTRY_DAEMON,
    SB_ENTRY_POOL,
    SB_ENTRY_MEMBER,
    SB_ENTRY_LEFTOVER, /* as a member, for a process that outlives its job */
    SB_ENTRY_HOLDER,
    SB_ENTRY_WAITER,
    SB_ENTRY_QUEUE,
    SB_ENTRY_DEATH,
    SB_ENTRY_JOB, /* a struct sb_job_record, straight after its member */
    SB_ENTRY_UNAVAILABLE,
    SB_ENTRY_DRAIN,
    SB_ENTRY_PICK, /* only a value; each of a waiter's comes straight after it */
    SB_ENTRY_HOST, /* this one first, and then the others by name */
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
    struct sb_error history_trouble;
    char detail[]; /* the probes' hook, or why there are none */
};

enum sb_cluster_state {
    SB_NO_CLUSTER,
    SB_CLUSTER_JOINING,
    SB_CLUSTER_JOINED, /* in any other state, the other hosts are as they were when it last was */
    SB_CLUSTER_UNREACHABLE,
    SB_CLUSTER_REFUSED,
    SB_CLUSTER_NO_PROGRAM, /* slotbag-cluster is not installed */
    SB_CLUSTER_STATES,
};

/* As JSON and the metrics have it. */
static inline const char *sb_cluster_state_name(uint32_t state)
{
    static const char *const names[SB_CLUSTER_STATES] = {"none",        "joining", "joined",
                                                         "unreachable", "refused", "no_program"};
    return names[state];
}

/* Zeroes for a pool of one host. */
struct sb_report_cluster {
    int64_t host_timeout_ns;
    uint32_t state;
    uint32_t share;        /* the slots that this host has, lent or not */
    uint32_t elsewhere;    /* those that other hosts have, or without etcd may have */
    uint32_t unclaimed;    /* those that no host has */
    uint32_t out_of_reach; /* of `elsewhere`, those that waiting cannot bring here */
    uint32_t is_past_timeout;
    struct sb_error why;               /* whenever slots cannot move; it may hold any bytes */
    char address[SB_DESCRIPTION_SIZE]; /* which has no password; cut short if need be */
};

#define SB_HOST_NAME_SIZE 128u

struct sb_report_host {
    uint64_t id;
    int64_t silent_ns; /* 0 while it is alive */
    uint32_t share;
    uint32_t demand; /* how many more it wants */
    uint32_t is_this_host;
    uint32_t unused;
    char name[]; /* from etcd, so it may hold any bytes */
};

static inline struct sb_short_text sb_host_id_text(uint64_t id)
{
    struct sb_short_text words;
    snprintf(words.text, sizeof(words.text), "%016" PRIx64, id);
    return words;
}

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
    uint32_t fair;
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
    uint32_t overdue;   /* leases that have lasted that long */
    uint32_t set_aside; /* for a request for several */
    uint32_t failed;
    uint32_t drained; /* and not held */
    uint32_t fanned_out;
    uint32_t handed_over;  /* exported by a member that has gone */
    uint32_t dead_letters; /* slots; one that is fanned out counts as that */
    uint32_t holders;      /* entries: more than `held` if receivers share buffers */
    uint32_t max_per_user;
    uint32_t temporary;
    struct sb_report_cluster cluster;
    char description[SB_DESCRIPTION_SIZE];
    char server[SB_DESCRIPTION_SIZE]; /* `connect`, which has no password; cut short if need be */
    char trouble[];                   /* why the pool is shut, or why making slots fails */
};

struct sb_report_member {
    uint32_t member;
    uint32_t pid;    /* 0 if the daemon's PID namespace cannot see it */
    uint32_t keeper; /* of a job, all of whose processes are below it; else 0 */
    uint32_t uid;
    uint32_t is_stopped;          /* for a job, its command */
    char user[SB_USER_NAME_SIZE]; /* the name, or else the number */
    char comm[SB_COMM_SIZE];
    char label[];
};

struct sb_report_holder {
    int64_t held_ns;
    uint32_t index;
    uint32_t member;
    uint32_t is_shared; /* it received a buffer that went to several queues */
    uint16_t is_exported;
    uint16_t is_drained;
    char value[];
};

struct sb_report_waiter {
    int64_t waited_ns;
    uint32_t member;
    uint32_t tid;
    uint32_t need;
    uint32_t stalled;
    uint32_t set_aside;   /* for it, so far */
    uint32_t wants_more;  /* it is a build, which runs meanwhile on the slots that it has */
    uint16_t is_capped;   /* its user would have more than max_per_user */
    uint16_t lacks_slots; /* too few that it accepts are in service */
    uint32_t is_sender;   /* it waits for room in the queue */
    char queue[];         /* that it receives from; "" for a borrower */
};

enum sb_unavailable {
    SB_IS_SET_ASIDE,
    SB_HAS_FAILED,
};

/* A slot that nobody holds, and that a borrower cannot have. */
struct sb_report_unavailable {
    uint32_t index;
    uint32_t why;
    uint32_t member; /* for whom it is set aside */
    char value[];
};

struct sb_report_drain {
    int64_t ago_ns;
    uint32_t uid;
    uint32_t unused;
    char user[SB_USER_NAME_SIZE];
    char value[SB_VALUE_SIZE];
    char reason[];
};

struct sb_report_queue {
    uint64_t sent; /* nearly: a death may add one */
    uint64_t redelivered;
    uint64_t dropped;
    uint64_t depth;
    uint64_t dead_letters;
    uint64_t dead_lettered; /* ever */
    uint64_t replaced;
    uint32_t max_depth; /* this and the next are 0 for no bound */
    uint32_t keep_latest;
    uint32_t finished;
    uint32_t unused;
    char name[];
};

#define SB_DEATHS_KEPT 8u /* for each pool */

struct sb_report_death {
    int64_t ago_ns;
    uint32_t pid;
    uint32_t reclaimed;
    uint32_t uid;
    uint32_t unused;
    char user[SB_USER_NAME_SIZE];
    char label[SB_NAME_SIZE];
    char comm[SB_COMM_SIZE];
    char description[]; /* how it died, and with what */
};

#endif
