/* What is particular to a member that is a `slotbag run` job: its tree of processes. */
#ifndef SB_POOL_JOB_H
#define SB_POOL_JOB_H

#include "daemon/pool/member.h"

/* For a job whose keeper has gone: false once it is certain that no process has the job's mark. */
bool job_has_leftovers(struct member *member);
/* The processes to show as having outlived the command. None unless the member is a job. */
size_t job_list_leftovers(struct member *member, struct sb_descendant found[LEFTOVERS_LISTED]);

/* Kills its command, and tells its keeper to kill the rest, or does that too. */
bool job_kill(struct member *member);

/* The slots held by jobs that this member's process descends from, and which it so keeps held. */
uint32_t job_enclosing_slots(const struct member *member);

#endif
