/* What is behind a struct slotbag. */
#ifndef SB_LIB_HANDLE_H
#define SB_LIB_HANDLE_H

#include <pthread.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "client/lib/deadline_watch.h"
#include "client/lib/errmsg.h"
#include "client/lib/linkage.h"
#include "client/lib/messages.h"
#include "client/lib/request.h"
#include "client/lib/slotbag-inline.h"
#include "shm/scan.h"

#define SB_RECENT_POOLS 32u

#define SB_BIASED_THREADS 256u /* in one process; any more go on by CAS */
#define SB_LIBRARY_COPIES 32u  /* see bias.c */

/* What one thread keeps about the slots of one pool that are biased to it. */
struct sb_thread_biases {
    alignas(SB_CACHE_LINE) struct slotbag_private_biases fast;
    uint64_t first_generations[2];
};

/*
 * This process's membership. It has MADV_WIPEONFORK pages to itself, so a forked child finds
 * zeroes: its fast paths fail their bounds check, at no cost to the parent's, and it joins anew.
 */
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the fast paths' fields come first
struct slotbag {
    void *no_bias; /* always NULL; see slotbag-inline.h */
    /* The fast paths serve slots below this, whose data is mapped and which reclaim will read. */
    _Atomic uint32_t fast_limit;
    /* The same for borrows that check no deadline, or 0; see deadline.h. */
    _Atomic uint32_t unchecked_limit;
    uint32_t recent;      /* this handle's index in each thread's table of recent slots */
    uint64_t sample_mask; /* a return of a word with none of these bits may earn a bias */
    struct sb_slot *slots;
    uint64_t grant_step;
    _Atomic uint64_t key; /* marks this membership's leases; 0 until joined */
    _Atomic uintptr_t data;
    size_t stride;
    size_t size;
    uintptr_t buffer_mask; /* all ones if a slot's data is a buffer; 0 if it is a value */

    uint32_t member;
    uint32_t incarnation;
    uint32_t serial; /* of the join; no recent membership of this process has the same */
    void *lock_page;

    pthread_mutex_t mutex; /* joining, mapping more data, and the fields below */
    _Atomic int64_t next_maintenance_ns;
    int64_t next_start_ns;
    _Atomic int64_t next_daemon_check_ns;
    _Atomic bool lacks_daemon; /* at the last check */
    int64_t next_loss_check_ns;
    int64_t asked_socket_ns; /* when the socket of the daemon that last had the pool was made */
    struct sb_unanswered unanswered;
    struct sb_sleeper *_Atomic sleeper; /* from the first request; see sleeper.h */

    uint32_t closures_seen; /* under the fork guard, as the handle's copies of connections are */

    _Atomic uint32_t failed_spins;
    _Atomic int64_t next_yield_ns;
    _Atomic bool waits_are_short; /* as the last one for a slot was */

    _Atomic bool keeps_deadline;
    struct sb_deadline_watch watch;

    _Atomic uint32_t samples_needed;
    struct sb_thread_biases threads[SB_LIBRARY_COPIES][SB_BIASED_THREADS];
};

struct sb_mapping {
    void *address;
    size_t length;
};

/* What a forked child inherits. It sits just below the membership's first page. */
struct sb_handle {
    struct sb_bag bag;
    struct slotbag *pool;
    struct sb_run_dir run_dir;
    struct sb_control_request join;
    struct sb_membership first_join; /* its member may be an ancestor's */
    const struct sb_kind_traits *traits;
    uint64_t flags;
    const struct sb_pick *pick; /* what a job's keeper may borrow; NULL for any slot */
    int lock_fd;                /* open only in a job's keeper */
    int segment_fd;             /* likewise, and only if the pool is in a cluster */
    struct sb_guard *guard;
    int guard_fd; /* see daemon/store/guard.h; -1 if the pool has none */
    LIST_ENTRY(sb_handle) bias_link;
    LIST_HEAD(, sb_local) locals;
    LIST_HEAD(, sb_kept_value) kept_values;
    LIST_HEAD(, sb_copy) copies;
    struct sb_copy **current_copies; /* by index */

    /* A growing pool is mapped again at twice the size. Leases keep the old maps in use. */
    struct sb_mapping data_maps[24];
    uint32_t data_map_count;
    void *_Atomic read_only_maps[24]; /* copies of those, made for fanned-out buffers */
};

/* The words are mapped at their limit, past the file's end, so that growth never moves them. */
static inline size_t sb_mapped_size(const struct sb_membership *membership)
{
    return sb_file_size(SB_MAX_SLOTS, membership->queue_count, membership->ring_size);
}

static inline struct sb_handle *sb_handle_of(struct slotbag *pool)
{
    return (struct sb_handle *)((uintptr_t)pool & ~(uintptr_t)(SB_BLOCK - 1)) - 1;
}

/* 0 if it is no socket. Programs close descriptors that are not theirs, and numbers get reused. */
static inline ino_t sb_socket_inode(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

/* slotbag_lease.private_words */
enum {
    SB_LEASE_KEY = SLOTBAG_PRIVATE_KEY,
    SB_LEASE_WORD = SLOTBAG_PRIVATE_WORD,
};

/* Relaxed: the caller has acquired the fast limit (L), which publishes both fields. */
static inline char *sb_slot_data(struct slotbag *pool, uint32_t index)
{
    return (char *)(atomic_load_explicit(&pool->data, memory_order_relaxed) + index * pool->stride);
}

static inline uint64_t sb_key(struct slotbag *pool)
{
    return atomic_load_explicit(&pool->key, memory_order_relaxed);
}

/* Whether this membership granted the lease. Only the slot's word says if it is still held. */
static inline bool sb_lease_is_ours(struct slotbag *pool, const struct slotbag_lease *lease)
{
    return lease->index < atomic_load_explicit(&pool->fast_limit, memory_order_acquire) && /* (L) */
           lease->private_words[SB_LEASE_KEY] == sb_key(pool);
}

/* A control request about this membership. */
static inline struct sb_call sb_member_call(struct slotbag *pool, enum sb_op op)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    struct sb_call call = {.run_dir = handle->run_dir, .request = handle->join};
    call.request.op = (uint16_t)op;
    call.request.member = pool->member;
    call.request.incarnation = pool->incarnation;
    return call;
}

#endif
