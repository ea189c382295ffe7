/* What only `slotbag run` and the Python binding ask of an open pool. */
#include "client/lib/internal.h"

#include "client/lib/deadline.h"
#include "client/lib/ending.h"
#include "client/lib/lease.h"
#include "shm/bag_ops.h"
#include "shm/hint.h"
#include "shm/plan.h"
#include "shm/queue.h"
#include "shm/seat.h"

uint32_t sb_pool_slot_limit(struct slotbag *pool)
{
    return atomic_load(&sb_header(&sb_handle_of(pool)->bag)->slot_limit);
}

bool sb_pool_is_in_cluster(struct slotbag *pool)
{
    return sb_is_in_cluster(&sb_handle_of(pool)->bag);
}

bool sb_pool_is_full(struct slotbag *pool, size_t n, bool after_waiters)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    const struct sb_header *header = sb_header(bag);
    struct sb_newcomer self = {pool->member, (uint32_t)n, sb_handle_of(pool)->pick};
    bool is_planned = self.pick || sb_is_planned(bag);
    if (is_planned && !sb_plan_needs_no_return(bag, &self, !after_waiters))
        return true;
    uint32_t ahead = after_waiters && !is_planned ? sb_cells_demand(bag) : 0;
    struct sb_usage usage = sb_count_usage(bag);
    uint32_t working = header->working_limit;
    return header->paused || !sb_may_lend(pool) || header->nothing_works ||
           usage.held + usage.queued + ahead + n > (working ? working : header->slot_limit);
}

bool sb_pool_may_get_claims(struct slotbag *pool, size_t n)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    const struct sb_header *header = sb_header(bag);
    return header->may_get_claims && !header->paused &&
           sb_count_usage(bag).held + n <= header->slot_limit;
}

bool sb_borrow_would_ask_daemon(struct slotbag *pool)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    return sb_header(bag)->on_demand && sb_hint_find(bag, &(uint64_t){0}) == SB_NONE &&
           sb_seats_find_free(bag) == SB_NONE;
}

void sb_job_fds(struct slotbag *pool, int *lock_fd, int *guard_fd, int *segment_fd)
{
    *segment_fd = sb_handle_of(pool)->segment_fd;
    *lock_fd = sb_handle_of(pool)->lock_fd;
    *guard_fd = sb_handle_of(pool)->guard_fd;
}

static struct sb_bag job_bag = {.capacity = SB_MAX_SLOTS};

int sb_job_watch_deadline(int segment_fd, const struct sb_call *member, void (*end_job)(void))
{
    static struct sb_run_dir run_dir;
    static struct sb_deadline_watch watch;
    run_dir = member->run_dir;
    void *segment = mmap(NULL, sb_segment_size(SB_MAX_SLOTS), PROT_READ | PROT_WRITE, MAP_SHARED,
                         segment_fd, 0);
    if (segment == MAP_FAILED)
        return sb_fail_errno(&sb_last_error, "cannot map pool '%s'", member->request.name);
    job_bag.segment = segment;
    watch = (struct sb_deadline_watch){.bag = &job_bag,
                                       .run_dir = &run_dir,
                                       .member = member->request.member,
                                       .incarnation = member->request.incarnation,
                                       .end_leases = end_job,
                                       .is_lasting = true};
    return sb_deadline_watch(&watch, member->request.name);
}

bool sb_job_is_past_deadline(void)
{
    return sb_deadline_has_passed(&job_bag, SB_DAEMON_ENDS_LEASES);
}

void sb_job_return(struct slotbag *pool, const struct slotbag_lease leases[], size_t n, bool died)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    for (size_t i = 0; i < n; i++) {
        /* A job never sees its buffer, so what was true of that is true for the next holder. */
        if (!died && sb_handle_of(pool)->traits->has_buffers) {
            sb_put_back(pool, sb_grant_of(&leases[i]));
            continue;
        }
        int rc = sb_end_lease(pool, leases[i].index, leases[i].private_words[SB_LEASE_WORD],
                              died ? SB_END_HOLDER_DIED : SB_END_RETURNED);
        if (rc == 0 && died)
            sb_count(&sb_header(bag)->counters.reclaimed);
    }
    atomic_fetch_or(&bag->segment->member_flags[pool->member], SB_MEMBER_LEFT);
}

bool sb_may_succeed_at_once(struct slotbag *pool, int queue, uint32_t likely_slot)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (!sb_key(pool) || handle->traits->has_connections)
        return false;
    if (queue >= 0)
        return sb_queue_backlog(&handle->bag, (uint32_t)(queue & ~SB_AWAIT_ALL));
    return sb_read_word(&handle->bag, likely_slot).state == SB_FREE ||
           sb_hint_find(&handle->bag, &(uint64_t){0}) != SB_NONE;
}

void sb_end_idle_deadline_thread(struct slotbag *pool)
{
    sb_deadline_unwatch(&pool->watch, true);
}

bool sb_holds_any(struct slotbag *pool)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    for (struct sb_word_walk walk = sb_walk_words(bag); sb_key(pool) && sb_walk_next(&walk);) {
        struct sb_word word = sb_read_word(bag, walk.index);
        if (word.has_holder && word.owner == pool->member)
            return true;
    }
    return false;
}

int sb_check_lease(struct slotbag *pool, const struct slotbag_lease *lease)
{
    return sb_lease_is_ours(pool, lease) ? 0 : sb_stale(pool, lease);
}

int sb_give_up(struct slotbag *pool, struct slotbag_lease *lease)
{
    if (sb_lease_is_message(lease))
        return slotbag_put_back(pool, lease, SLOTBAG_FAILED);
    return sb_handle_of(pool)->traits->has_connections ? slotbag_discard(pool, lease)
                                                       : slotbag_return(pool, lease);
}
