/* SPDX-License-Identifier: MIT */
/*
 * libslotbag-pq: borrow libpq connections from a pool that the processes of one host share. Make
 * the pool with slotbag_create() and connect=postgresql://...
 *
 * Calls return 0, or a negative errno that slotbag_pq_errmsg() puts into words.
 */
#ifndef SLOTBAG_PQ_H
#define SLOTBAG_PQ_H

#include <libpq-fe.h>
#include <slotbag.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An open pool. Threads may share it, and it keeps working in a forked child. */
struct slotbag_pq;

/* One borrow of one connection. The caller's storage; it may be copied. */
struct slotbag_pq_lease {
    PGconn *conn;   /* never for PQfinish() or PQreset() */
    uint32_t index; /* which slot, from 0 */
    uint32_t
        flags; /* SLOTBAG_SAME_HOLDER if the session is as this handle left it, else it is new */
    uint64_t private_words[2];
};

/* As slotbag_open(). */
int slotbag_pq_open(const char *name, const struct slotbag_opts *opts, struct slotbag_pq **pool);

/* Discards the leases still held through pool. No other call on it may be running. */
void slotbag_pq_close(struct slotbag_pq *pool);

/* As slotbag_borrow(). The connection is idle, and has nothing of any other process's session. */
int slotbag_pq_borrow(struct slotbag_pq *pool, int timeout_ms, struct slotbag_pq_lease *lease);

/* Rolls back an open transaction. A connection that is busy or broken is discarded. */
int slotbag_pq_return(struct slotbag_pq *pool, struct slotbag_pq_lease *lease);

/* Ends the connection, and any query that runs on it. */
int slotbag_pq_discard(struct slotbag_pq *pool, struct slotbag_pq_lease *lease);

/* This thread's last failure in one of these calls, in words. Valid until its next one. */
const char *slotbag_pq_errmsg(void);

#ifdef __cplusplus
}
#endif

#endif
