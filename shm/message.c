#include "shm/message.h"

#include <string.h>

/* Adds its flags to the address. It spares the user header that the message came with. */
static int write_user_header(struct sb_user_header pair[2], const struct sb_user_header *source,
                             uint64_t came_with, uint64_t *address)
{
    struct sb_user_header *copy = &pair[!(came_with & SB_SECOND_USER_HEADER)];
    if (source != &pair[0] && source != &pair[1]) {
        if (!(*address & SB_USER_HEADERS_RESERVED) && sb_reserve_pages(pair, 2 * sizeof(*pair)) < 0)
            return -ENOSPC;
        copy->size = sb_min(source->size, sizeof(copy->bytes));
        copy->format_size = sb_min(source->format_size, sizeof(copy->format));
        memcpy(copy->bytes, source->bytes, copy->size);
        memcpy(copy->format, source->format, copy->format_size);
        source = copy;
    }
    *address |= SB_HAS_USER_HEADER | SB_USER_HEADERS_RESERVED |
                (source == pair ? 0 : SB_SECOND_USER_HEADER);
    return 0;
}

int sb_message_write(const struct sb_bag *bag, uint32_t index, uint64_t next,
                     const struct sb_message_info *info)
{
    uint64_t came_with = sb_address_of(bag, index, sb_other_header(next));
    uint64_t sent_at = sb_word_generation(next) - info->redeliveries - sb_word_has_holder(next);
    uint64_t address = sent_at << SB_SENT_AT_SHIFT | (uint64_t)info->queue << SB_QUEUE_SHIFT |
                       ((came_with | sb_address_of(bag, index, next)) & SB_USER_HEADERS_RESERVED) |
                       info->length;
    if (info->user_header && write_user_header(sb_user_headers_of(bag, index), info->user_header,
                                               came_with, &address) < 0)
        return -ENOSPC;
    atomic_store_explicit(&sb_header_of(bag, index, next)->address, address, memory_order_relaxed);
    atomic_store_explicit(&sb_header_of(bag, index, next)->ticket, info->position,
                          memory_order_relaxed);
    return 0;
}
