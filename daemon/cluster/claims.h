/* Steps 2 to 6 in helper.h: keeping the daemon's claims and etcd's alike, and moving them. */
#ifndef SB_CLUSTER_CLAIMS_H
#define SB_CLUSTER_CLAIMS_H

#include "daemon/cluster/helper.h"

/* All but the last need a session. True when etcd gives this host every claim of its daemon. */
bool claims_reconcile(struct helper *helper);
void claims_adopt(struct helper *helper);
/* Takes, gives, publishes this host's demand, and orders the daemon to yield. */
void claims_move(struct helper *helper);
/* While slots cannot move, the daemon yields nothing, and gets back what no write has named. */
void claims_stay(struct helper *helper);

#endif
