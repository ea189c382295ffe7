/*
 * What goes with a message: its queue, its length, how often it has failed, and the user's header.
 *
 * A slot has two message headers, and its word says which one counts. Each step into a queue writes
 * the other one while the word is LEAVING, and switches to it by the CAS that commits. So a death
 * at any moment leaves the header that the message came with.
 *
 * Orderings (Q): the commit is a release and the claim an acquire, as (P) in slot.h. That carries
 * the headers and the data, so all that is done here is relaxed.
 */
#ifndef SB_SHM_MESSAGE_H
#define SB_SHM_MESSAGE_H

#include "shm/slot.h"

struct sb_message_info {
    uint64_t length;
    uint64_t position;                        /* in its queue's order */
    uint32_t queue;                           /* plus SB_DEAD_LETTERS for a dead letter */
    uint32_t redeliveries;                    /* how often receivers have failed with it */
    const struct sb_user_header *user_header; /* or NULL */
};

/*
 * A header's address: | generation when sent 8 | queue 8 | flags 3 | length 45 |. Each receive
 * raises the word's generation, so failures need no counter that a kill could leave wrong.
 */
#define SB_LENGTH_MASK ((UINT64_C(1) << 45) - 1)
#define SB_HAS_USER_HEADER (UINT64_C(1) << 45)
#define SB_SECOND_USER_HEADER (UINT64_C(1) << 46)
#define SB_USER_HEADERS_RESERVED (UINT64_C(1) << 47)
#define SB_QUEUE_SHIFT 48
#define SB_SENT_AT_SHIFT 56

_Static_assert(SB_MAX_POOL_BYTES <= SB_LENGTH_MASK, "a length fits its field");

static inline struct sb_message_header *sb_header_of(const struct sb_bag *bag, uint32_t index,
                                                     uint64_t word)
{
    return &sb_slot_at(bag, index)->message_headers[(word & SB_SECOND_HEADER) != 0];
}

static inline uint64_t sb_address_of(const struct sb_bag *bag, uint32_t index, uint64_t word)
{
    return atomic_load_explicit(&sb_header_of(bag, index, word)->address, memory_order_relaxed);
}

static inline struct sb_user_header *sb_user_headers_of(const struct sb_bag *bag, uint32_t index)
{
    struct sb_user_header *all = (void *)sb_slot_at(bag, sb_word_limit(bag->references));
    return &all[(size_t)2 * index];
}

/* For a word that is a message. Of a queued one, all is right but the redeliveries. */
static inline struct sb_message_info sb_message_info_of(const struct sb_bag *bag, uint32_t index,
                                                        uint64_t word)
{
    uint64_t address = sb_address_of(bag, index, word);
    uint64_t receives = sb_word_generation(word) - (address >> SB_SENT_AT_SHIFT);
    return (struct sb_message_info){
        .length = address & SB_LENGTH_MASK,
        .position =
            atomic_load_explicit(&sb_header_of(bag, index, word)->ticket, memory_order_relaxed),
        .queue = (uint8_t)(address >> SB_QUEUE_SHIFT),
        .redeliveries = (uint8_t)(receives - 1),
        .user_header = address & SB_HAS_USER_HEADER
                           ? &sb_user_headers_of(bag, index)[(address & SB_SECOND_USER_HEADER) != 0]
                           : NULL};
}

/* These two also take the word of a reference's lease (fan_out.h). */
static inline bool sb_lease_word_is_message(uint64_t granted)
{
    return granted & SB_MESSAGE;
}

static inline uint64_t sb_word_consumed(uint64_t granted)
{
    return granted & ~SB_MESSAGE_BITS;
}

/* The flag by which a word that follows this one names the other header. */
static inline uint64_t sb_other_header(uint64_t word)
{
    return ~word & SB_SECOND_HEADER;
}

/* What a held word becomes while its next header is written. It is still the same message. */
static inline uint64_t sb_word_sending(uint64_t granted)
{
    return sb_word_moved(granted, SB_LEAVING, sb_word_owner(granted)) | (granted & SB_MESSAGE_BITS);
}

/* Takes that step, which keeps a racing use of the same lease out. False if the lease had ended. */
static inline bool sb_begin_sending(const struct sb_bag *bag, uint32_t index, uint64_t granted)
{
    return sb_word_state(granted) == SB_HELD &&
           sb_slot_move(bag, index, granted, sb_word_sending(granted));
}

/*
 * Writes the header that the word `next` names. A user header is copied, unless it is the one that
 * the slot has already. Only that copy can fail, with -ENOSPC.
 */
int sb_message_write(const struct sb_bag *bag, uint32_t index, uint64_t next,
                     const struct sb_message_info *info);

#endif
