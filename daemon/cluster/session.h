/* Following the pool's definition, and beginning a session (step 1 in helper.h). */
#ifndef SB_CLUSTER_SESSION_H
#define SB_CLUSTER_SESSION_H

#include "daemon/cluster/writes.h"

/* True once the daemon has accepted etcd's definition. It defines a pool that etcd lacks. */
bool follow_definition(struct helper *helper);
/* Sets is_in_session, and works towards it. */
void keep_session(struct helper *helper);

/* Whether the record is this instance's, whichever of its helpers wrote it. */
bool owns_record(const struct helper *helper);
void put_question(struct write *write, const char *about);
/* This host's question; NULL if it has asked none on its present lease. */
const struct etcd_key *own_question(const struct helper *helper);
void answer_questions(struct helper *helper);
/* By its last answer. */
bool has_members(const struct helper *helper, const struct host *host);

#endif
