/* The processes of a job whose keeper was killed. They are found by the job's mark. */
#ifndef SB_POOL_LEFTOVERS_H
#define SB_POOL_LEFTOVERS_H

#include "common/job_tree.h"
#include "daemon/os/loop.h"

#define LEFTOVERS_LISTED 32

struct leftovers;

/* `on_change` is started whenever leftovers_remain() should be asked again. NULL without memory. */
struct leftovers *leftovers_new(struct sb_job_search search, struct timer *on_change);
void leftovers_free(struct leftovers *known);

/* False once it is certain that no process has the mark. With `kill`, it kills those it finds. */
bool leftovers_remain(struct leftovers *known, bool kill);

size_t leftovers_list(struct leftovers *known, struct sb_descendant found[LEFTOVERS_LISTED]);

#endif
