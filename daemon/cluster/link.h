/* What the helper tells its daemon, and what it knows of the daemon's claims and health. */
#ifndef SB_CLUSTER_LINK_H
#define SB_CLUSTER_LINK_H

#include "daemon/cluster/helper.h"

struct claim_list {
    struct cluster_claim *claims;
    uint32_t count;
};

/* NULL if the daemon neither has that claim nor has just given it up. */
struct held *find_held(const struct helper *helper, const char *key);
struct held *add_held(struct helper *helper, const struct cluster_claim *claim);
void remove_held(struct helper *helper, struct held *held);

/* Gives the number that `pongs` reaches when the daemon has acted on all that it was told. */
uint64_t ping(struct helper *helper);
/* Whether it has spoken just now. If not, it is asked to. */
bool daemon_is_awake(struct helper *helper);
bool daemon_is_stalled(struct helper *helper);

void tell(struct helper *helper, enum cluster_message_type type, const void *body, size_t size);
void tell_definition(struct helper *helper);
/* CLUSTER_GOT or CLUSTER_LOST, unless the list is empty. Frees the list. */
void tell_claims(struct helper *helper, enum cluster_message_type type, struct claim_list *list);
/* These three say nothing that has been said. */
void tell_order(struct helper *helper, struct order *order); /* takes the order */
void tell_memory(struct helper *helper, bool at_once);
void tell_hosts(struct helper *helper, bool at_once);

/* Says why slots cannot move, in this round. */
void set_obstacle(struct helper *helper, int state, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
