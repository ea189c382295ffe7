/* The daemon's directory, and the lock that makes it the only daemon there. */
#ifndef SB_HOME_H
#define SB_HOME_H

#include <stdint.h>

#include "shm/place.h"

#define BOOT_ID_SIZE 40
#define MAX_CONNECTIONS 256u /* that are silent, and as many whose answer is unread */

struct home {
    struct sb_place place;
    int directory;
    int pools; /* the records' directory */
    int lock;
    char boot_id[BOOT_ID_SIZE];
    uint64_t pid_namespace;
    uint64_t time_namespace;
    uint32_t silent_sockets; /* these two have a reserve of their own */
    uint32_t unread_sockets;
};

extern struct home home;

/* -EALREADY if another daemon still has the directory after wait_ms. */
int home_open(const struct sb_place *place, int wait_ms, struct sb_error *error);
void home_close(void);

/* True once someone has removed the directory, so that no client can find this daemon. */
bool home_is_gone(void);

/*
 * Fails if keeping this descriptor would leave too few for connections, so that a daemon at its
 * limit can still say so.
 */
int home_check_descriptor(int fd, struct sb_error *error);
uint32_t home_connection_limit(void);

/* systemd-tmpfiles leaves a locked directory alone. Call it again: that may have had the lock. */
void home_keep_cleaners_away(void);

#endif
