/* Which host this is, to the others in a cluster. */
#ifndef SB_STORE_HOST_H
#define SB_STORE_HOST_H

#include <stdint.h>

#define HOST_NAME_VARIABLE "SLOTBAG_HOST_NAME"

/* That variable, or else the kernel's host name. It is only ever shown. */
const char *host_name(void);

/* Of the machine's id, that name and the run directory's path. A copy of a host has another. */
uint64_t host_fingerprint(void);

/* Never 0. */
uint64_t host_new_id(void);

#endif
