#include "daemon/pool/sweep.h"

#include "common/clock.h"
#include "daemon/os/array.h"
#include "daemon/os/probes.h"
#include "daemon/pool/exec_check.h"
#include "daemon/pool/history.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/redelivery.h"
#include "daemon/pool/supply.h"

#define INTERVAL_NS (200 * SB_MS)
#define LONGEST_INTERVAL_NS (5 * SB_SECOND)
#define REST_PER_WORK 200  /* sweeping large pools takes at most this small a share of a core */
#define LOCKS_PER_SWEEP 64 /* the kernel walks all of a pool's locks to test one */
#define THREADS_PER_SWEEP 4096

static void sweep_pools(struct timer *timer);
static struct timer sweeping = {.on_time = sweep_pools};

void sweep_soon(void)
{
    if (!sweeping.pending)
        timer_start(&sweeping, INTERVAL_NS);
}

static void check_locks(struct pool *pool)
{
    for (uint32_t step = 0, checked = 0; step < pool->member_room && checked < LOCKS_PER_SWEEP;
         step++) {
        pool->next_lock_check = (pool->next_lock_check + 1) % pool->member_room;
        struct member *member = pool->members[pool->next_lock_check];
        if (!member)
            continue;
        checked += !member->unlocked_ns;
        if (member_is_unlocked(member))
            settle_soon(member);
    }
}

/* True if it was seen at the last sweep too. */
static bool sight(struct sighting *sighting, uint64_t what, int64_t now)
{
    if (sighting->since_ns && sighting->what == what)
        return true;
    *sighting = (struct sighting){what, now};
    return false;
}

static int64_t age_of(const struct sighting *sighting, uint64_t what, int64_t now)
{
    return sighting->since_ns && sighting->what == what ? now - sighting->since_ns : 0;
}

int64_t sweep_held_ns(const struct pool *pool, uint32_t index, uint64_t word, int64_t now)
{
    return index < pool->slot_sighting_room
               ? age_of(&pool->slot_sightings[index], sb_word_generation(word), now)
               : 0;
}

int64_t sweep_waited_ns(const struct pool *pool, uint32_t cell, uint64_t ticket, int64_t now)
{
    return cell < pool->cell_sighting_room ? age_of(&pool->cell_sightings[cell].wait, ticket, now)
                                           : 0;
}

static void check_thread(struct member *member, uint32_t tid)
{
    int64_t valid_ns = sb_now_ns() + THREAD_NUMBER_LIFE_NS;
    if (!process_thread_is_gone(member->process.process, tid) || member_is_unlocked(member))
        return;
    /* An exec ends threads too, some time before it frees the lock, and keeps their tokens. */
    bool has_locals =
        atomic_load(&member->pool->segment.bag.segment->marks[member->index]) & SB_MARK_LOCALS;
    if (!has_locals || exec_is_ruled_out(member, tid))
        settle_thread_seen_by(SB_SEEN_BY_SWEEP, member, tid, valid_ns);
}

/* Members only ever write words that pass this. */
static bool is_sound(const struct pool *pool, uint64_t word)
{
    switch (sb_word_state(word)) {
    case SB_HELD:
    case SB_LEAVING:
        return member_at(pool, sb_word_owner(word));
    case SB_FREE:
        return sb_word_owner(word) == 0;
    case SB_QUEUED:
        return sb_word_owner(word) < pool->segment.queue_count;
    case SB_OFFERED:
    case SB_PARKED:
        return true;
    default:
        return false;
    }
}

/* Zeroed words look parked, and would starve the pool in silence. */
static bool too_many_parked(const struct pool *pool, const struct sb_bag *bag)
{
    if (pool->draining || pool->record.paused || pool->life)
        return false;
    uint32_t parked = 0;
    for (uint32_t index = 0, end = sb_min(sb_slot_high_water(bag) + 1, sb_slot_count(bag));
         index < end; index++)
        parked += sb_word_state(atomic_load(sb_word_at(bag, index))) == SB_PARKED;
    return parked > pool->record.slot_count - pool_limit(pool);
}

/* Sweeps cease with the last member, so a lease is taken to end within an interval of the last. */
static void notice_end(struct pool *pool, struct sighting *lease, uint64_t word, int64_t now)
{
    if (!lease->since_ns || (sb_word_has_holder(word) && lease->what == sb_word_generation(word)))
        return;
    int64_t latest_ns = pool->swept_ns + INTERVAL_NS;
    history_count_lease(pool, (now < latest_ns ? now : latest_ns) - lease->since_ns);
    lease->since_ns = 0;
}

static bool sweep_slots(struct pool *pool, const struct sb_bag *bag, int64_t now)
{
    uint32_t high_water = sb_slot_high_water(bag);
    if (!ARRAY_GROW(pool->slot_sightings, pool->slot_sighting_room, high_water))
        return true;
    uint64_t ended = 0;
    for (uint32_t index = 0, threads = 0; index < high_water; index++) {
        uint64_t word = atomic_load(sb_word_at(bag, index)) & ~SB_SLOW_BITS;
        if (!is_sound(pool, word))
            return false;
        ended += sb_word_generation(word) - sb_word_has_holder(word);
        notice_end(pool, &pool->slot_sightings[index], word, now);
        if (!sb_word_has_holder(word) ||
            !sight(&pool->slot_sightings[index], sb_word_generation(word), now))
            continue;
        uint32_t tid = sb_slot_bound_thread(bag, index, word);
        if (tid && threads++ < THREADS_PER_SWEEP)
            check_thread(member_at(pool, sb_word_owner(word)), tid);
    }
    history_count_unseen(pool, ended);
    pool->swept_ns = now;
    return true;
}

static bool sweep_cells(struct pool *pool, const struct sb_bag *bag, int64_t now)
{
    uint32_t high_water = sb_cell_high_water(bag);
    for (uint32_t cell = 0; cell < high_water; cell++) {
        struct sb_cell_owner who;
        if (!sb_cell_read_owner(bag, cell, &who))
            continue;
        struct member *member = member_at(pool, who.member);
        if (!member || (uint16_t)member->entry.incarnation != who.incarnation)
            return false;
        if (!ARRAY_GROW(pool->cell_sightings, pool->cell_sighting_room, cell + 1))
            break;
        /* A living waiter answers at each recheck, unless it dozes. */
        struct cell_sighting *seen = &pool->cell_sightings[cell];
        uint32_t signal = atomic_load(&sb_cell_at(bag, cell)->signal);
        if (sight(&seen->wait, sb_cell_ticket(bag, cell), now) && signal == seen->signal &&
            sb_signal_state(signal) != SB_SLEEPING_LONG)
            check_thread(member, who.tid);
        seen->signal = signal;
    }
    return true;
}

void sweep(struct pool *pool)
{
    probes_drain(); /* so that a death is put down to whatever saw it first */
    check_locks(pool);
    settle(pool);
    if (!pool_verify(pool))
        return;
    const struct sb_bag *bag = pool_bag(pool);
    int64_t now = sb_now_ns();
    if (!sweep_slots(pool, bag, now) || !sweep_cells(pool, bag, now) ||
        too_many_parked(pool, bag) || sb_slot_count(bag) != pool->record.slot_count) {
        pool_shut(pool, "its segment was overwritten");
        pool_verify(pool);
    } else if (pool->draining && !pool->life) {
        supply_update(pool);
    }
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
        if (!pool->member_count)
            continue;
        any = true;
        sweep(pool);
        mail_mend(pool);
        /* For waiters that doze behind stopped ones. */
        if (pool_is_open(pool) && sb_cells_any(&pool->segment.bag))
            sb_scan_for_waiters(pool_bag(pool), &pool->unanswered);
    }
    int64_t rest_ns = (cpu_time_ns() - began_ns) * REST_PER_WORK;
    rest_ns = rest_ns < LONGEST_INTERVAL_NS ? rest_ns : LONGEST_INTERVAL_NS;
    if (any)
        timer_start(timer, rest_ns > INTERVAL_NS ? rest_ns : INTERVAL_NS);
}
