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

/*
 * A process may have several copies of the library, and no two threads may have one offset. Copies
 * that share the first variable share the second. Each of the others has its own pthread key, and
 * so its own row of every pool's `threads`. Setting one of the first 32 keys also allocates
 * nothing.
 */
SB_EXPORT SB_THREAD_LOCAL size_t slotbag_private_thread;
SB_EXPORT struct {
    _Atomic bool has_key;
    pthread_key_t key;
    _Atomic bool taken[SB_BIASED_THREADS];
} slotbag_private_numbers;

SB_THREAD_LOCAL uint32_t sb_samples_met;
static bool made_key;
static LIST_HEAD(, sb_handle) handles; /* those that may have biases; under the fork guard */

static bool number_thread(void)
{
    pthread_key_t key = slotbag_private_numbers.key;
    for (size_t number = 0; !slotbag_private_thread && number < SB_BIASED_THREADS; number++) {
        _Atomic bool *taken = &slotbag_private_numbers.taken[number];
        /* Pairs with the store in end_thread(): the number's last thread has finished with it. */
        if (atomic_load(taken) || atomic_exchange(taken, true))
            continue;
        if (!slotbag_private_numbers.has_key || pthread_setspecific(key, taken) != 0) {
            atomic_store(taken, false);
            return false;
        }
        slotbag_private_thread =
            offsetof(struct slotbag, threads) +
            ((size_t)key * SB_BIASED_THREADS + number) * sizeof(struct sb_thread_biases);
    }
    return slotbag_private_thread;
}

/* Its biases in another copy's handles pass to the next thread that gets its number. */
static void end_thread(void *taken)
{
    sb_fork_guard_lock();
    struct sb_handle *handle = NULL;
    LIST_FOREACH (handle, &handles, bias_link)
        sb_bias_give_up(handle->pool);
    sb_fork_guard_unlock();
    slotbag_private_thread = 0;
    atomic_store((_Atomic bool *)taken, false);
}

/* A plugin that has the library in it may be unloaded before its threads end. */
__attribute__((destructor)) static void delete_key(void)
{
    if (!made_key)
        return;
    made_key = false;
    slotbag_private_numbers.has_key = false;
    pthread_key_delete(slotbag_private_numbers.key);
}

/* At load, when a process seldom has a second thread, so that registering is quick. */
__attribute__((constructor)) static void prepare(void)
{
    if (sb_barrier_is_forbidden() || !SB_HAS_BIAS || slotbag_private_numbers.has_key ||
        !sb_barrier_register())
        return;
    made_key = pthread_key_create(&slotbag_private_numbers.key, end_thread) == 0;
    if (slotbag_private_numbers.key >= SB_LIBRARY_COPIES)
        delete_key();
    slotbag_private_numbers.has_key = made_key;
}

void sb_bias_join(struct slotbag *pool)
{
    struct sb_handle *handle = sb_handle_of(pool);
    const char *mode = secure_getenv(SB_BIAS_VARIABLE);
    bool is_forced = mode && !strcmp(mode, SB_BIAS_FORCED);
    pool->sample_mask = sb_word_sample_mask(0);
    /* Again, since nothing documents that a child inherits it. Where it does, this is quick. */
    if (!slotbag_private_numbers.has_key || !sb_barrier_register())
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
    const struct sb_bag *bag = &handle->bag;
    for (uint32_t seat = 0, end = sb_key(pool) ? sb_seat_high_water(bag) : 0; seat < end; seat++)
        if (sb_seat_member(bag, seat) == pool->member)
            sb_seat_vacate(bag, seat);
}

/* Relaxed: a guess, which threads may spoil for each other. It stays 0 where bias is forced. */
static void adjust_samples_needed(struct slotbag *pool, bool has_paid)
{
    uint32_t needed = atomic_load_explicit(&pool->samples_needed, memory_order_relaxed);
    if (has_paid ? needed > LEAST_SAMPLES : needed < MOST_SAMPLES)
        atomic_store_explicit(&pool->samples_needed, has_paid ? needed / 2 : needed * 2,
                              memory_order_relaxed);
    sb_samples_met = 0;
}

static bool has_earned(struct slotbag *pool)
{
    return sb_samples_met >= atomic_load_explicit(&pool->samples_needed, memory_order_relaxed);
}

static uint64_t *first_generation_of(struct slotbag *pool, const struct slotbag_private_bias *bias)
{
    struct sb_thread_biases *own = (struct sb_thread_biases *)sb_own_biases(pool);
    return &own->first_generations[bias - own->fast.biases];
}

uint64_t sb_bias_settle(struct slotbag *pool, struct slotbag_private_bias *revoked,
                        uint64_t proposal)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    uint32_t seat = sb_word_decode(revoked->biased).owner;
    uint64_t outcome = sb_seat_settle(bag, seat, proposal);
    sb_seat_free(bag, seat);
    uint64_t borrows = sb_word_decode(outcome).generation - *first_generation_of(pool, revoked);
    adjust_samples_needed(pool, borrows >= LASTING_BORROWS);
    /* A lone bias is kept in the first place, which is the quicker. */
    struct slotbag_private_biases *own = sb_own_biases(pool);
    *first_generation_of(pool, revoked) = *first_generation_of(pool, &own->biases[1]);
    *revoked = own->biases[1];
    own->first = own->biases[1].seat = NULL;
    return outcome;
}

static bool give_up(struct slotbag *pool, bool standing_too)
{
    struct slotbag_private_biases *own = sb_own_biases(pool);
    bool had_any = false;
    for (size_t i = own ? SB_LENGTH(own->biases) : 0; i-- > 0;) {
        struct slotbag_private_bias *bias = &own->biases[i];
        if (bias->seat && (standing_too || !slotbag_private_stands(bias))) {
            sb_bias_settle(pool, bias, slotbag_private_word(bias->seat));
            had_any = true;
        }
    }
    return had_any;
}

bool sb_bias_give_up(struct slotbag *pool)
{
    return give_up(pool, true);
}

struct slotbag_private_bias *sb_bias_try_earn(struct slotbag *pool,
                                              const struct slotbag_lease *lease)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    uint64_t granted = lease->private_words[SB_LEASE_WORD];
    struct sb_word word = sb_word_decode(granted);
    sb_samples_met += sb_samples_met < MOST_SAMPLES;
    if (!has_earned(pool) || word.state != SB_HELD || word.is_message || !number_thread() ||
        sb_rules(bag) & SB_RULES_SLOW || pool->keeps_deadline)
        return NULL;
    give_up(pool, false);
    struct slotbag_private_biases *own = sb_own_biases(pool);
    struct slotbag_private_bias *bias = &own->biases[own->biases[0].seat != NULL];
    /* A thread that goes round more slots than this is quicker with CAS for all of them. */
    if (!has_earned(pool) || sb_bias_of(pool, lease->index) ||
        (bias->seat && sb_bias_give_up(pool)))
        return NULL;
    uint64_t biased = sb_seat_take(bag, lease->index, granted);
    if (!biased) {
        adjust_samples_needed(pool, false);
        return NULL;
    }
    *bias = (struct slotbag_private_bias){.seat = (uint64_t *)&sb_seat_of(bag, biased)->word,
                                          .slot = (const uint64_t *)&pool->slots[lease->index].word,
                                          .biased = biased,
                                          .borrow_step = pool->grant_step};
    *first_generation_of(pool, bias) = word.generation;
    return bias;
}
