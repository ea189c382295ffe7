/* The daemon's budget of descriptors. Some are kept back, so that at its limit it can still say so.
 */
#ifndef SB_OS_DESCRIPTORS_H
#define SB_OS_DESCRIPTORS_H

#include <stdint.h>

#include "common/error.h"

#define MAX_CONNECTIONS 256u

/* Clients' connections, which are what the reserve is for. Each count has the limit below. */
extern struct connection_counts {
    uint32_t silent; /* whose request has not come yet */
    uint32_t unread; /* whose answer has not been read yet */
} connection_counts;

void descriptors_raise_limit(void);
uint32_t descriptors_connection_limit(void);

/* Fails if keeping this descriptor open would use up the reserve. */
int descriptors_check(int fd, struct sb_error *error);

#endif
