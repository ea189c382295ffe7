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

_Static_assert(SLOTBAG_PRIVATE_FREE == SB_FREE && !(SB_HELD & SB_FREE) &&
                   SLOTBAG_PRIVATE_RETURNED(UINT64_MAX) == SB_WORD_RETURNED(UINT64_MAX),
               "programs have this much of a word compiled into them");

/* NULL if the thread has never earned one. */
static inline struct slotbag_private_biases *sb_own_biases(struct slotbag *pool)
{
    return SB_HAS_BIAS && slotbag_private_thread ? slotbag_private_own(pool) : NULL;
}

/* The calling thread's bias of this slot, which may have been revoked since; or NULL. */
static inline struct slotbag_private_bias *sb_bias_of(struct slotbag *pool, uint32_t index)
{
    struct slotbag_private_biases *own = sb_own_biases(pool);
    for (size_t i = 0; own && i < SB_LENGTH(own->biases); i++)
        if (own->biases[i].seat && own->biases[i].lease.index == index)
            return &own->biases[i];
    return NULL;
}

static inline bool sb_bias_is_free(const struct slotbag_private_bias *bias)
{
    return slotbag_private_word(bias->seat) & SLOTBAG_PRIVATE_FREE;
}

/* Sends the thread to its biased fast path. `returned` is the slot to lend next, or NULL. */
static inline void sb_bias_resume(struct slotbag *pool, const struct slotbag_private_bias *returned)
{
    struct slotbag_private_biases *own = slotbag_private_own(pool);
    own->first = own->biases[0].seat;
    if (returned == &own->biases[1])
        slotbag_private_put_second_on_top(own);
}

/* Takes the thread off that path. If it was on it, sets `recent` to the slot that was next. */
static inline void sb_bias_suspend(struct slotbag *pool, uint32_t *recent)
{
    struct slotbag_private_biases *own = sb_own_biases(pool);
    if (!own || !own->first)
        return;
    bool is_second =
        own->biases[1].seat && !(slotbag_private_word(own->first) & SLOTBAG_PRIVATE_FREE);
    *recent = own->biases[is_second].lease.index;
    own->first = NULL;
}

extern SB_THREAD_LOCAL uint32_t sb_samples_met; /* see bias.c */

/* As a process joins, before its membership is published. */
void sb_bias_join(struct slotbag *pool);
/* As the handle is closed. Gives up the seats of all its threads. */
void sb_bias_leave(struct slotbag *pool);

/* For a sampled lease. Returns it and gives a bias, whose lease is to be filled in; or NULL. */
struct slotbag_private_bias *sb_bias_try_earn(struct slotbag *pool,
                                              const struct slotbag_lease *lease);
/* The thread found its slot taken, so it begins to earn again. */
static inline void sb_bias_note_contention(void)
{
    sb_samples_met = 0;
}

/*
 * Ends the calling thread's biases, which takes no barrier, before a step that would revoke them.
 * False if it had none.
 */
bool sb_bias_give_up(struct slotbag *pool);

/* After a step that found the slot's word changed. Frees the seat, and gives the outcome. */
uint64_t sb_bias_settle(struct slotbag *pool, struct slotbag_private_bias *revoked,
                        uint64_t proposal);

#endif
