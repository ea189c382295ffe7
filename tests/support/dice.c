#include "tests/support/dice.h"

#include <inttypes.h>

#include "tests/support/sandbox.h"

/* SplitMix64. */
static uint64_t next(struct dice *dice)
{
    uint64_t mixed = dice->state += UINT64_C(0x9e3779b97f4a7c15);
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94d049bb133111eb);
    return mixed ^ mixed >> 31;
}

struct dice dice_for_test(void)
{
    const char *given = getenv("TEST_SEED");
    struct dice dice = {given ? strtoull(given, NULL, 0) : (uint32_t)sb_now_ns()};
    print_message("TEST_SEED=%" PRIu64 "\n", dice.state);
    return dice;
}

struct dice dice_split(struct dice *dice)
{
    return (struct dice){next(dice)};
}

uint32_t dice_throw(struct dice *dice, size_t sides)
{
    return (uint32_t)((next(dice) >> 32) * sides >> 32);
}

size_t dice_pick(struct dice *dice, const unsigned *first_weight, size_t stride, size_t rows)
{
    size_t picked = 0;
    for (size_t row = 0, total = 0; row < rows; row++) {
        unsigned weight = first_weight[row * stride / sizeof(unsigned)];
        total += weight;
        if (dice_throw(dice, total) < weight)
            picked = row;
    }
    return picked;
}
