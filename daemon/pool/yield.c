#include "daemon/pool/yield.h"

#include "common/cleanup.h"
#include "daemon/pool/sharing.h"

/* What it costs to give a claim up, cheapest first. */
enum cost {
    COST_ON_ITS_WAY,
    COST_NOTHING_MADE,
    COST_PARKED,
    COST_IDLE,
    COST_BEING_MADE,
    COST_HELD,
    COST_CANNOT, /* or it has been chosen already */
};

void yield_free(struct yield *yield)
{
    for (uint32_t i = 0; i < CLUSTER_MAX_YIELD_PARTS; i++)
        free(yield->parts[i].keys);
    *yield = (struct yield){0};
}

static uint64_t *read_keys(struct cluster_message *message, uint32_t count,
                           const struct sb_bag *bag)
{
    uint64_t *keys =
        count <= message->left / sizeof(struct cluster_claim) ? calloc(count, sizeof(*keys)) : NULL;
    for (uint32_t i = 0; keys && i < count; i++) {
        struct cluster_claim named;
        cluster_take(message, &named, sizeof(named));
        named.value[SB_VALUE_SIZE - 1] = '\0';
        keys[i] = *named.value ? sb_value_key(bag, named.value)
                               : sb_slot_key(bag, sb_min(named.number, sb_slot_count(bag) - 1));
    }
    if (keys)
        qsort(keys, count, sizeof(*keys), sharing_compare_keys);
    return keys;
}

bool yield_read(struct yield *yield, struct cluster_message *message, const struct sb_bag *bag)
{
    yield_free(yield);
    if (!cluster_take(message, &yield->order, sizeof(yield->order)) ||
        yield->order.part_count > CLUSTER_MAX_YIELD_PARTS)
        return false;
    for (uint32_t i = 0; i < yield->order.part_count; i++) {
        struct cluster_yield_part *head = &yield->parts[i].head;
        if (!cluster_take(message, head, sizeof(*head)) ||
            (head->value_count &&
             !(yield->parts[i].keys = read_keys(message, head->value_count, bag))))
            return false;
    }
    yield->stands = true;
    return true;
}

static enum cost cost_of(const struct pool *pool, const struct claim *claim)
{
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    if (claim->index == SB_NONE)
        return COST_NOTHING_MADE;
    if (claim->is_drained || claim->is_obsolete)
        return COST_CANNOT;
    struct sb_word word = sb_read_word(&pool->segment.bag, claim->index);
    if (word.state != SB_PARKED)
        return word.is_out ? COST_HELD : COST_IDLE;
    if (lifecycle && lifecycle_is_undestroyed(lifecycle, claim->index))
        return COST_CANNOT;
    if (claim->is_leaving)
        return COST_ON_ITS_WAY;
    enum stage stage = lifecycle ? lifecycle->policy.slots[claim->index].stage : STAGE_UNMADE;
    return stage == STAGE_UNMADE   ? COST_NOTHING_MADE
           : stage == STAGE_MAKING ? COST_BEING_MADE
                                   : COST_PARKED;
}

struct choice {
    uint8_t cost;
    bool is_leaving;
    bool is_recalled;
};

struct chooser {
    const struct yield *yield;
    const struct claims *claims;
    const struct demand *demand;
    const struct sb_bag *bag;
    struct choice *choices;
    int64_t now;
};

static bool suits(const struct chooser *chooser, uint32_t part, const struct claim *claim,
                  enum cost cost)
{
    const struct cluster_yield_part *head = &chooser->yield->parts[part].head;
    uint64_t key = claim->key || claim->index == SB_NONE ? claim->key
                                                         : sb_slot_key(chooser->bag, claim->index);
    if (head->value_count && !bsearch(&key, chooser->yield->parts[part].keys, head->value_count,
                                      sizeof(key), sharing_compare_keys))
        return false;
    if (head->when == CLUSTER_BUSY || cost == COST_ON_ITS_WAY)
        return true;
    return cost != COST_HELD && !demand_wants(chooser->demand, chooser->bag, claim->index) &&
           (head->when == CLUSTER_IDLE ||
            chooser->now - claim->age.since_ns >= chooser->yield->order.unused_ns);
}

/* From the end of the list, since the oldest claims are the likeliest to be in borrowers' caches.
 */
static void choose_for(struct chooser *chooser, uint32_t part)
{
    uint32_t missing = chooser->yield->parts[part].head.count;
    for (enum cost cost = 0; cost <= COST_HELD; cost++) {
        for (uint32_t i = chooser->claims->count; missing && i-- > 0;) {
            struct choice *choice = &chooser->choices[i];
            const struct claim *claim = &chooser->claims->list[i];
            if (choice->cost != cost || !suits(chooser, part, claim, cost))
                continue;
            if (cost == COST_HELD) {
                choice->is_recalled = true;
            } else if (cost == COST_IDLE && !sb_slot_park(chooser->bag, claim->index)) {
                choice->cost = COST_HELD;
            } else {
                *choice = (struct choice){.cost = COST_CANNOT, .is_leaving = true};
                missing--;
            }
        }
    }
}

bool yield_choose(const struct yield *yield, struct pool *pool, const struct demand *demand,
                  int64_t now)
{
    struct claims *claims = pool->capacity.claims;
    bool has_parts = yield->stands && yield->order.part_count;
    SB_AUTO_FREE struct choice *choices =
        has_parts ? calloc(claims->count + 1, sizeof(*choices)) : NULL;
    struct chooser chooser = {yield, claims, demand, pool_bag(pool), choices, now};
    for (uint32_t i = 0; choices && i < claims->count; i++)
        choices[i].cost = (uint8_t)cost_of(pool, &claims->list[i]);
    for (uint32_t part = 0; choices && part < yield->order.part_count; part++)
        choose_for(&chooser, part);
    bool has_changed = false;
    for (uint32_t i = 0; i < claims->count; i++) {
        struct claim *claim = &claims->list[i];
        /* Between one order and the next, what is being destroyed goes on leaving. */
        struct choice choice =
            choices ? choices[i]
                    : (struct choice){.is_leaving = claim->is_leaving && !yield->stands};
        has_changed |=
            claim->is_leaving != choice.is_leaving || (claim->is_recalled && !choice.is_recalled);
        claim->is_leaving = choice.is_leaving;
        claim->is_recalled = choice.is_recalled;
    }
    return has_changed;
}
