#include "daemon/pool/sweep.h"

#include "daemon/os/array.h"
#include "daemon/os/probes.h"
#include "daemon/pool/exec_check.h"
#include "daemon/pool/observer.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/redelivery.h"
#include "daemon/pool/supervise.h"

#define LONGEST_INTERVAL_NS (5 * SB_SECOND)
#define REST_PER_WORK 200  /* sweeping large pools takes at most this small a share of a core */
#define LOCKS_PER_SWEEP 64 /* the kernel walks all of a pool's locks to test one */
#define THREADS_PER_SWEEP 4096

static void sweep_pools(struct timer *timer);
static struct timer sweeping = {.on_time = sweep_pools};

void sweep_soon(void)
{
    if (!sweeping.pending)
        timer_start(&sweeping, SWEEP_INTERVAL_NS);
}

/* A job's keeper never execs, so while it runs only its end can free the lock, and that is an
 * event. */
static bool may_unlock_unseen(const struct member *member)
{
    return !member_is_job(member) || member->process.process->state != PROCESS_RUNNING;
}

static void check_locks(struct pool *pool)
{
    for (uint32_t step = 0, checked = 0; step < pool->members.room && checked < LOCKS_PER_SWEEP;
         step++) {
        pool->sweep.next_lock = (pool->sweep.next_lock + 1) % pool->members.room;
        struct member *member = pool->members.by_index[pool->sweep.next_lock];
        if (!member || !may_unlock_unseen(member))
            continue;
        checked += !member->unlocked_ns;
        if (member_is_unlocked(member))
            member_make_pending(member);
    }
}

static void check_thread(struct member *member, uint32_t tid)
{
    int64_t valid_ns = sb_now_ns() + THREAD_NUMBER_LIFE_NS;
    if (!process_thread_is_gone(member->process.process, tid) || member_is_unlocked(member))
        return;
    /* An exec ends threads too, some time before it frees the lock, and keeps their tokens. */
    bool has_locals = atomic_load(&member->all->segment->bag.segment->member_flags[member->index]) &
                      SB_MEMBER_HAS_LOCALS;
    if (!has_locals || exec_is_ruled_out(member, tid))
        reclaim_thread(member, tid, valid_ns, SB_SEEN_BY_SWEEP);
}

/* Members only ever write words that pass this. */
static bool is_sound(const struct pool *pool, struct sb_word word)
{
    switch (word.state) {
    case SB_HELD:
    case SB_LEAVING:
        return member_at(&pool->members, word.owner);
    case SB_FREE:
        return word.owner == 0;
    case SB_QUEUED:
        return sb_has_queue(&pool->segment.bag, word.owner) || word.owner >= SB_ORPHANED;
    case SB_OFFERED:
    case SB_PARKED:
        return true;
    default:
        return false;
    }
}

/* Each check gives false if the segment has been overwritten. */
static bool check_slots(struct pool *pool, const struct sb_bag *bag, int64_t now)
{
    uint32_t high_water = sb_slot_high_water(bag);
    uint32_t parked =
        high_water < sb_slot_count(bag) && sb_read_word(bag, high_water).state == SB_PARKED;
    for (uint32_t index = 0, threads = 0; index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        if (!is_sound(pool, word))
            return false;
        parked += word.state == SB_PARKED;
        if (!word.has_holder || !ages_held_ns(&pool->ages, index, word, now))
            continue;
        uint32_t tid = sb_slot_bound_thread(bag, index, word.lease);
        if (tid && threads++ < THREADS_PER_SWEEP)
            check_thread(member_at(&pool->members, word.owner), tid);
    }
    /* Zeroed words look parked, and would starve the pool in silence. */
    return !capacity_has_lost_slots(&pool->capacity, parked) &&
           sb_slot_count(bag) == capacity_size(&pool->capacity);
}

/* The lifecycle times only slots, and a fanned-out one has no holder. */
static void time_reference(struct pool *pool, uint32_t index, struct sb_word word, int64_t now)
{
    const struct sb_bag *bag = &pool->segment.bag;
    uint32_t at = index - sb_reference_first(bag);
    if (!pool->capacity.lifecycle ||
        !ARRAY_GROW(pool->sweep.references, pool->sweep.reference_room, at + 1))
        return;
    struct age *age = &pool->sweep.references[at];
    if (!age_observe(age, word.generation, now))
        return;
    struct member *holder = member_at(&pool->members, word.owner);
    int64_t held_ns = now - age->since_ns;
    int64_t before_ns = pool->ages.sampled_ns - age->since_ns;
    int64_t leak_ns = (int64_t)pool->settings.number[SB_SET_LEAK_AFTER];
    int64_t abandon_ns = (int64_t)pool->settings.number[SB_SET_ABANDON_AFTER];
    if (before_ns < leak_ns && leak_ns <= held_ns)
        pool_observer.lease_is_overlong(holder, sb_buffer_index(bag, index), held_ns,
                                        OVERLONG_REPORTED);
    if (before_ns < abandon_ns && abandon_ns <= held_ns)
        pool_observer.lease_is_overlong(
            holder, sb_buffer_index(bag, index), held_ns,
            process_signal(holder->process.process, holder->entry.uid, SIGKILL)
                ? OVERLONG_HOLDER_KILLED
                : OVERLONG_KILL_FAILED);
}

static bool check_references(struct pool *pool, const struct sb_bag *bag, int64_t now)
{
    for (uint32_t index = sb_reference_first(bag), end = sb_reference_end(bag); index < end;
         index++) {
        struct sb_word word = sb_read_word(bag, index);
        if (!is_sound(pool, word))
            return false;
        if (word.has_holder)
            time_reference(pool, index, word, now);
    }
    return true;
}

static bool check_cells(struct pool *pool, const struct sb_bag *bag, int64_t now)
{
    for (uint32_t cell = 0, high_water = sb_cell_high_water(bag); cell < high_water; cell++) {
        struct sb_cell_owner who;
        if (!sb_cell_read_owner(bag, cell, &who))
            continue;
        struct member *member = member_at(&pool->members, who.member);
        if (!member || (uint16_t)member->entry.incarnation != who.incarnation)
            return false;
        if (!ARRAY_GROW(pool->sweep.signals, pool->sweep.signal_room, cell + 1))
            break;
        /* A living waiter answers at each recheck, unless it is in a long sleep. */
        uint32_t signal = atomic_load(&sb_cell_at(bag, cell)->signal);
        if (ages_waited_ns(&pool->ages, cell, sb_cell_ticket(bag, cell), now) &&
            signal == pool->sweep.signals[cell] && sb_signal_state(signal) != SB_SLEEPING_LONG)
            check_thread(member, who.tid);
        pool->sweep.signals[cell] = signal;
    }
    return true;
}

void sweep(struct pool *pool)
{
    probes_drain(); /* so that a death is put down to whatever saw it first */
    check_locks(pool);
    reclaim_pending(pool);
    if (!pool_advance(pool))
        return;
    const struct sb_bag *bag = pool_bag(pool);
    int64_t now = sb_now_ns();
    if (!check_slots(pool, bag, now) || !check_references(pool, bag, now) ||
        !check_cells(pool, bag, now)) {
        pool_shut(pool, "its shared memory was overwritten");
        pool_advance(pool);
        return;
    }
    atomic_fetch_add_explicit(&sb_header(bag)->sweeps, 1,
                              memory_order_relaxed); /* orders nothing */
    ages_sample(&pool->ages, bag, now);
    if (!pool->capacity.lifecycle)
        capacity_notify(&pool->capacity);
}

static int64_t cpu_time_ns(void)
{
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec * SB_SECOND + used.tv_nsec;
}

static void sweep_pools(struct timer *timer)
{
    int64_t began_ns = cpu_time_ns();
    bool any = false;
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        if (!pool->members.count && !pool->sweep.is_due && pool->state != POOL_SHUT &&
            pool->state != POOL_CLEARING)
            continue;
        any = true;
        if (!pool_is_open(pool) && sb_now_ns() < pool->retry_ns)
            continue;
        sweep(pool);
        queues_sweep(pool);
        /* This serves waiters that are in a long sleep behind stopped ones. */
        if (pool_is_open(pool) && sb_cells_any(&pool->segment.bag))
            sb_scan_for_waiters(pool_bag(pool), &pool->sweep.unanswered);
    }
    int64_t rest_ns = (cpu_time_ns() - began_ns) * REST_PER_WORK;
    rest_ns = rest_ns < LONGEST_INTERVAL_NS ? rest_ns : LONGEST_INTERVAL_NS;
    if (any)
        timer_start(timer, rest_ns > SWEEP_INTERVAL_NS ? rest_ns : SWEEP_INTERVAL_NS);
}
