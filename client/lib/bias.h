/*
 * A thread's side of its biased slots (shm/seat.h): earning one, finding it again, and giving it
 * up. Earning makes no system call and allocates nothing, so all that it needs is set up
 * beforehand.
 */
#ifndef SB_LIB_BIAS_H
#define SB_LIB_BIAS_H

#include "client/lib/handle.h"

/* For the Python binding, which gains too little to pay for static TLS and for registering. */
#ifdef SLOTBAG_NO_INLINE
#define SB_HAS_BIAS false
#else
#define SB_HAS_BIAS true
#endif

/* NULL unless the slot is biased to the calling thread. */
static inline struct slotbag_private_bias *sb_bias_of(struct slotbag *pool, uint32_t index)
{
    /* Relaxed, both: they give a bias only if this thread stored them. */
    struct sb_word word =
        sb_word_decode(atomic_load_explicit(&pool->slots[index].word, memory_order_relaxed));
    if (!SB_HAS_BIAS || word.state != SB_BIASED || !slotbag_private_thread)
        return NULL;
    struct sb_bias *bias = &pool->biases[word.owner % SB_MAX_SEATS];
    return atomic_load_explicit(&bias->thread, memory_order_relaxed) == slotbag_private_thread &&
                   bias->fast.lease.index == index
               ? &bias->fast
               : NULL;
}

/* As a process joins, before its membership is published. */
void sb_bias_join(struct slotbag *pool);
/* As the handle is closed. Gives up the seats of all its threads. */
void sb_bias_leave(struct slotbag *pool);

/* For a sampled lease. Returns it and gives a bias, whose lease is to be filled in; or NULL. */
struct slotbag_private_bias *sb_bias_try_earn(struct slotbag *pool,
                                              const struct slotbag_lease *lease);
/* The thread found its slot taken, so it begins to earn again. */
void sb_bias_note_contention(void);

/* After a step that found the slot's word changed. Frees the seat, and gives the outcome. */
uint64_t sb_bias_settle(struct slotbag *pool, struct slotbag_private_bias *revoked,
                        uint64_t proposal);

#endif
