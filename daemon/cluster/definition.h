/* What all hosts agree on, as etcd holds it and as the daemon says it. */
#ifndef SB_CLUSTER_DEFINITION_H
#define SB_CLUSTER_DEFINITION_H

#include "daemon/os/cluster_message.h"

struct slot {
    char *key; /* of its claim */
    char *value;
    uint32_t number;
    uint64_t hash; /* by which it is picked */
    bool is_drained;
};

/* Start from zeroes. */
struct definition {
    struct cluster_definition head;
    struct cluster_drain *drains;
    char *settings;
    int64_t first_revision; /* since the name was last destroyed; 0 if that is not known */

    /* These follow from the above. */
    int64_t host_timeout_ns;
    struct slot *slots;
    uint32_t slot_count;
};

/* After a failure of either, the definition must still be freed. */
int definition_take(struct cluster_message *message, struct definition *definition,
                    struct sb_error *error);
int definition_parse(const char *text, struct definition *definition, struct sb_error *error);
/* To be freed. */
char *definition_text(const struct definition *definition);
int definition_send(struct cluster_channel *channel, const struct definition *definition);
void definition_free(struct definition *definition);

/* To be freed. */
char *claim_key(const char *value, uint32_t number);
uint64_t pick_hash(const char *value, uint32_t number);

#endif
