#include "shm/pick.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/values.h"

#define INDEX_DIGITS 7

uint64_t sb_key_of_text(const char *value)
{
    return sb_value_hash(value) | UINT64_C(1) << 63;
}

static bool is_an_index(const char *value)
{
    size_t digits = strspn(value, SB_DIGITS);
    return digits && digits <= INDEX_DIGITS && !value[digits] && (*value != '0' || digits == 1);
}

uint64_t sb_value_key(const struct sb_bag *bag, const char *value)
{
    return sb_naming(bag) == SB_NAMED_BY_INDEX && is_an_index(value) ? strtoull(value, NULL, 10) + 1
                                                                     : sb_key_of_text(value);
}

uint64_t sb_slot_key(const struct sb_bag *bag, uint32_t index)
{
    return sb_naming(bag) <= SB_NAMED_BY_INDEX ? index + 1
                                               : atomic_load(&sb_slot_at(bag, index)->value.key);
}

bool sb_slot_is_usable(const struct sb_bag *bag, uint32_t index)
{
    return sb_naming(bag) == SB_UNNAMED || !atomic_load(&sb_slot_at(bag, index)->value.is_unusable);
}

/* Where the key is, or would go. Relaxed: see the head of pick.h. */
static uint32_t position_of(struct sb_pick_view pick, uint64_t key)
{
    uint32_t low = 0;
    for (uint32_t high = pick.count; low < high;) {
        uint32_t middle = (low + high) / 2;
        if (atomic_load_explicit(&pick.keys[middle], memory_order_relaxed) < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool sb_pick_accepts(struct sb_pick_view pick, uint64_t key)
{
    uint32_t at = position_of(pick, key);
    return !pick.count || (at < pick.count && pick.keys[at] == key);
}

struct sb_pick_view sb_pick_view(const struct sb_pick *pick)
{
    return pick ? (struct sb_pick_view){pick->count, pick->keys} : (struct sb_pick_view){0};
}

bool sb_pick_add(struct sb_pick *pick, uint64_t key)
{
    uint32_t at = position_of(sb_pick_view(pick), key);
    if (at < pick->count && pick->keys[at] == key)
        return true;
    if (pick->count == SB_MAX_PICKS)
        return false;
    for (uint32_t i = pick->count++; i > at; i--)
        pick->keys[i] = pick->keys[i - 1];
    pick->keys[at] = key;
    return true;
}

bool sb_cell_set_pick(const struct sb_bag *bag, uint32_t cell, const struct sb_pick *pick)
{
    _Atomic uint64_t *keys = bag->segment->picks[cell];
    if (sb_reserve_pages(keys, sizeof(pick->keys)) < 0)
        return false;
    for (uint32_t i = 0; i < pick->count; i++)
        atomic_store_explicit(&keys[i], pick->keys[i], memory_order_relaxed);
    atomic_store(&bag->segment->cells[cell].pick_count, (uint8_t)pick->count);
    atomic_fetch_or(&sb_sharing(bag)->pickers[cell / 64], UINT64_C(1) << cell % 64); /* (W) */
    return true;
}

struct sb_pick_view sb_cell_pick(const struct sb_bag *bag, uint32_t cell)
{
    uint32_t count = atomic_load(&bag->segment->cells[cell].pick_count);
    return (struct sb_pick_view){sb_min(count, SB_MAX_PICKS), bag->segment->picks[cell]};
}

/* The serial is the same and even on both sides only if the daemon wrote nothing in between. */
static uint32_t most_listed(const struct sb_bag *bag, struct sb_pick_view pick)
{
    const struct sb_sharing *sharing = sb_sharing(bag);
    uint32_t serial = atomic_load(&sharing->listing_serial);
    uint32_t listed = atomic_load(&sharing->listed_count);
    if (listed > sb_slot_count(bag))
        return UINT32_MAX; /* the pool is growing */
    uint32_t most = pick.count ? 0 : listed;
    for (uint32_t i = 0; i < listed && most < pick.count; i++)
        most += sb_pick_accepts(pick, atomic_load(&sb_slot_at(bag, i)->value.listed_key));
    return serial % 2 || serial != atomic_load(&sharing->listing_serial) ? UINT32_MAX : most;
}

/* A parked slot may yet be made with any value. */
static uint32_t most_made(const struct sb_bag *bag, struct sb_pick_view pick)
{
    uint32_t most = 0;
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++) {
        bool is_parked = sb_read_word(bag, index).state == SB_PARKED;
        if (is_parked && index < atomic_load(&sb_header(bag)->slot_limit))
            return UINT32_MAX;
        most += !is_parked && sb_pick_accepts(pick, sb_slot_key(bag, index));
    }
    return most;
}

uint32_t sb_pick_most(const struct sb_bag *bag, struct sb_pick_view pick)
{
    if (sb_naming(bag) == SB_NAMED_BY_LIST)
        return most_listed(bag, pick);
    if (!pick.count)
        return UINT32_MAX;
    if (sb_naming(bag) == SB_NAMED_WHEN_MADE)
        return most_made(bag, pick);
    return position_of(pick, (uint64_t)atomic_load(&sb_header(bag)->slot_limit) + 1);
}

void sb_slot_set_usable(const struct sb_bag *bag, uint32_t index, bool usable)
{
    atomic_store(&sb_slot_at(bag, index)->value.is_unusable, !usable);
}

void sb_slot_set_value(const struct sb_bag *bag, uint32_t index, const char *value)
{
    atomic_store(&sb_slot_at(bag, index)->value.key, sb_key_of_text(value));
}

bool sb_list_keys(const struct sb_bag *bag, const uint64_t keys[], uint32_t count)
{
    struct sb_sharing *sharing = sb_sharing(bag);
    uint32_t serial = atomic_load(&sharing->listing_serial);
    bool is_same = serial % 2 == 0 && atomic_load(&sharing->listed_count) == count;
    for (uint32_t i = 0; is_same && i < count; i++)
        is_same = atomic_load(&sb_slot_at(bag, i)->value.listed_key) == keys[i];
    if (is_same)
        return false;
    atomic_store(&sharing->listing_serial, serial | 1);
    for (uint32_t i = 0; i < count; i++)
        atomic_store(&sb_slot_at(bag, i)->value.listed_key, keys[i]);
    atomic_store(&sharing->listed_count, count);
    atomic_store(&sharing->listing_serial, (serial | 1) + 1);
    return true;
}
