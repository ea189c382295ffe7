#include "client/lib/bias.h"

#include <stdlib.h>
#include <string.h>

#include "client/lib/fork_guard.h"
#include "shm/barrier.h"
#include "shm/seat.h"

/*
 * A thread earns a bias by meeting a number of sampled leases with no contention between them. A
 * revocation can cost as much as 2,500 biased borrows save, so a bias that ends early doubles that
 * number, and one that lasts halves it.
 */
#define SAMPLE_PERIOD 1024u
#define LEAST_SAMPLES 2u
#define MOST_SAMPLES 512u
#define LASTING_BORROWS (UINT64_C(1) << 17)

SB_EXPORT SB_THREAD_LOCAL size_t slotbag_private_thread;
static SB_THREAD_LOCAL uint32_t samples_met;

static bool is_prepared;
static pthread_key_t at_thread_exit;
static _Atomic bool numbers_taken[SB_BIASED_THREADS];
static LIST_HEAD(, sb_handle) handles; /* those that may have biases; under the fork guard */

static bool is_set_to(const char *mode)
{
    const char *given = secure_getenv("SLOTBAG_BIAS");
    return given && !strcmp(given, mode);
}

static size_t offset_of_thread(size_t number)
{
    return offsetof(struct slotbag, threads) + number * SB_CACHE_LINE;
}

static bool number_thread(void)
{
    for (size_t number = 0; !slotbag_private_thread && number < SB_BIASED_THREADS; number++) {
        /* Pairs with the store in end_thread(): the number's last thread has finished with it. */
        if (atomic_load(&numbers_taken[number]) || atomic_exchange(&numbers_taken[number], true))
            continue;
        if (pthread_setspecific(at_thread_exit, &numbers_taken[number]) != 0) {
            atomic_store(&numbers_taken[number], false);
            return false;
        }
        slotbag_private_thread = offset_of_thread(number);
    }
    return slotbag_private_thread;
}

/* Relaxed: only the thread itself stores its number here, and takes it away again. */
static bool is_own(const struct sb_bias *bias)
{
    return atomic_load_explicit(&bias->thread, memory_order_relaxed) == slotbag_private_thread;
}

/* The fast paths follow these pointers without a check. */
static void forget(struct slotbag *pool, struct sb_bias *gone)
{
    if (*slotbag_private_top(pool) == &gone->fast)
        *slotbag_private_top(pool) = NULL;
    for (uint32_t seat = 0, used = atomic_load(&pool->seats_used); seat < used; seat++) {
        struct sb_bias *bias = &pool->biases[seat];
        if (is_own(bias) && bias->fast.below == &gone->fast)
            bias->fast.below = &bias->fast;
    }
    /* Relaxed: freeing the seat publishes it to the thread that takes the seat next. */
    atomic_store_explicit(&gone->thread, 0, memory_order_relaxed);
}

static void end_thread(void *number_taken)
{
    sb_fork_guard_lock();
    struct sb_handle *handle = NULL;
    LIST_FOREACH (handle, &handles, bias_link) {
        struct slotbag *pool = handle->pool;
        for (uint32_t seat = 0, used = atomic_load(&pool->seats_used); seat < used; seat++) {
            if (is_own(&pool->biases[seat])) {
                forget(pool, &pool->biases[seat]);
                sb_seat_vacate(&handle->bag, seat);
            }
        }
    }
    sb_fork_guard_unlock();
    slotbag_private_thread = 0;
    atomic_store((_Atomic bool *)number_taken, false);
}

/* At load, when a process seldom has a second thread, so that registering is quick. */
__attribute__((constructor)) static void prepare(void)
{
    if (is_set_to("never"))
        sb_barrier_forbid();
    is_prepared = SB_HAS_BIAS && sb_barrier_register() &&
                  pthread_key_create(&at_thread_exit, end_thread) == 0;
}

void sb_bias_join(struct slotbag *pool)
{
    struct sb_handle *handle = sb_handle_of(pool);
    bool is_forced = is_set_to("always");
    pool->sample_mask = sb_word_sample_mask(0);
    /* Again, since nothing documents that a child inherits it. Where it does, this is quick. */
    if (!is_prepared || is_set_to("never") || !sb_barrier_register())
        return;
    pool->sample_mask = sb_word_sample_mask(is_forced ? 1 : SAMPLE_PERIOD);
    pool->samples_needed = is_forced ? 0 : LEAST_SAMPLES;
    sb_fork_guard_lock();
    if (!handle->bias_link.le_prev) /* a forked child finds it listed */
        LIST_INSERT_HEAD(&handles, handle, bias_link);
    sb_fork_guard_unlock();
}

void sb_bias_leave(struct slotbag *pool)
{
    struct sb_handle *handle = sb_handle_of(pool);
    sb_fork_guard_lock();
    if (handle->bias_link.le_prev)
        LIST_REMOVE(handle, bias_link);
    sb_fork_guard_unlock();
    for (uint32_t seat = 0, used = atomic_load(&pool->seats_used); seat < used; seat++)
        if (atomic_load(&pool->biases[seat].thread))
            sb_seat_vacate(&handle->bag, seat);
}

void sb_bias_note_contention(void)
{
    samples_met = 0;
}

/* Relaxed: a guess, which threads may spoil for each other. It stays 0 where bias is forced. */
static void adjust_samples_needed(struct slotbag *pool, bool has_paid)
{
    uint32_t needed = atomic_load_explicit(&pool->samples_needed, memory_order_relaxed);
    if (has_paid ? needed > LEAST_SAMPLES : needed < MOST_SAMPLES)
        atomic_store_explicit(&pool->samples_needed, has_paid ? needed / 2 : needed * 2,
                              memory_order_relaxed);
    samples_met = 0;
}

/* Frees the seats of this thread whose slots were taken while it was not using them. */
static void free_revoked_seats(struct slotbag *pool)
{
    for (uint32_t seat = 0, used = atomic_load(&pool->seats_used); seat < used; seat++) {
        struct slotbag_private_bias *bias = &pool->biases[seat].fast;
        if (is_own(&pool->biases[seat]) && !slotbag_private_stands(bias))
            sb_bias_settle(pool, bias, slotbag_private_word(bias));
    }
}

static bool has_earned(struct slotbag *pool)
{
    return samples_met >= atomic_load_explicit(&pool->samples_needed, memory_order_relaxed);
}

static struct slotbag_private_bias *remember(struct slotbag *pool, uint32_t index, uint64_t granted,
                                             uint64_t biased)
{
    uint32_t seat = sb_word_decode(biased).owner;
    sb_raise(&pool->seats_used, seat + 1);
    struct sb_bias *bias = &pool->biases[seat];
    bias->fast = (struct slotbag_private_bias){
        .seat = (uint64_t *)&sb_seat_at(&sb_handle_of(pool)->bag, seat)->word,
        .slot = (const uint64_t *)&pool->slots[index].word,
        .biased = biased,
        .borrow_step = pool->grant_step,
        .return_step = sb_word_returned(granted) - granted,
        .below = &bias->fast};
    bias->first_generation = sb_word_decode(granted).generation;
    atomic_store_explicit(&bias->thread, slotbag_private_thread, memory_order_relaxed);
    return &bias->fast;
}

struct slotbag_private_bias *sb_bias_try_earn(struct slotbag *pool,
                                              const struct slotbag_lease *lease)
{
    uint64_t granted = lease->private_words[SB_LEASE_WORD];
    struct sb_word word = sb_word_decode(granted);
    samples_met += samples_met < MOST_SAMPLES;
    if (!has_earned(pool) || word.state != SB_HELD || word.is_message || !number_thread())
        return NULL;
    free_revoked_seats(pool);
    if (!has_earned(pool))
        return NULL;
    uint64_t biased = sb_seat_take(&sb_handle_of(pool)->bag, lease->index, granted);
    if (biased)
        return remember(pool, lease->index, granted, biased);
    adjust_samples_needed(pool, false);
    return NULL;
}

uint64_t sb_bias_settle(struct slotbag *pool, struct slotbag_private_bias *revoked,
                        uint64_t proposal)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    struct sb_bias *bias = (struct sb_bias *)revoked;
    uint32_t seat = (uint32_t)(bias - pool->biases);
    uint64_t outcome = sb_seat_settle(bag, seat, proposal);
    uint64_t borrows = sb_word_decode(outcome).generation - bias->first_generation;
    adjust_samples_needed(pool, borrows >= LASTING_BORROWS);
    forget(pool, bias);
    sb_seat_free(bag, seat);
    return outcome;
}
