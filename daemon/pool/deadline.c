#include "daemon/pool/deadline.h"

#include <signal.h>
#include <sys/param.h>

#include "daemon/os/log.h"
#include "daemon/pool/job.h"
#include "daemon/pool/redelivery.h"
#include "shm/deadline.h"
#include "shm/seat.h"
#include "shm/slot.h"

#define LEAST_SLEEP_NS (20 * SB_MS)
#define LONGEST_NS (INT64_MAX / 4) /* so that no sum of a helper's numbers overflows */

/* How much of host_timeout is left at each stage. docs/promises.md gives these too. */
static const int64_t percent_left[SB_DEADLINE_STAGES] = {[SB_START_DAEMON] = 75,
                                                         [SB_STOP_LENDING] = 40,
                                                         [SB_DAEMON_ENDS_LEASES] = 30,
                                                         [SB_MEMBERS_END_LEASES] = 15};

static bool has_deadline(struct pool *pool)
{
    return pool_is_open(pool) && pool->settings.text[SB_SET_CLUSTER] &&
           sb_has_deadline(&pool->segment.bag);
}

static bool find_clock(struct sb_bag *bag)
{
    static bool is_known;
    static int64_t offset_ns;
    if (!is_known && (is_known = sb_deadline_find_clock(bag)))
        offset_ns = bag->clock_offset_ns;
    bag->clock_offset_ns = offset_ns;
    return is_known;
}

/* The holders of a destroyed pool keep their slots, and so their deadline. False if it has none. */
static bool open_destroyed(const struct pool *pool, struct segment *segment)
{
    struct sb_error ignored;
    return pool_is_destroyed(pool) && pool->members.count && pool->settings.text[SB_SET_CLUSTER] &&
           segment_open(segment, pool->name, &pool->record, &pool->settings, false, &ignored) ==
               0 &&
           segment_map(segment, pool->record.slot_count, &ignored) == 0 &&
           sb_header(&segment->bag)->pool_id == pool->record.pool_id &&
           sb_has_deadline(&segment->bag) && find_clock(&segment->bag);
}

/* Members from before the deadline. */

static bool keeps_deadline(const struct sb_bag *bag, uint32_t member)
{
    return atomic_load(&bag->segment->member_flags[member]) & SB_MEMBER_KEEPS_DEADLINE;
}

static void check_old_members(struct pool *pool, const struct sb_bag *bag)
{
    if (!(sb_rules(bag) & SB_RULES_DEADLINE_IS_NEW))
        return;
    /* Each time, since a dispatch that read the old rules may have dropped WANTED. */
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++)
        sb_slot_want(bag, index);
    sb_seats_revoke_all(bag);
    struct member *member = member_next(&pool->members, 0);
    while (member && keeps_deadline(bag, member->index))
        member = member_next(member->all, member->index + 1);
    if (!member)
        atomic_fetch_and(&sb_header(bag)->rules, ~SB_RULES_DEADLINE_IS_NEW);
}

bool pool_can_obey_timeout(struct pool *pool)
{
    if (!has_deadline(pool))
        return false;
    const struct sb_bag *bag = pool_bag(pool);
    if (!(sb_rules(bag) & SB_RULES_DEADLINE_IS_NEW))
        return true;
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++) {
        sb_slot_want(bag, index); /* so its next borrow is a slow one, which notices */
        struct sb_word word = sb_read_word(bag, index);
        if (word.has_holder && !keeps_deadline(bag, word.owner))
            return false;
    }
    return true;
}

/* Ending leases. */

static void kill_holder(struct pool *pool, struct member *holder, uint32_t index)
{
    if (holder->is_abandoned)
        return;
    holder->entry.flags |= MEMBER_WAS_CUT_OFF;
    bool is_killed = member_is_job(holder)
                         ? job_kill(holder)
                         : process_signal(holder->process.process, holder->entry.uid, SIGKILL);
    holder->is_abandoned = true;
    log_line("pool %s: %s has slot %u past host_timeout, %s", pool->name, member_name(holder).text,
             index,
             is_killed ? "so it is killed" : "and cannot be killed; it is left to end itself");
}

/* Without its mark, a token's holder has no copy of the value, and would see the next token's. */
static bool can_revoke(struct pool *pool, const struct member *holder, uint32_t index,
                       struct sb_word word)
{
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    if (!pool_is_open(pool) || !lifecycle || !lifecycle->policy.rules.can_revoke ||
        index >= lifecycle->policy.count ||
        lifecycle->policy.slots[index].stage != STAGE_CIRCULATING)
        return false;
    return sb_kind_traits(pool->settings.kind)->has_connections ||
           atomic_load(sb_token_mark_at(&pool->segment.bag, index)) ==
               sb_token_mark(word.lease, holder->entry.incarnation);
}

static void end_lease(struct pool *pool, const struct sb_bag *bag, uint32_t index)
{
    if (pool_is_open(pool))
        ticket_revoke(pool, index);
    struct sb_word word = sb_read_word(bag, index);
    struct member *holder = sb_word_is_in_use(word) ? member_at(&pool->members, word.owner) : NULL;
    if (!holder)
        return;
    if (!can_revoke(pool, holder, index, word)) {
        kill_holder(pool, holder, index);
    } else if (sb_slot_release_to_daemon(bag, index, word.lease, 0, SB_END_DISCARDED)) {
        log_line("pool %s: %s has slot %u past host_timeout, so the slot is destroyed", pool->name,
                 member_name(holder).text, index);
        policy_lease_ended(&pool->capacity.lifecycle->policy, index, SB_END_REVOKED, sb_now_ns());
        capacity_notify(&pool->capacity);
    }
}

/* A host that is cut off may well be unable to destroy a token, and then its user must go. */
static void check_revoked_tokens(struct pool *pool, const struct sb_bag *bag, bool is_overdue)
{
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    if (!lifecycle || !sb_settings_revoke_tokens(&pool->settings))
        return;
    for (uint32_t index = 0, end = sb_slot_high_water(bag); index < end; index++) {
        uint64_t mark = atomic_load(sb_token_mark_at(bag, index));
        struct sb_word word = sb_read_word(bag, index);
        if (!mark || word.has_holder)
            continue;
        struct member *user = member_find(&pool->members, sb_token_mark_member(mark),
                                          sb_token_mark_incarnation(mark));
        if (word.state != SB_PARKED || word.is_fresh || lifecycle_is_vacant(lifecycle, index))
            atomic_compare_exchange_strong(sb_token_mark_at(bag, index), &mark, 0);
        else if (user && is_overdue)
            kill_holder(pool, user, index);
    }
}

/* Members may have cut any of them, so none is lent again even if the host is back at once. */
static void retire_connections(struct pool *pool)
{
    struct lifecycle *lifecycle = pool->capacity.lifecycle;
    if (!lifecycle || !sb_kind_traits(pool->settings.kind)->has_connections)
        return;
    for (uint32_t index = 0; index < lifecycle->policy.count; index++)
        lifecycle->policy.slots[index].must_destroy |= lifecycle_is_made(lifecycle, index);
}

static void set_expired(struct pool *pool, const struct sb_bag *bag, bool has_expired)
{
    if (atomic_exchange(&sb_deadline(bag)->has_expired, has_expired) == has_expired)
        return;
    if (has_expired) {
        log_line("pool %s: etcd has not answered in time for host_timeout, so this host stops "
                 "using its slots",
                 pool->name);
        retire_connections(pool);
    } else {
        log_line("pool %s: etcd has answered, so this host may use its slots", pool->name);
    }
    capacity_update(&pool->capacity);
}

static void end_leases(struct pool *pool, const struct sb_bag *bag)
{
    for (uint32_t index = 0, end = sb_slot_high_water(bag); index < end; index++)
        end_lease(pool, bag, index);
}

static void enforce(struct pool *pool)
{
    const struct sb_bag *bag = pool_bag(pool);
    check_old_members(pool, bag);
    bool has_expired = sb_deadline_has_passed(bag, SB_DAEMON_ENDS_LEASES);
    set_expired(pool, bag, has_expired);
    if (has_expired)
        end_leases(pool, bag);
    check_revoked_tokens(pool, bag, sb_deadline_has_passed(bag, SB_MEMBERS_END_LEASES));
}

static void enforce_all(struct timer *timer)
{
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        __attribute__((cleanup(segment_close))) struct segment old = SEGMENT_CLOSED;
        if (open_destroyed(pool, &old)) {
            timer_start(timer, MAX(sb_deadline_sleep_ns(&old.bag, sb_deadline_now_ns(&old.bag)),
                                   LEAST_SLEEP_NS));
            if (sb_deadline_has_passed(&old.bag, SB_DAEMON_ENDS_LEASES))
                end_leases(pool, &old.bag);
        }
        if (!has_deadline(pool))
            continue;
        const struct sb_bag *bag = &pool->segment.bag;
        int64_t sleep_ns = sb_deadline_sleep_ns(bag, sb_deadline_now_ns(bag));
        enforce(pool);
        /* Members take a token's mark to mean that it exists, so that is removed promptly. */
        bool is_ending = sb_has_expired(bag) && !sb_deadline_has_passed(bag, SB_MEMBERS_END_LEASES);
        timer_start(timer, is_ending ? LEAST_SLEEP_NS : MAX(sleep_ns, LEAST_SLEEP_NS));
    }
}

static struct timer enforcement = {.on_time = enforce_all};

/* Publishing. */

static void set_stages_before(const struct sb_bag *bag, enum sb_deadline_stage first_never)
{
    int64_t stage_ns[SB_DEADLINE_STAGES];
    for (enum sb_deadline_stage stage = 0; stage < SB_DEADLINE_STAGES; stage++)
        stage_ns[stage] = stage < first_never ? 0 : SB_NO_DEADLINE;
    sb_deadline_set(bag, stage_ns);
}

static void publish(const struct sb_bag *bag, int64_t expires_ns, int64_t timeout_ns)
{
    if (timeout_ns <= 0) {
        set_stages_before(bag, 0);
        return;
    }
    timeout_ns = MIN(timeout_ns, LONGEST_NS);
    expires_ns = MIN(MAX(expires_ns, 0), 2 * LONGEST_NS) - bag->clock_offset_ns;
    expires_ns = MIN(expires_ns, sb_deadline_now_ns(bag) + timeout_ns);
    int64_t stage_ns[SB_DEADLINE_STAGES];
    for (size_t stage = 0; stage < SB_DEADLINE_STAGES; stage++)
        stage_ns[stage] = expires_ns - timeout_ns / 100 * percent_left[stage];
    sb_deadline_set(bag, stage_ns);
}

/* Each step may be done again, since the state is written last. */
static void begin_deadline(struct pool *pool, const struct sb_bag *bag)
{
    bool is_new =
        atomic_load(&sb_deadline(bag)->state) == SB_NOT_IN_CLUSTER && !pool->members.count;
    set_stages_before(bag, is_new ? SB_MEMBERS_END_LEASES : 0);
    atomic_store(&sb_deadline(bag)->has_expired, is_new);
    atomic_fetch_or(&sb_header(bag)->rules, SB_RULES_DEADLINE_IS_NEW);
    atomic_store(&sb_deadline(bag)->state, SB_WITH_DEADLINE);
    check_old_members(pool, bag);
}

void pool_update_deadline(struct pool *pool)
{
    if (!pool->settings.text[SB_SET_CLUSTER])
        return;
    timer_start(&enforcement, 0);
    if (!pool_is_open(pool))
        return;
    const struct sb_bag *bag = pool_bag(pool);
    find_clock(&pool->segment.bag);
    /* After `unset` it goes on until the other hosts have been told. */
    bool is_wanted = pool->settings.number[SB_SET_HOST_TIMEOUT] ||
                     sb_deadline_due_ns(bag, SB_STOP_LENDING) != SB_NO_DEADLINE;
    if (!is_wanted) {
        atomic_store(&sb_deadline(bag)->state, SB_WITHOUT_DEADLINE);
        atomic_fetch_and(&sb_header(bag)->rules, ~SB_RULES_DEADLINE_IS_NEW);
    } else if (!sb_has_deadline(bag)) {
        begin_deadline(pool, bag);
    }
}

void pool_set_deadline(struct pool *pool, int64_t expires_ns, int64_t timeout_ns)
{
    __attribute__((cleanup(segment_close))) struct segment old = SEGMENT_CLOSED;
    if (open_destroyed(pool, &old)) {
        publish(segment_bag(&old), expires_ns, timeout_ns);
        timer_start(&enforcement, 0);
    }
    if (!pool_is_open(pool))
        return;
    const struct sb_bag *bag = pool_bag(pool);
    if (!find_clock(&pool->segment.bag) && timeout_ns > 0) {
        log_seldom("pool %s: host_timeout needs /proc, to learn the clock's offset", pool->name);
        return;
    }
    if (timeout_ns > 0 && !sb_has_deadline(bag))
        begin_deadline(pool, bag);
    /* A daemon that was stopped may hear of a renewal before its timer fires. */
    if (has_deadline(pool))
        enforce(pool);
    publish(bag, expires_ns, timeout_ns);
    if (has_deadline(pool))
        enforce(pool);
    pool_update_deadline(pool);
}
