/* SPDX-License-Identifier: MIT */
#include "shapes.h"

#include <sched.h>
#include <stdio.h>

/* A system call at every wait would be most of the figure, and would hide the pool's part. */
#define SPINS_BEFORE_YIELD 4096

ALWAYS_INLINE void cycle(struct slotbag *pool)
{
    struct slotbag_lease lease;

    must(slotbag_borrow(pool, -1, &lease));
    must(slotbag_return(pool, &lease));
}

struct tally use_one_slot(void *argument, const struct loop_params *loop)
{
    const struct trial *trial = argument;
    struct tally tally = {0};

    for (; !is_over(loop); tally.cycles++)
        cycle(trial->pools[0]);
    return tally;
}

struct tally use_local(void *argument, const struct loop_params *loop)
{
    const struct trial *trial = argument;
    const struct slotbag_lease *lease = NULL;
    struct tally tally = {0};

    for (; !is_over(loop); tally.cycles++)
        must(slotbag_local(trial->pools[0], -1, &lease));
    return tally;
}

struct tally use_pools_in_turn(void *argument, const struct loop_params *loop)
{
    const struct trial *trial = argument;
    unsigned count = trial->shape->count;
    struct tally tally = {0};

    for (; !is_over(loop); tally.cycles += count)
        for (unsigned i = 0; i < count; i++)
            cycle(trial->pools[i]);
    return tally;
}

struct tally hold_several(void *argument, const struct loop_params *loop)
{
    const struct trial *trial = argument;
    unsigned count = trial->shape->count;
    struct slotbag_lease leases[MOST_HELD];
    struct tally tally = {0};

    for (; !is_over(loop); tally.cycles += count) {
        for (unsigned i = 0; i < count; i++)
            must(slotbag_borrow(trial->pools[0], -1, &leases[i]));
        for (unsigned i = 0; i < count; i++)
            must(slotbag_return(trial->pools[0], &leases[i]));
    }
    return tally;
}

struct tally pick_last(void *argument, const struct loop_params *loop)
{
    const struct trial *trial = argument;
    char value[16];
    struct slotbag_lease lease;
    struct tally tally = {0};

    snprintf(value, sizeof(value), "%u", trial->shape->workload.slots - 1);
    for (; !is_over(loop); tally.cycles++) {
        must(slotbag_borrow_values(trial->pools[0], (const char *[]){value, NULL}, 1, -1, &lease));
        must(slotbag_return(trial->pools[0], &lease));
    }
    return tally;
}

struct tally borrow_together(void *argument, const struct loop_params *loop)
{
    const struct trial *trial = argument;
    unsigned count = trial->shape->count;
    struct slotbag_lease leases[MOST_HELD];
    struct tally tally = {0};

    for (; !is_over(loop); tally.cycles += count) {
        must(slotbag_borrow_many(trial->pools[0], count, -1, leases));
        for (unsigned i = 0; i < count; i++)
            must(slotbag_return(trial->pools[0], &leases[i]));
    }
    return tally;
}

/* Waits for the other worker to raise a counter to `wanted`. False if the round ends first. */
static bool await_count(const _Atomic uint64_t *counter, uint64_t wanted,
                        const struct loop_params *loop)
{
    for (unsigned spins = 1; !is_over(loop); spins++) {
        /* Acquire: pairs with the release in advance(). */
        if (atomic_load_explicit(counter, memory_order_acquire) >= wanted)
            return true;
        if (spins % SPINS_BEFORE_YIELD == 0)
            sched_yield();
    }
    return false;
}

/* Release: hands an entry of the ring to the other worker. Pairs with await_count(). */
static void advance(_Atomic uint64_t *counter, uint64_t value)
{
    atomic_store_explicit(counter, value, memory_order_release);
}

static void return_from_ring(const struct trial *trial, const struct loop_params *loop)
{
    struct trial_shared *shared = trial->shared;

    for (uint64_t next = shared->returned; await_count(&shared->passed, next + 1, loop);) {
        must(slotbag_return(trial->pools[0], &shared->ring[next % RING]));
        advance(&shared->returned, ++next);
    }
}

struct tally return_elsewhere(void *argument, const struct loop_params *loop)
{
    const struct trial *trial = argument;
    struct trial_shared *shared = trial->shared;
    struct tally tally = {0};

    if (loop->worker != 0) {
        return_from_ring(trial, loop);
        return tally;
    }
    for (uint64_t next = shared->passed;
         await_count(&shared->returned, next < RING ? 0 : next - RING + 1, loop);) {
        for (unsigned i = 0; i < trial->shape->count; i++)
            cycle(trial->pools[0]);
        must(slotbag_borrow(trial->pools[0], -1, &shared->ring[next % RING]));
        advance(&shared->passed, ++next);
        tally.cycles += trial->shape->count + 1;
    }
    return tally;
}

static void step_word(_Atomic uint64_t *word, uint64_t from)
{
    must(atomic_compare_exchange_strong(word, &from, from + 1) ? 0 : -1);
}

struct tally return_elsewhere_bare(void *argument, const struct loop_params *loop)
{
    struct trial_shared *shared = ((const struct trial *)argument)->shared;
    struct tally tally = {0};

    if (loop->worker != 0) {
        for (uint64_t next = shared->returned; await_count(&shared->passed, next + 1, loop);) {
            const struct slotbag_lease *lease = &shared->ring[next % RING];

            step_word(&shared->bare_slots[lease->index].word, lease->private_words[0]);
            advance(&shared->returned, ++next);
        }
        return tally;
    }
    for (uint64_t next = shared->passed;
         await_count(&shared->returned, next < RING ? 0 : next - RING + 1, loop); tally.cycles++) {
        uint32_t index = next % RING;
        uint64_t word = shared->bare_slots[index].word;

        step_word(&shared->bare_slots[index].word, word);
        shared->ring[index] = (struct slotbag_lease){.index = index, .private_words = {word + 1}};
        advance(&shared->passed, ++next);
    }
    return tally;
}

struct tally alternate(void *argument, const struct loop_params *loop)
{
    const struct trial *trial = argument;
    struct tally tally = {0};
    uint64_t next = trial->shared->passed;

    for (next += next % 2 != loop->worker; await_count(&trial->shared->passed, next, loop);
         next += 2) {
        for (unsigned i = 0; i < trial->shape->count; i++)
            cycle(trial->pools[0]);
        advance(&trial->shared->passed, next + 1);
        tally.cycles += trial->shape->count;
    }
    return tally;
}

struct tally borrow_rarely_beside_others(void *argument, const struct loop_params *loop)
{
    const struct trial *trial = argument;
    struct tally tally = {0};
    int64_t total_ns = 0;

    if (loop->worker != 0)
        return use_one_slot(argument, loop);
    for (; !is_over(loop); tally.cycles++) {
        sleep_ns(SB_MS);

        int64_t asked_ns = sb_now_ns();
        cycle(trial->pools[0]);
        total_ns += sb_now_ns() - asked_ns;
    }
    trial->shared->rare_borrow_ns = (double)total_ns / (double)tally.cycles;
    return tally;
}
