/* The daemon's directory, and the locks that make it the only daemon there. */
#ifndef SB_HOME_H
#define SB_HOME_H

#include <stdint.h>

#include "shm/environment.h"
#include "shm/place.h"

#define BOOT_ID_SIZE 40
#define MAX_CONNECTIONS 256u /* that are silent, and as many whose answer is unread */

struct home {
    struct sb_place place;
    int directory;
    int pools; /* the records' directory */
    int lock;
    int guard;
    uint32_t path_hash;
    uint32_t parent_id; /* tells one /tmp from another that is mounted at the same path; never 0 */
    char boot_id[BOOT_ID_SIZE];
    uint64_t pid_namespace;
    uint64_t time_namespace;
    uint32_t silent_sockets; /* these two have a reserve of their own */
    uint32_t unread_sockets;
    bool on_demand;                    /* it sheds what it got from its starter */
    struct sb_environment environment; /* its own, for commands that no client has set */
};

extern struct home home;

/* -EALREADY if another daemon still has the directory after wait_ms. */
int home_open(const struct sb_place *place, int wait_ms, struct sb_error *error);
void home_close(void);

/* True once someone has removed the directory itself. */
bool home_is_gone(void);
/* Makes again whatever of the directory and its locks has been removed. */
int home_put_back(struct sb_error *error);

/*
 * Gives the directory for records in a place, both made if need be, and locked against other
 * daemons: -EALREADY if one has it. The daemon gets SIGIO when a file is removed from it.
 */
int home_open_records(const struct sb_place *place, struct sb_error *error);

/*
 * Fails if keeping this descriptor would leave too few for connections, so that a daemon at its
 * limit can still say so.
 */
int home_check_descriptor(int fd, struct sb_error *error);
uint32_t home_connection_limit(void);

#endif
