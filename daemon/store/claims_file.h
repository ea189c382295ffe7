/*
 * NAME.claims: which of a cluster's slots this host may lend. It lets a restarted daemon lend while
 * etcd is out of reach. It counts only in the boot that made it, and a copy of it does not count.
 *
 * It is a head and a list. Each change is one write within a page, or a truncation, so a death
 * leaves it whole. The last claim may then be there twice.
 */
#ifndef SB_STORE_CLAIMS_FILE_H
#define SB_STORE_CLAIMS_FILE_H

#include "daemon/os/cluster_message.h"

struct claims_file {
    int fd; /* -1 if there is none that counts */
    uint64_t instance;
    struct cluster_memory memory;
};

/* Leaves `fd` at -1 if there is none that counts. */
void claims_file_open(struct claims_file *file, const char *pool);
/* Replaces it with an empty one, which counts from the first claims_file_write_head(). */
int claims_file_create(struct claims_file *file, const char *pool, struct sb_error *error);
int claims_file_write_head(const struct claims_file *file, struct sb_error *error);

/* False at the end of the list. */
bool claims_file_read(const struct claims_file *file, uint32_t position,
                      struct cluster_claim *claim);
int claims_file_write(const struct claims_file *file, uint32_t position,
                      const struct cluster_claim *claim, struct sb_error *error);
int claims_file_truncate(const struct claims_file *file, uint32_t count, struct sb_error *error);

#endif
