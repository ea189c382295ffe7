/* Operations on a whole segment. Most are for the daemon. */
#ifndef SB_SHM_BAG_OPS_H
#define SB_SHM_BAG_OPS_H

#include "shm/bag.h"

struct sb_usage {
    uint32_t held;
    uint32_t queued;
    uint32_t waiting;
};

/* For people to read: the counts are not of one moment. */
struct sb_usage sb_count_usage(const struct sb_bag *bag);

/* Why some slots cannot be lent, or "". `failing` says that making them fails. */
void sb_bag_set_problem(const struct sb_bag *bag, const char *problem, bool failing);
void sb_bag_problem(const struct sb_bag *bag, char problem[SB_PROBLEM_SIZE]);

void sb_bag_set_working_limit(const struct sb_bag *bag, uint32_t limit);

/* The daemon's side of a segment's life. The pages must have been reserved. */
void sb_bag_format(const struct sb_bag *bag, uint64_t pool_id);
void sb_bag_grow(const struct sb_bag *bag, uint32_t slot_count);
void sb_bag_close(const struct sb_bag *bag);
bool sb_bag_is_intact(const struct sb_bag *bag, uint64_t pool_id);

#endif
