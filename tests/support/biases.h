/* Forcing slots to be biased, and reading from the segment whether they are. */
#ifndef TEST_BIASES_H
#define TEST_BIASES_H

#include "tests/support/child.h"

/* Until the test ends, whoever joins a pool biases a slot at its first unwanted return. */
void force_bias(void);

/* The code that slotbag.h compiles into a caller, or in a suite's second run the library's own. */
int borrow_either_way(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease);
int return_either_way(struct slotbag *pool, struct slotbag_lease *lease);
#define RUN_INLINE_AND_BY_CALLS(tests) run_both_ways(__FILE__, tests, SB_LENGTH(tests))
int run_both_ways(const char *name, const struct CMUnitTest tests[], size_t count);

bool is_biased(const struct sb_bag *bag, uint32_t index);
uint32_t count_biased(const struct sb_bag *bag);
uint32_t count_seats_taken(const struct sb_bag *bag);
uint64_t count_biases_begun(const struct sb_bag *bag);
uint64_t count_barriers(const struct sb_bag *bag);

/*
 * Borrows and returns one or two slots until all are biased to the calling thread, and leaves them
 * free. Gives the number of borrows, or a negative errno: -ETIME if they never are.
 */
int earn_bias(struct slotbag *pool, const struct sb_bag *bag, size_t slots);

/* With bias forced on: a lease of a slot that is biased to the calling thread. */
struct slotbag_lease biased_lease(struct slotbag *pool, const struct sb_bag *bag);

/* A new child to which `idle` free slots are biased, and `held` more that it holds. */
struct child bias_owner(const char *pool, size_t idle, size_t held);

#endif
