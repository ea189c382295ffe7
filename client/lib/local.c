#include "client/lib/local.h"

#include <poll.h>

#include "client/lib/connections.h"
#include "client/lib/deadline.h"
#include "client/lib/ending.h"
#include "client/lib/fork_guard.h"

#define RECHECK_MS (SB_RECHECK_NS / 1000000)

/* Owned by its thread. `pool` and the handle's list change under the fork guard. */
struct sb_local {
    struct slotbag *_Atomic pool; /* NULL once that is closed */
    struct slotbag_lease lease;
    struct sb_local *next_of_thread;
    LIST_ENTRY(sb_local) of_handle;
};

static SB_THREAD_LOCAL struct sb_local *own_locals;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t at_thread_exit;
static _Atomic bool has_key;

/* NULL says that the whole process is exiting, when tokens must wait until it has. */
static void return_locals(void *thread_only)
{
    while (own_locals) {
        struct sb_local *local = own_locals;
        own_locals = local->next_of_thread;
        sb_fork_guard_lock();
        if (local->pool) {
            LIST_REMOVE(local, of_handle);
            if (thread_only || sb_handle_of(local->pool)->traits->held_until == SB_UNTIL_STOPPED)
                sb_end_with_thread(local->pool, &local->lease);
        }
        sb_fork_guard_unlock();
        free(local);
    }
}

/* exit() runs no thread's destructors. This runs after the program's own. */
__attribute__((destructor(101))) static void return_at_exit(void)
{
    return_locals(NULL);
    /* A plugin that has the library in it may be unloaded before its threads end. */
    if (atomic_exchange(&has_key, false))
        pthread_key_delete(at_thread_exit);
}

static void make_key(void)
{
    has_key = pthread_key_create(&at_thread_exit, return_locals) == 0;
}

void sb_locals_forget(struct sb_handle *handle)
{
    sb_fork_guard_lock();
    struct sb_local *local = NULL;
    while ((local = LIST_FIRST(&handle->locals))) {
        LIST_REMOVE(local, of_handle);
        local->pool = NULL;
    }
    sb_fork_guard_unlock();
}

static struct sb_local *find_local(const struct slotbag *pool)
{
    struct sb_local *local = own_locals;
    /* Acquire: pairs with the store in sb_locals_forget(), after which it may be used again. */
    while (local && atomic_load_explicit(&local->pool, memory_order_acquire) != pool)
        local = local->next_of_thread;
    return local;
}

static struct sb_local *add_local(struct slotbag *pool)
{
    struct sb_local *local = find_local(NULL);
    if (!local) {
        pthread_once(&once, make_key);
        if (!has_key || pthread_setspecific(at_thread_exit, &own_locals) != 0)
            return NULL;
        local = calloc(1, sizeof(*local));
        if (!local)
            return NULL;
        local->next_of_thread = own_locals;
        own_locals = local;
    }
    local->lease = (struct slotbag_lease){0};
    sb_fork_guard_lock();
    local->pool = pool;
    LIST_INSERT_HEAD(&sb_handle_of(pool)->locals, local, of_handle);
    sb_fork_guard_unlock();
    return local;
}

static int borrow_local(struct slotbag *pool, int timeout_ms, struct sb_local *local)
{
    int rc = slotbag_borrow(pool, timeout_ms, &local->lease);
    if (rc < 0)
        return rc;
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    atomic_fetch_or(&bag->segment->member_flags[pool->member], SB_MEMBER_HAS_LOCALS);
    uint64_t granted = local->lease.private_words[SB_LEASE_WORD];
    sb_slot_bind(bag, local->lease.index, granted, (uint32_t)gettid());
    if (sb_handle_of(pool)->traits->has_connections)
        sb_connection_bind(sb_handle_of(pool), local->lease.index, granted);
    return 0;
}

static inline bool is_held(struct slotbag *pool, const struct sb_local *local)
{
    return sb_slot_is_held(&sb_handle_of(pool)->bag, local->lease.index,
                           local->lease.private_words[SB_LEASE_WORD]);
}

/*
 * After a fork, or a return through a copy, the lease is stale and the thread gets another. One
 * that it still has is withheld while the host may not lend.
 */
__attribute__((noinline)) static int keep_or_borrow(struct slotbag *pool, int timeout_ms,
                                                    struct sb_local *local)
{
    int left_ms = timeout_ms;
    while (sb_lease_is_ours(pool, &local->lease) && is_held(pool, local)) {
        int rc = sb_deadline_allow_lease(pool);
        if (rc != SB_PAST_DEADLINE)
            return rc;
        if (left_ms == 0)
            return sb_fail_past_deadline(pool, timeout_ms ? -ETIMEDOUT : -EAGAIN);
        int pause_ms = left_ms > 0 && left_ms < RECHECK_MS ? left_ms : RECHECK_MS;
        if (poll(NULL, 0, pause_ms) < 0 && sb_handle_of(pool)->flags & SLOTBAG_INTERRUPTIBLE)
            return sb_fail_past_deadline(pool, -EINTR);
        left_ms -= left_ms > 0 ? pause_ms : 0;
    }
    return borrow_local(pool, left_ms, local);
}

SB_EXPORT int slotbag_local(struct slotbag *pool, int timeout_ms,
                            const struct slotbag_lease **lease)
{
    if (!pool || !lease)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_local: the pool or the lease is NULL");
    struct sb_local *local = find_local(pool);
    if (!local)
        local = add_local(pool);
    if (!local)
        return sb_fail(&sb_last_error, -ENOMEM, "no memory for this thread's own slot");
    /* As sb_lease_is_ours(), but false in a pool with a deadline. */
    bool is_unchecked = local->lease.index < atomic_load_explicit(&pool->unchecked_limit,
                                                                  memory_order_acquire) && /* (L) */
                        local->lease.private_words[SB_LEASE_KEY] == sb_key(pool);
    int rc = is_unchecked && is_held(pool, local) ? 0 : keep_or_borrow(pool, timeout_ms, local);
    if (rc == 0)
        *lease = &local->lease;
    return rc;
}
