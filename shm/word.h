/*
 * The slot word: the only truth about a slot.
 *
 *   63         20 19      8 7     5    4       3     2   0
 *   | generation |  owner  | flags | RECALL | WANTED | state |
 *
 * One CAS takes a slot and names its owner, so no crash leaves an anonymous slot. The
 * generation rises with each grant, so a lease's word never comes round again (44 bits last a
 * day at full speed on one slot).
 */
#ifndef SB_SHM_WORD_H
#define SB_SHM_WORD_H

#include <stdbool.h>
#include <stdint.h>

#include "common/lease_end.h"

enum sb_state {
    SB_PARKED,  /* out of circulation; only the daemon moves it. The owner says why */
    SB_FREE,    /* anyone may claim it */
    SB_HELD,    /* the owner is a member */
    SB_OFFERED, /* the owner is a waiter's cell; void unless that cell is responsive */
    SB_LEAVING, /* the lease has ended, and its member is still finishing with the slot */
    SB_QUEUED,  /* the owner is a queue, or an sb_no_queue */
    SB_BIASED,  /* the owner is a seat, which has the word in its place; see seat.h */
};

/* Owners of a QUEUED word that is out, but is in no queue and has no holder. */
enum sb_no_queue {
    SB_ORPHANED = 4092, /* exported by a member that has gone; see export.h */
    SB_EXPIRED,         /* likewise, and the daemon is taking it back */
    SB_FANNED_OUT,      /* its references stand for it; see fan_out.h */
    SB_TAKEN_BACK,      /* they have all ended, and the daemon is freeing it */
};

#define SB_STATE_MASK UINT64_C(0x07)
/* Someone relies on this slot's next return taking the slow path. Anyone may set it. */
#define SB_WANTED UINT64_C(0x08)
/* The daemon wants this held slot parked at its return. */
#define SB_RECALL UINT64_C(0x10)
/* What others may add to a word without moving the slot. */
#define SB_SLOW_BITS (SB_WANTED | SB_RECALL)

/* Flags for the next lease, in the order of slotbag_lease.flags. */
#define SB_LEASE_FLAGS_SHIFT 5
#define SB_FRESH UINT64_C(0x20)
#define SB_OWNER_DIED UINT64_C(0x40)
#define SB_REDELIVERED UINT64_C(0x80)
#define SB_LEASE_FLAGS_MASK UINT64_C(0xe0)

/* While a slot is out, those bits say instead that it is a message, and which header it has. */
#define SB_MESSAGE UINT64_C(0x80)
#define SB_SECOND_HEADER UINT64_C(0x20)
#define SB_MESSAGE_BITS (SB_MESSAGE | SB_SECOND_HEADER)
#define SB_EXPORTED UINT64_C(0x40)  /* of a HELD word; see export.h */
#define SB_ADDRESSED UINT64_C(0x40) /* of a LEAVING word: its other header names its next queue */

#define SB_OWNER_SHIFT 8
#define SB_OWNER_LIMIT 4096u
#define SB_GENERATION_SHIFT 20
#define SB_GENERATION_ONE (UINT64_C(1) << SB_GENERATION_SHIFT)
#define SB_GENERATION_MASK (~(SB_GENERATION_ONE - 1))

static inline enum sb_state sb_word_state(uint64_t word)
{
    return (enum sb_state)(word & SB_STATE_MASK);
}

static inline uint32_t sb_word_owner(uint64_t word)
{
    return (uint32_t)(word >> SB_OWNER_SHIFT) % SB_OWNER_LIMIT;
}

static inline uint64_t sb_word_generation(uint64_t word)
{
    return word >> SB_GENERATION_SHIFT;
}

static inline bool sb_word_is(uint64_t word, enum sb_state state, uint32_t owner)
{
    return sb_word_state(word) == state && sb_word_owner(word) == owner;
}

/* Whether the owner is a member, whose death must free it. */
static inline bool sb_word_has_holder(uint64_t word)
{
    return sb_word_state(word) == SB_HELD || sb_word_state(word) == SB_LEAVING;
}

/* Lent, in whatever way: it cannot be parked until it comes back. */
static inline bool sb_word_is_out(uint64_t word)
{
    return sb_word_has_holder(word) || sb_word_state(word) == SB_QUEUED;
}

/* Whether it has been received from a queue, and must go back there unless it is consumed. */
static inline bool sb_word_is_message(uint64_t word)
{
    return word & SB_MESSAGE &&
           (sb_word_has_holder(word) || sb_word_is(word, SB_QUEUED, SB_ORPHANED) ||
            sb_word_is(word, SB_QUEUED, SB_EXPIRED));
}

/* A word, decoded. Outside shm/ this is the only way to read one. */
struct sb_word {
    enum sb_state state;
    uint32_t owner; /* a member, a cell or a queue, as the state says */
    uint64_t generation;
    uint64_t lease; /* the word as it was granted, by which its lease is ended */
    bool has_holder;
    bool is_out;
    bool is_message;       /* its holder received it from a queue */
    bool is_exported;      /* its holder has a ticket out for it */
    bool is_recalled;      /* it will be parked at its return */
    bool is_fresh;         /* its next holder will be its first */
    enum sb_lease_end end; /* of a parked slot's last lease */
};

static inline struct sb_word sb_word_decode(uint64_t word)
{
    bool is_out = sb_word_is_out(word);
    uint32_t owner = sb_word_owner(word);
    return (struct sb_word){.state = sb_word_state(word),
                            .owner = owner,
                            .generation = sb_word_generation(word),
                            .lease = word & ~SB_SLOW_BITS,
                            .has_holder = sb_word_has_holder(word),
                            .is_out = is_out,
                            .is_message = sb_word_is_message(word),
                            .is_exported = sb_word_state(word) == SB_HELD && word & SB_EXPORTED,
                            .is_recalled = word & SB_RECALL,
                            .is_fresh = !is_out && word & SB_FRESH,
                            .end = word & SB_OWNER_DIED     ? SB_END_HOLDER_DIED
                                   : owner < SB_STORED_ENDS ? (enum sb_lease_end)owner
                                                            : SB_END_DISCARDED};
}

/* The same generation and lease flags in another state, without SB_SLOW_BITS. */
static inline uint64_t sb_word_moved(uint64_t word, enum sb_state state, uint32_t owner)
{
    uint64_t kept = SB_GENERATION_MASK | (sb_word_is_out(word) ? 0 : SB_LEASE_FLAGS_MASK);
    return (word & kept) | (uint64_t)owner << SB_OWNER_SHIFT | state;
}

#define SB_WORD_RETURNED(granted) (((granted)&SB_GENERATION_MASK) | SB_FREE)

/* For sampling one lease of a slot in `period`, which is a power of two; 0 is for none. */
static inline uint64_t sb_word_sample_mask(uint32_t period)
{
    return period ? (period - 1) * SB_GENERATION_ONE : UINT64_MAX;
}

/* What a grant to this member adds to a free word that carries no flags. */
static inline uint64_t sb_word_grant_step(uint32_t member)
{
    return SB_GENERATION_ONE + ((uint64_t)member << SB_OWNER_SHIFT) + (SB_HELD - SB_FREE);
}

#endif
