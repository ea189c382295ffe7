#include "shm/message.h"

#include <string.h>

/*
 * A header's address: | generation when sent 8 | queue 8 | flags 3 | length 45 |. Each receive
 * raises the word's generation, so failures need no counter that a kill could leave wrong.
 */
#define LENGTH_MASK ((UINT64_C(1) << 45) - 1)
#define HAS_USER_HEADER (UINT64_C(1) << 45)
#define SECOND_USER_HEADER (UINT64_C(1) << 46)
#define USER_HEADERS_RESERVED (UINT64_C(1) << 47)
#define QUEUE_SHIFT 48
#define SENT_AT_SHIFT 56

_Static_assert(SB_MAX_POOL_BYTES <= LENGTH_MASK, "a length fits its field");

static struct sb_message_header *header_of(const struct sb_bag *bag, uint32_t index, uint64_t word)
{
    return &sb_slot_at(bag, index)->message_headers[(word & SB_SECOND_HEADER) != 0];
}

static uint64_t address_of(const struct sb_bag *bag, uint32_t index, uint64_t word)
{
    return atomic_load_explicit(&header_of(bag, index, word)->address, memory_order_relaxed);
}

static struct sb_user_header *user_headers_of(const struct sb_bag *bag, uint32_t index)
{
    struct sb_user_header *all = (void *)sb_slot_at(bag, sb_word_limit(bag->references));
    return &all[(size_t)2 * index];
}

struct sb_message_info sb_message_info_of(const struct sb_bag *bag, uint32_t index, uint64_t word)
{
    uint64_t address = address_of(bag, index, word);
    uint64_t receives = sb_word_generation(word) - (address >> SENT_AT_SHIFT);
    return (struct sb_message_info){
        .length = address & LENGTH_MASK,
        .position =
            atomic_load_explicit(&header_of(bag, index, word)->ticket, memory_order_relaxed),
        .queue = (uint8_t)(address >> QUEUE_SHIFT),
        .redeliveries = (uint8_t)(receives - 1),
        .user_header = address & HAS_USER_HEADER
                           ? &user_headers_of(bag, index)[(address & SECOND_USER_HEADER) != 0]
                           : NULL};
}

/* Adds its flags to the address. It spares the user header that the message came with. */
static int write_user_header(struct sb_user_header pair[2], const struct sb_user_header *source,
                             uint64_t came_with, uint64_t *address)
{
    struct sb_user_header *copy = &pair[!(came_with & SECOND_USER_HEADER)];
    if (source != &pair[0] && source != &pair[1]) {
        if (!(*address & USER_HEADERS_RESERVED) && sb_reserve_pages(pair, 2 * sizeof(*pair)) < 0)
            return -ENOSPC;
        copy->size = sb_min(source->size, sizeof(copy->bytes));
        copy->format_size = sb_min(source->format_size, sizeof(copy->format));
        memcpy(copy->bytes, source->bytes, copy->size);
        memcpy(copy->format, source->format, copy->format_size);
        source = copy;
    }
    *address |= HAS_USER_HEADER | USER_HEADERS_RESERVED | (source == pair ? 0 : SECOND_USER_HEADER);
    return 0;
}

int sb_message_write(const struct sb_bag *bag, uint32_t index, uint64_t next,
                     const struct sb_message_info *info)
{
    uint64_t came_with = address_of(bag, index, sb_other_header(next));
    uint64_t sent_at = sb_word_generation(next) - info->redeliveries - sb_word_has_holder(next);
    uint64_t address = sent_at << SENT_AT_SHIFT | (uint64_t)info->queue << QUEUE_SHIFT |
                       ((came_with | address_of(bag, index, next)) & USER_HEADERS_RESERVED) |
                       info->length;
    if (info->user_header &&
        write_user_header(user_headers_of(bag, index), info->user_header, came_with, &address) < 0)
        return -ENOSPC;
    atomic_store_explicit(&header_of(bag, index, next)->address, address, memory_order_relaxed);
    atomic_store_explicit(&header_of(bag, index, next)->ticket, info->position,
                          memory_order_relaxed);
    return 0;
}
