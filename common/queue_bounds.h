/* The lists of QUEUE:N in `max_depth` and `keep_latest`. sb_queue_bound() in settings.h reads them.
 */
#ifndef SB_COMMON_QUEUE_BOUNDS_H
#define SB_COMMON_QUEUE_BOUNDS_H

#include "common/settings.h"

/* Checks one list, in its stored form. */
int sb_bounds_parse(const struct sb_setting *setting, const char *text, struct sb_error *error);
/* Whether two valid lists give each queue the same bound. */
bool sb_bounds_are_same(const struct sb_setting *setting, const char *first, const char *second);
/* Checks that each queue in them is one of the pool's, and is in only one of them. */
int sb_bounds_check_queues(const struct sb_settings *settings, struct sb_error *error);

#endif
