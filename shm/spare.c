#include "shm/spare.h"

/* A use: | slot + 1, 32 bits | chunk, 32 bits |. Zero is free. */
#define SLOT_SHIFT 32

static _Atomic uint64_t *use_at(const struct sb_bag *bag, uint32_t spare)
{
    return &bag->segment->spares.uses[spare];
}

static uint64_t use_of(uint32_t index, uint32_t chunk)
{
    return (uint64_t)(index + 1) << SLOT_SHIFT | chunk;
}

uint32_t sb_spare_find(const struct sb_bag *bag, uint32_t index)
{
    for (uint32_t spare = 0; spare < SB_SPARES; spare++)
        if (atomic_load(use_at(bag, spare)) >> SLOT_SHIFT == index + 1)
            return spare;
    return SB_NONE;
}

/* The CAS pairs with the store in sb_spare_free(), which follows the last user's copying. */
uint32_t sb_spare_claim(const struct sb_bag *bag, uint32_t index)
{
    for (uint32_t spare = 0; spare < SB_SPARES; spare++)
        if (atomic_compare_exchange_strong(use_at(bag, spare), &(uint64_t){0},
                                           use_of(index, SB_NONE)))
            return spare;
    return SB_NONE;
}

void sb_spare_free(const struct sb_bag *bag, uint32_t spare)
{
    atomic_store(use_at(bag, spare), 0);
}

uint32_t sb_spare_chunk(const struct sb_bag *bag, uint32_t spare)
{
    return (uint32_t)atomic_load(use_at(bag, spare));
}

/* An exchange, so that neither the copy before it nor the one after it can cross it. */
void sb_spare_set_chunk(const struct sb_bag *bag, uint32_t spare, uint32_t index, uint32_t chunk)
{
    atomic_exchange(use_at(bag, spare), use_of(index, chunk));
}

/* Only a stale slot may have a spare, so the spare is freed first. */
void sb_pages_set(const struct sb_bag *bag, uint32_t index, enum sb_pages pages)
{
    bool stale = sb_pages_of(bag, index) == SB_PAGES_STALE;
    uint32_t spare = stale ? sb_spare_find(bag, index) : SB_NONE;
    if (spare != SB_NONE)
        sb_spare_free(bag, spare);
    atomic_store(&sb_slot_at(bag, index)->pages, pages);
}
