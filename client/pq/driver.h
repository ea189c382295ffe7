/*
 * A driver is this process's PGconn for one of the pool's connections. libpq believes that it
 * logged in, but it spoke only to the login socket, and the real socket was then put under its
 * descriptor.
 */
#ifndef SB_PQ_DRIVER_H
#define SB_PQ_DRIVER_H

#include <stdbool.h>
#include <sys/types.h>

#include "client/pq/slotbag-pq.h"

struct sb_pq_driver {
    PGconn *conn;
    ino_t inode;                /* of the real socket */
    struct slotbag_lease lease; /* its latest */
    PQnoticeReceiver notice_receiver;
    PQnoticeProcessor notice_processor;

    /* The pool's. */
    uint64_t ticket; /* of the lease that the program has, or 0 */
    _Atomic bool is_in_use;
    struct sb_pq_driver *next;
};

/* -EINVAL if the pool is not PostgreSQL's, and -ECONNRESET if another connection may do. */
int sb_pq_driver_new(struct slotbag *pool, const struct slotbag_lease *lease, int timeout_ms,
                     struct sb_pq_driver **driver);

/* Brings libpq into line with a session that has just been reset. */
int sb_pq_driver_begin_session(struct sb_pq_driver *driver, const char *parameters);

/* Undoes what a holder left. False if the connection cannot be lent again. */
bool sb_pq_driver_make_idle(struct sb_pq_driver *driver, int timeout_ms);

/* Neither sends anything to the server. The second leaves the PGconn, cut off and never freed. */
void sb_pq_driver_free(struct sb_pq_driver *driver);
void sb_pq_driver_abandon(struct sb_pq_driver *driver);

#endif
