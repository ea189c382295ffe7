/* Noticing that etcd has lost writes, as after a restore from a backup, and making up for them. */
#ifndef SB_CLUSTER_RECOVERY_H
#define SB_CLUSTER_RECOVERY_H

#include "daemon/cluster/helper.h"

/* Whether the mirror may be acted on. If not, it writes what etcd lacks. */
bool recovery_check(struct helper *helper);
/* Notes, in a session, what a later loss would be told by. */
void recovery_remember(struct helper *helper);
/* Whether the recovery has lasted this long. */
bool recovery_has_lasted(struct helper *helper, int64_t ns);
/* Whether it can end now. If not, it says what it waits for. */
bool recovery_is_complete(struct helper *helper);

#endif
