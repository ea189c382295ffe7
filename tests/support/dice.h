/* Seeded chance. The same seed gives the same throws on every machine. */
#ifndef TEST_DICE_H
#define TEST_DICE_H

#include <stddef.h>
#include <stdint.h>

struct dice {
    uint64_t state;
};

/* Seeded by TEST_SEED in the environment, or else at random. Prints the seed. */
struct dice dice_for_test(void);

/* For a child, whose throws must not repeat its parent's. */
struct dice dice_split(struct dice *dice);

/* From 0 to sides - 1. */
uint32_t dice_throw(struct dice *dice, size_t sides);

/* A row of a table whose rows each have a `weight`. */
#define DICE_PICK(dice, table)                                                                     \
    (&(table)[dice_pick(dice, &(table)[0].weight, sizeof((table)[0]),                              \
                        sizeof(table) / sizeof((table)[0]))])
size_t dice_pick(struct dice *dice, const unsigned *first_weight, size_t stride, size_t rows);

#endif
