/* The processes that outlive a job's command. They are watched and shown. */
#ifndef SB_POOL_LEFTOVERS_H
#define SB_POOL_LEFTOVERS_H

#include "common/job_tree.h"
#include "daemon/pool/member.h"

#define LEFTOVERS_LISTED 32

/*
 * For a job whose keeper has gone: false once it is certain that no process has the job's mark.
 * Until then the member is put up for judgement whenever that may have changed. Those of an
 * abandoned job are killed as they are found.
 */
bool leftovers_remain(struct member *member);

/* Those to show, of any member. */
size_t leftovers_list(struct member *member, struct sb_descendant found[LEFTOVERS_LISTED]);

void leftovers_forget(struct member *member);

#endif
