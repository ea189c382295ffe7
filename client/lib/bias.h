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

/* NULL if the thread has never earned one. */
static inline struct sb_thread_biases *sb_own_biases(struct slotbag *pool)
{
    return SB_HAS_BIAS && slotbag_private_thread
               ? (struct sb_thread_biases *)((char *)pool + slotbag_private_thread)
               : NULL;
}

/* The calling thread's bias of this slot, which may have been revoked since; or NULL. */
static inline struct slotbag_private_bias *sb_bias_of(struct slotbag *pool, uint32_t index)
{
    struct sb_thread_biases *own = sb_own_biases(pool);
    for (size_t i = 0; own && i < SB_LENGTH(own->biases); i++)
        if (own->biases[i].fast.seat && own->biases[i].fast.lease.index == index)
            return &own->biases[i].fast;
    return NULL;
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

/*
 * Ends the calling thread's biases, which takes no barrier, before a step that would revoke them.
 * False if it had none.
 */
bool sb_bias_give_up(struct slotbag *pool);

/* After a step that found the slot's word changed. Frees the seat, and gives the outcome. */
uint64_t sb_bias_settle(struct slotbag *pool, struct slotbag_private_bias *revoked,
                        uint64_t proposal);

#endif
