/* Changing and destroying a pool, for the library's calls, the command line and Python alike. */
#ifndef SB_LIB_MANAGE_H
#define SB_LIB_MANAGE_H

#include "client/lib/slotbag.h"
#include "common/control.h"

struct sb_call;

/* Each turns a call that names a pool into that request, for sb_call(). */
void sb_prepare_destroy(struct sb_call *call, bool force);
int sb_prepare_set(struct sb_call *call, const struct sb_settings *settings,
                   struct sb_error *error);

/* A call that names an open pool, and never a later one of its name. */
struct sb_call sb_call_about(struct slotbag *pool, enum sb_op op);
/* What the daemon said when the pool was opened. */
const struct sb_membership *sb_membership_of(struct slotbag *pool);

#endif
