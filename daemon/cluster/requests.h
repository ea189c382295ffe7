/* What an operator asks of the whole cluster, one request at a time. */
#ifndef SB_CLUSTER_REQUESTS_H
#define SB_CLUSTER_REQUESTS_H

#include "daemon/cluster/helper.h"

/* False if the message is malformed. */
bool requests_add(struct helper *helper, struct cluster_message *message);
/* `is_ready` says that the view and the definition are etcd's present ones. */
void requests_serve(struct helper *helper, bool is_ready);

/* Whether the host is leaving or has left, and so must not join again. */
bool requests_include_leaving(const struct helper *helper);

#endif
