#include "shm/bag_ops.h"

#include "shm/cell.h"
#include "shm/seat.h"
#include "shm/slot.h"
#include "shm/waker.h"

struct sb_usage sb_count_usage(const struct sb_bag *bag)
{
    struct sb_usage usage = {0};
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        uint64_t word = sb_load_word(bag, index);
        usage.held += sb_word_has_holder(word);
        usage.queued += sb_word_state(word) == SB_QUEUED;
    }
    for (uint32_t row = 0, rows = sb_cell_high_water(bag) / 64; row < rows; row++)
        usage.waiting +=
            (uint32_t)__builtin_popcountll(atomic_load(&sb_header(bag)->wait_list[row]));
    return usage;
}

/* Relaxed: a reader that meets a change halfway gets a garbled sentence, and no worse. */
void sb_bag_set_problem(const struct sb_bag *bag, const char *problem, bool failing)
{
    struct sb_header *header = sb_header(bag);
    for (size_t i = 0; i < SB_PROBLEM_SIZE && (i == 0 || problem[i - 1]); i++)
        atomic_store_explicit(&header->problem[i], problem[i], memory_order_relaxed);
    /* (W): a waiter sees this when it scans, or is woken below. */
    if (!atomic_exchange(&header->failing, failing) && failing &&
        sb_rules(bag) & SB_RULES_FAIL_FAST)
        sb_cells_wake_all(bag);
}

void sb_bag_problem(const struct sb_bag *bag, char problem[SB_PROBLEM_SIZE])
{
    const struct sb_header *header = sb_header(bag);
    for (size_t i = 0; i < SB_PROBLEM_SIZE - 1; i++)
        problem[i] = atomic_load_explicit(&header->problem[i], memory_order_relaxed);
    problem[SB_PROBLEM_SIZE - 1] = '\0';
}

void sb_bag_set_working_limit(const struct sb_bag *bag, uint32_t limit)
{
    if (atomic_load(&sb_header(bag)->working_limit) == limit)
        return;
    struct sb_waker waker = sb_waker_begin(bag);
    sb_waker_announce(bag, &waker);
    /* (W): a multi-slot waiter sees this in its scan, or is woken to drop or take its offers. */
    atomic_store(&sb_header(bag)->working_limit, limit);
    sb_cells_wake_multi_slot(bag);
    sb_waker_end(bag, waker);
}

void sb_bag_format(const struct sb_bag *bag, uint64_t pool_id)
{
    struct sb_header *header = sb_header(bag);
    header->layout_version = SB_LAYOUT_VERSION;
    header->pool_id = pool_id;
    atomic_store(&header->cell_high_water, SB_CELLS_PER_BLOCK);
    /* Last of all: a daemon killed before this leaves a segment that its successor makes anew. */
    atomic_store(&header->magic, SB_MAGIC);
}

/* A word of zeroes is parked and has never been lent, so new slots need no writing. */
void sb_bag_grow(const struct sb_bag *bag, uint32_t slot_count)
{
    atomic_store(&sb_header(bag)->slot_count, slot_count);
}

void sb_bag_close(const struct sb_bag *bag)
{
    /* Pairs with the load in sb_scan(): a waiter sees this, or is woken below. */
    atomic_store(&sb_header(bag)->closed, 1);
    /* The fast path reads nothing but the word. */
    sb_seats_revoke_all(bag);
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++)
        sb_slot_recall(bag, index);
    sb_cells_wake_all(bag);
}

bool sb_bag_is_intact(const struct sb_bag *bag, uint64_t pool_id)
{
    const struct sb_header *header = sb_header(bag);
    return atomic_load(&header->magic) == SB_MAGIC && header->layout_version == SB_LAYOUT_VERSION &&
           header->pool_id == pool_id && !atomic_load(&header->closed);
}
