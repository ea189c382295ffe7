/*
 * A lease that was seen counts from the first sample that saw it to the first that did not, and the
 * rest count as no time. A lease is seen with a chance that is in proportion to its length, so the
 * sum is right on average even if all are far shorter than the time between samples.
 */
#include "daemon/pool/ages.h"

#include <fcntl.h>

#include "common/cleanup.h"
#include "daemon/os/array.h"
#include "daemon/os/log.h"
#include "daemon/store/record.h"
#include "shm/cell.h"

/* NAME.ages has a struct age for each cell, then for each slot, and then for each reference. */
#define AGE_SIZE ((off_t)sizeof(struct age))
#define STORED_WAITS 0
#define STORED_LEASES (SB_MAX_WAITERS * AGE_SIZE)
#define STORED_REFERENCES (STORED_LEASES + SB_MAX_SLOTS * AGE_SIZE)

struct range {
    uint32_t first;
    uint32_t end; /* 0 if it is empty */
};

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

static int open_stored(const struct ages *ages, int flags)
{
    return file_open_own(store.pools, file_of(ages->pool_name, AGES_SUFFIX).text, flags,
                         &(struct sb_error){""});
}

static void store_range(const struct ages *ages, const struct age all[], struct range range,
                        off_t start)
{
    SB_AUTO_CLOSE int file = range.end ? open_stored(ages, O_WRONLY | O_CREAT) : -1;
    size_t size = (range.end - range.first) * sizeof(*all);
    if (file >= 0 &&
        !file_wrote(pwrite(file, all + range.first, size, start + range.first * AGE_SIZE), size))
        log_seldom("pool %s: cannot store the ages of its leases: %m", ages->pool_name);
}

static void restore(const struct ages *ages, struct age all[], uint32_t count, off_t start,
                    int64_t now)
{
    SB_AUTO_CLOSE int file = open_stored(ages, O_RDONLY);
    if (file < 0 || pread(file, all, count * sizeof(*all), start) <= 0)
        return;
    for (uint32_t i = 0; i < count; i++)
        if (all[i].since_ns < 0 || all[i].since_ns > now)
            all[i].since_ns = 0;
}

/* An age is stored when it is seen for the second time, so short leases cost no writes. */
static void observe(const struct ages *ages, struct age all[], uint32_t index, uint64_t id,
                    int64_t now, struct range *unstored)
{
    if (!age_observe(&all[index], id ^ ages->salt, now) || all[index].since_ns != ages->sampled_ns)
        return;
    unstored->first = unstored->end ? unstored->first : index;
    unstored->end = index + 1;
}

static void sample_leases(struct ages *ages, const struct sb_bag *bag, int64_t now)
{
    uint32_t high_water = sb_slot_high_water(bag);
    if (!ARRAY_GROW(ages->leases, ages->lease_room, high_water))
        return;
    bool is_first = !ages->sampled_ns;
    if (is_first)
        restore(ages, ages->leases, high_water, STORED_LEASES, now);
    /* Sweeps cease with the last member, so a lease is taken to end within an interval. */
    int64_t latest_ns = ages->sampled_ns + SWEEP_INTERVAL_NS;
    int64_t ended_ns = now < latest_ns ? now : latest_ns;
    uint64_t ended = 0;
    struct range unstored = {0};
    for (uint32_t index = 0; index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        struct age *lease = &ages->leases[index];
        ended += word.generation - word.has_holder;
        if (lease->since_ns && (!word.has_holder || lease->id != (word.generation ^ ages->salt))) {
            if (!is_first) /* or the last daemon may have counted it */
                count_seen_lease(&sb_header(bag)->daemon_counters, ended_ns - lease->since_ns);
            lease->since_ns = 0;
        }
        if (word.has_holder)
            observe(ages, ages->leases, index, word.generation, now, &unstored);
    }
    count_unseen_leases(&sb_header(bag)->daemon_counters, ended);
    store_range(ages, ages->leases, unstored, STORED_LEASES);
}

static void sample_references(struct ages *ages, const struct sb_bag *bag, int64_t now)
{
    struct sb_word_walk walk = sb_walk_words(bag);
    uint32_t count = walk.end - walk.reference_first;
    if (!count || !ARRAY_GROW(ages->references, ages->reference_room, count))
        return;
    ages->reference_first = walk.reference_first;
    if (!ages->sampled_ns)
        restore(ages, ages->references, count, STORED_REFERENCES, now);
    struct range unstored = {0};
    for (uint32_t i = 0; i < count; i++) {
        struct sb_word word = sb_read_word(bag, walk.reference_first + i);
        if (word.has_holder)
            observe(ages, ages->references, i, word.generation, now, &unstored);
    }
    store_range(ages, ages->references, unstored, STORED_REFERENCES);
}

static void sample_waits(struct ages *ages, const struct sb_bag *bag, int64_t now)
{
    uint32_t high_water = sb_cell_high_water(bag);
    if (!ages->sampled_ns && sb_cells_any(bag) &&
        ARRAY_GROW(ages->waits, ages->wait_room, high_water))
        restore(ages, ages->waits, high_water, STORED_WAITS, now);
    struct range unstored = {0};
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < high_water; cell++)
        if (sb_cell_read_owner(bag, cell, &who) &&
            ARRAY_GROW(ages->waits, ages->wait_room, cell + 1))
            observe(ages, ages->waits, cell, sb_cell_ticket(bag, cell), now, &unstored);
    store_range(ages, ages->waits, unstored, STORED_WAITS);
}

void ages_sample(struct ages *ages, const struct sb_bag *bag, int64_t now)
{
    ages->salt = sb_header(bag)->pool_id ^ own_namespaces().time << 32;
    sample_leases(ages, bag, now);
    sample_references(ages, bag, now);
    sample_waits(ages, bag, now);
    ages->sampled_ns = now;
}

void ages_free(struct ages *ages)
{
    free(ages->leases);
    free(ages->references);
    free(ages->waits);
}
