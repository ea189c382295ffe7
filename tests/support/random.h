/* Random numbers. The same seed gives the same numbers on every machine. */
#ifndef TEST_RANDOM_H
#define TEST_RANDOM_H

#include <stddef.h>
#include <stdint.h>

struct rng {
    uint64_t state;
};

/* Seeded by TEST_SEED in the environment, or else at random. Prints the seed. */
struct rng rng_for_test(void);

/* For a child, whose numbers must not repeat its parent's. */
struct rng rng_split(struct rng *rng);

/* From 0 to bound - 1. */
uint32_t rng_below(struct rng *rng, size_t bound);

/* A row of a table whose rows each have a `weight`. */
#define RNG_PICK(rng, table)                                                                       \
    (&(table)[rng_pick(rng, &(table)[0].weight, sizeof((table)[0]),                                \
                       sizeof(table) / sizeof((table)[0]))])
size_t rng_pick(struct rng *rng, const unsigned *first_weight, size_t stride, size_t rows);

#endif
