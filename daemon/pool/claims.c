#include "daemon/pool/claims.h"

#include "common/cleanup.h"
#include "common/values.h"
#include "daemon/os/array.h"
#include "daemon/pool/circulate.h"
#include "daemon/pool/sharing.h"
#include "shm/pick.h"
#include "shm/slot.h"

/* While the values change, a host may have claims on the old ones and on the new. */
#define MAX_CLAIMS (2 * SB_MAX_CLUSTER_SLOTS)

static uint64_t key_of(const struct cluster_claim *claim)
{
    return *claim->value ? sb_key_of_text(claim->value) : 0;
}

static bool is_obsolete(const struct claims *claims, const struct claim *claim)
{
    if (!claims->listed)
        return claim->key || claim->stored.number >= claims->limit;
    uint32_t first = 0;
    for (uint32_t end = claims->limit; first < end;) {
        uint32_t middle = first + (end - first) / 2;
        if (claims->listed[middle] < claim->key)
            first = middle + 1;
        else
            end = middle;
    }
    return claim->stored.number >= claims->limit - first ||
           claims->listed[first + claim->stored.number] != claim->key;
}

struct claim *claims_find(const struct claims *claims, const struct cluster_claim *named)
{
    uint64_t key = key_of(named);
    for (uint32_t i = 0; i < claims->count; i++)
        if (claims->list[i].key == key && claims->list[i].stored.number == named->number)
            return &claims->list[i];
    return NULL;
}

static int make_room(struct claims *claims, struct sb_error *error)
{
    if (claims->count == MAX_CLAIMS)
        return sb_fail(error, -ENOSPC, "this host was given more slots than a pool can have");
    if (!ARRAY_GROW(claims->list, claims->room, claims->count + 1))
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    return 0;
}

static void append(struct claims *claims, const struct cluster_claim *stored)
{
    struct claim *claim = &claims->list[claims->count++];
    *claim = (struct claim){
        .key = key_of(stored), .index = SB_NONE, .age.since_ns = sb_now_ns(), .stored = *stored};
    claim->is_obsolete = is_obsolete(claims, claim);
}

int claims_add(struct claims *claims, const struct cluster_claim *got, struct sb_error *error)
{
    struct claim *had = claims_find(claims, got);
    uint32_t position = had ? (uint32_t)(had - claims->list) : claims->count;
    int rc = had ? 0 : make_room(claims, error);
    if (rc == 0)
        rc = claims_file_write(&claims->file, position, got, error);
    if (rc < 0)
        return rc;
    if (had) {
        had->stored.revision = got->revision;
    } else {
        append(claims, got);
        claims->list[position].is_new = true;
    }
    return 0;
}

int claims_remove(struct claims *claims, struct claim *claim, struct sb_error *error)
{
    const struct claim *last = &claims->list[claims->count - 1];
    int rc = claim == last ? 0
                           : claims_file_write(&claims->file, (uint32_t)(claim - claims->list),
                                               &last->stored, error);
    if (rc == 0)
        rc = claims_file_truncate(&claims->file, claims->count - 1, error);
    if (rc == 0)
        *claim = claims->list[--claims->count];
    return rc;
}

int claims_open(struct claims *claims, const char *pool, struct sb_error *error)
{
    claims_file_open(&claims->file, pool);
    struct cluster_claim stored;
    while (claims->file.fd >= 0 && claims_file_read(&claims->file, claims->count, &stored)) {
        int rc = make_room(claims, error);
        if (rc < 0)
            return rc;
        append(claims, &stored);
    }
    if (!claims->count)
        return 0;
    struct claim *last = &claims->list[claims->count - 1];
    return claims_find(claims, &last->stored) == last ? 0 : claims_remove(claims, last, error);
}

int claims_rewrite(struct claims *claims, const char *pool, struct sb_error *error)
{
    struct claims_file file = claims->file;
    int rc = claims_file_create(&file, pool, error);
    for (uint32_t i = 0; rc == 0 && i < claims->count; i++)
        rc = claims_file_write(&file, i, &claims->list[i].stored, error);
    if (rc == 0)
        rc = claims_file_write_head(&file, error);
    sb_close(rc == 0 ? &claims->file.fd : &file.fd);
    if (rc == 0)
        claims->file = file;
    return rc;
}

void claims_close(struct claims *claims)
{
    timer_stop(&claims->timer);
    sb_close(&claims->file.fd);
    free(claims->list);
    free(claims->listed);
}

int claims_take_settings(struct claims *claims, const struct sb_settings *settings,
                         struct sb_error *error)
{
    uint32_t limit =
        (uint32_t)settings->number[settings->text[SB_SET_VALUES] ? SB_SET_VALUES : SB_SET_SLOTS];
    uint64_t *listed = NULL;
    if (settings->text[SB_SET_VALUES] && !(listed = sharing_sorted_keys(settings, &limit)))
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    free(claims->listed);
    claims->listed = listed;
    claims->limit = limit;
    for (uint32_t i = 0; i < claims->count; i++)
        claims->list[i].is_obsolete = is_obsolete(claims, &claims->list[i]);
    return 0;
}

bool slot_is_released(const struct sb_bag *bag, const struct lifecycle *lifecycle, uint32_t index)
{
    return index == SB_NONE || (sb_read_word(bag, index).state == SB_PARKED &&
                                (!lifecycle || lifecycle_is_vacant(lifecycle, index)));
}

struct matching {
    const struct sb_bag *bag;
    const struct lifecycle *lifecycle;
    uint8_t *plan;
    uint32_t size;
};

static bool is_free_for(const struct matching *matching, const struct claim *claim, uint32_t index)
{
    return index < matching->size && !(matching->plan[index] & HAS_CLAIM) &&
           sb_slot_key(matching->bag, index) == claim->key;
}

static bool is_in_use(const struct matching *matching, uint32_t index)
{
    return !slot_is_released(matching->bag, matching->lifecycle, index);
}

static bool is_within_limit(const struct matching *matching, uint32_t index)
{
    return matching->plan[index] & (IN_SERVICE | DRAINED);
}

static void match(struct claim *claim, const struct matching *matching,
                  bool (*suits)(const struct matching *, uint32_t))
{
    for (uint32_t index = 0; claim->index == SB_NONE && index < matching->size; index++) {
        if (!is_free_for(matching, claim, index) || !suits(matching, index))
            continue;
        claim->index = index;
        matching->plan[index] |= HAS_CLAIM;
    }
}

static void match_by_value(struct claims *claims, const struct matching *matching)
{
    for (uint32_t i = 0; i < claims->count; i++) {
        uint32_t index = claims->list[i].index;
        if (is_free_for(matching, &claims->list[i], index) &&
            (is_within_limit(matching, index) || is_in_use(matching, index)))
            matching->plan[index] |= HAS_CLAIM;
        else
            claims->list[i].index = SB_NONE;
    }
    for (uint32_t i = 0; i < claims->count; i++) {
        match(&claims->list[i], matching, is_in_use);
        match(&claims->list[i], matching, is_within_limit);
    }
}

enum cluster_last_lease claim_last_lease(const struct claim *claim, const struct sb_bag *bag)
{
    if (claim->is_new || claim->index == SB_NONE)
        return claim->stored.last_lease;
    struct sb_word word = sb_read_word(bag, claim->index);
    if (word.end == SB_END_HOLDER_DIED)
        return CLUSTER_HOLDER_DIED;
    if (!word.generation) /* it is fresh only in that this host has never lent it */
        return claim->stored.last_lease;
    return word.is_fresh ? CLUSTER_WAS_DISCARDED : CLUSTER_WAS_RETURNED;
}

static void mark_last_lease(struct claim *claim, const struct sb_bag *bag)
{
    if (!claim->is_new || claim->index == SB_NONE)
        return;
    claim->is_new = false;
    sb_slot_mark(bag, claim->index,
                 claim->stored.last_lease == CLUSTER_HOLDER_DIED     ? SB_OWNER_DIED
                 : claim->stored.last_lease == CLUSTER_WAS_DISCARDED ? SB_FRESH
                                                                     : 0);
}

void claims_mark_slots(struct claims *claims, const struct sb_bag *bag,
                       const struct lifecycle *lifecycle, uint8_t plan[], uint32_t size)
{
    if (claims->listed)
        match_by_value(claims, &(struct matching){bag, lifecycle, plan, size});
    for (uint32_t i = 0; i < claims->count; i++) {
        struct claim *claim = &claims->list[i];
        if (!claims->listed)
            claim->index =
                !claim->key && claim->stored.number < size ? claim->stored.number : SB_NONE;
        mark_last_lease(claim, bag);
        claim->is_drained = claim->index != SB_NONE && plan[claim->index] & DRAINED;
        if (claim->index != SB_NONE && !claim->is_leaving && !claim->is_obsolete)
            plan[claim->index] |= CLAIMED;
    }
    for (uint32_t index = 0; index < size; index++)
        plan[index] &= (uint8_t)~HAS_CLAIM;
}
