/* The lists of QUEUE:N in `max_depth` and `keep_latest`, in their stored form. */
#ifndef SB_COMMON_QUEUE_BOUNDS_H
#define SB_COMMON_QUEUE_BOUNDS_H

#include "common/setting_table.h"
#include "common/values.h"

int sb_bounds_parse(const struct sb_setting *setting, const char *text, struct sb_error *error);
/* Leaves the next queue's name in list->value. Gives its bound, 0 at the end, or -EINVAL. */
int sb_bounds_next(const struct sb_setting *setting, struct sb_values *list);
/* 0 if the list has no such queue. */
uint32_t sb_bounds_find(const struct sb_setting *setting, const char *text, const char *queue);
/* Whether two valid lists give each queue the same bound. */
bool sb_bounds_are_same(const struct sb_setting *setting, const char *first, const char *second);

#endif
