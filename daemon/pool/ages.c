/*
 * A lease that was seen counts from the first sample that saw it to the first that did not, and the
 * rest count as no time. A lease is seen with a chance that is in proportion to its length, so the
 * sum is right on average even if all are far shorter than the time between samples.
 */
#include "daemon/pool/ages.h"

#include "daemon/os/array.h"
#include "shm/cell.h"

static void count_seen_lease(struct sb_daemon_counters *history, int64_t seen_ns)
{
    uint32_t bucket = 0;
    while (bucket < SB_HOLD_BUCKETS - 1 && seen_ns > SB_SHORT_HOLD_NS << bucket)
        bucket++;
    history->hold_buckets[bucket]++;
    history->held_us += (uint64_t)(seen_ns / SB_US);
}

/* `ended` is how many leases have ever ended, as the generations tell. */
static void count_unseen_leases(struct sb_daemon_counters *history, uint64_t ended)
{
    uint64_t counted = 0;
    for (uint32_t bucket = 0; bucket < SB_HOLD_BUCKETS; bucket++)
        counted += history->hold_buckets[bucket];
    if (ended > counted)
        history->hold_buckets[0] += ended - counted;
}

static void sample_leases(struct ages *ages, const struct sb_bag *bag, int64_t now)
{
    uint32_t high_water = sb_slot_high_water(bag);
    if (!ARRAY_GROW(ages->leases, ages->lease_room, high_water))
        return;
    /* Sweeps cease with the last member, so a lease is taken to end within an interval. */
    int64_t latest_ns = ages->sampled_ns + SWEEP_INTERVAL_NS;
    int64_t ended_ns = now < latest_ns ? now : latest_ns;
    uint64_t ended = 0;
    for (uint32_t index = 0; index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        struct age *lease = &ages->leases[index];
        ended += word.generation - word.has_holder;
        if (lease->since_ns && (!word.has_holder || lease->id != word.generation)) {
            count_seen_lease(&sb_header(bag)->daemon_counters, ended_ns - lease->since_ns);
            lease->since_ns = 0;
        }
        if (word.has_holder)
            age_observe(lease, word.generation, now);
    }
    count_unseen_leases(&sb_header(bag)->daemon_counters, ended);
    ages->sampled_ns = now;
}

void ages_sample(struct ages *ages, const struct sb_bag *bag, int64_t now)
{
    sample_leases(ages, bag, now);
    struct sb_cell_owner who;
    for (uint32_t cell = 0, high_water = sb_cell_high_water(bag); cell < high_water; cell++)
        if (sb_cell_read_owner(bag, cell, &who) &&
            ARRAY_GROW(ages->waits, ages->wait_room, cell + 1))
            age_observe(&ages->waits[cell], sb_cell_ticket(bag, cell), now);
}
