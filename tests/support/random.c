#include "tests/support/random.h"

#include <inttypes.h>

#include "tests/support/sandbox.h"

/* SplitMix64. */
static uint64_t next(struct rng *rng)
{
    uint64_t mixed = rng->state += UINT64_C(0x9e3779b97f4a7c15);
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94d049bb133111eb);
    return mixed ^ mixed >> 31;
}

struct rng rng_for_test(void)
{
    const char *given = getenv("TEST_SEED");
    struct rng rng = {given ? strtoull(given, NULL, 0) : (uint32_t)sb_now_ns()};
    print_message("TEST_SEED=%" PRIu64 "\n", rng.state);
    return rng;
}

struct rng rng_split(struct rng *rng)
{
    return (struct rng){next(rng)};
}

uint32_t rng_below(struct rng *rng, size_t bound)
{
    return (uint32_t)((next(rng) >> 32) * bound >> 32);
}

size_t rng_pick(struct rng *rng, const unsigned *first_weight, size_t stride, size_t rows)
{
    size_t picked = 0;
    for (size_t row = 0, total = 0; row < rows; row++) {
        unsigned weight = first_weight[row * stride / sizeof(unsigned)];
        total += weight;
        if (rng_below(rng, total) < weight)
            picked = row;
    }
    return picked;
}
