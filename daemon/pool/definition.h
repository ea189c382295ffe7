/* What the hosts of a cluster agree on about a pool, and its form in the helper's messages. */
#ifndef SB_POOL_DEFINITION_H
#define SB_POOL_DEFINITION_H

#include "daemon/os/cluster_message.h"
#include "daemon/store/drains.h"

/* Start from zeroes. Only the shared settings count. */
struct definition {
    int64_t revision;
    struct cluster_identity identity;
    bool is_paused;
    bool is_destroyed;
    struct drains drains;
    struct sb_settings settings; /* of one that was read, only the kind and the texts */
};

/* For one that was read. */
void definition_free(struct definition *definition);

/* Gives bytes that are to be freed. */
int definition_pack(const struct definition *definition, struct iovec *packed,
                    struct sb_error *error);
/* It refuses a setting that is not shared. */
int definition_read(struct definition *definition, struct cluster_message *message,
                    struct sb_error *error);

#endif
