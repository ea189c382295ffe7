/* What the daemon tells the helper. */
#ifndef SB_CLUSTER_LISTEN_H
#define SB_CLUSTER_LISTEN_H

#include "daemon/cluster/helper.h"

/* Waits for CLUSTER_START, and fills in the settings that say how to reach etcd. */
int listen_for_start(struct helper *helper, struct sb_settings *settings, struct sb_error *error);
/* Takes every message that has come. At the end of them, or at a bad one, it sets is_ending. */
void listen_to_daemon(struct helper *helper);

#endif
