/* The steps of a borrow that differ in a planned pool (shm/plan.h). */
#ifndef SB_LIB_PLANNED_H
#define SB_LIB_PLANNED_H

#include "client/lib/handle.h"

/* -EINVAL, with a message, if the list is empty or too long, or the pool's slots have no values. */
int sb_pick_from(struct slotbag *pool, const char *const values[], struct sb_pick *pick);

/* Claims all that the scan found, or none: -EAGAIN if it is to scan again. */
int sb_claim_by_plan(struct slotbag *pool, struct sb_scanner *scanner, int timeout_ms,
                     struct slotbag_lease leases[]);

/* Sets the message for the scanner's refusal, and gives -EINVAL. */
int sb_explain_refusal(struct slotbag *pool, const struct sb_scanner *scanner);

/* A clause that says why free slots may be of no use to this borrower, or "". */
struct sb_error sb_describe_restriction(const struct sb_scanner *scanner);

#endif
