/* SPDX-License-Identifier: MIT */
/*
 * libslotbag: borrow slots from a pool that the processes of one host share.
 *
 * Calls return 0, or a negative errno that slotbag_errmsg() puts into words.
 * Outputs are written only on success, but a failed borrow of several may leave stale leases.
 */
#ifndef SLOTBAG_H
#define SLOTBAG_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SLOTBAG_VERSION "0.2.0"

/* An open pool. Threads may share it, and it keeps working in a forked child. */
struct slotbag;

/* slotbag_lease.flags */
#define SLOTBAG_FRESH 0x1u       /* the slot's first use: a buffer is all zeroes */
#define SLOTBAG_OWNER_DIED 0x2u  /* the last holder died with it: a buffer may be half written */
#define SLOTBAG_REDELIVERED 0x4u /* an earlier receiver failed with this message */
#define SLOTBAG_SAME_HOLDER                                                                        \
    0x8u /* the connection's last lease was this handle's, in this process */

#define SLOTBAG_READ_ONLY                                                                          \
    0x10u /* the buffer was sent to several queues, so nobody may write to it */

/* One borrow of one slot. The caller's storage; it may be copied. */
struct slotbag_lease {
    void *data;        /* a buffer's bytes, else NULL */
    size_t size;       /* bytes at data; after slotbag_recv, the length that was sent */
    const char *value; /* a token's value, else NULL */
    int fd;            /* a connection, else -1; the library's to close */
    uint32_t index;    /* which slot, from 0 */
    uint32_t flags;
    uint32_t serial; /* of a connection, else 0; it changes when the slot gets a new one */
    uint64_t private_words[5];
};

/* slotbag_opts.flags */
#define SLOTBAG_INTERRUPTIBLE 0x1u /* a handled signal ends a wait with -EINTR */
#define SLOTBAG_IN_ORDER 0x2u      /* wait as in a fair=strict pool: nobody overtakes */
#define SLOTBAG_NONBLOCKING 0x4u   /* connections are lent with O_NONBLOCK */
#define SLOTBAG_RESET_MODES                                                                        \
    0x8u /* undo a thread's own changes to a socket at each of its borrows */

/* Set size to sizeof(struct slotbag_opts). A zero field means its default. */
struct slotbag_opts {
    size_t size;
    const char *label; /* shown beside the process in status and in the log */
    uint64_t flags;
};

/*
 * Makes a pool from a NULL-terminated list of "key=value". A pool that exists is
 * never changed: a difference that affects safety gives -EEXIST, and any other a warning.
 */
int slotbag_create(const char *name, const char *const settings[]);

/* How the pool differed from what this thread's last slotbag_create asked for, or NULL. */
const char *slotbag_warning(void);

/* Changes a live pool, by a NULL-terminated list of "key=value". */
int slotbag_set(const char *name, const char *const settings[]);

/* Removes a pool. Without the flag, one that is open or has messages gives -EBUSY. */
#define SLOTBAG_FORCE 0x1u
int slotbag_destroy(const char *name, unsigned flags);

/* Set size to sizeof(struct slotbag_counts). The numbers are not all of one moment. */
struct slotbag_counts {
    size_t size;
    uint32_t slots;
    uint32_t free; /* could be lent now, or made and lent */
    uint32_t held;
    uint32_t queued;
    uint32_t set_aside; /* for a waiting request for several */
    uint32_t waiting;   /* borrows and receives */
    uint32_t paused;    /* 1 or 0 */
    uint32_t unused;
    /* Totals, since the pool was made. */
    uint64_t waits;
    uint64_t timeouts;
    uint64_t reclaimed;
};

/* Reads shared memory, and needs no daemon. */
int slotbag_counts(struct slotbag *pool, struct slotbag_counts *counts);

/* Joins a pool, starting the user's daemon if need be. opts may be NULL. */
int slotbag_open(const char *name, const struct slotbag_opts *opts, struct slotbag **pool);

/*
 * Discards the leases still held through pool, but puts messages back as failures. No other call on
 * it may be running.
 */
void slotbag_close(struct slotbag *pool);

/* timeout_ms: -1 waits without limit, 0 gives -EAGAIN at once, any other -ETIMEDOUT. */
int slotbag_borrow(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease);

/* Borrows n slots, or none. */
int slotbag_borrow_many(struct slotbag *pool, size_t n, int timeout_ms,
                        struct slotbag_lease leases[]);

/* The same, of slots that have any of these values. The list ends with NULL. */
int slotbag_borrow_values(struct slotbag *pool, const char *const values[], size_t n,
                          int timeout_ms, struct slotbag_lease leases[]);

/* Any thread may return a lease. One that is not held through pool gives -ESTALE. */
int slotbag_return(struct slotbag *pool, struct slotbag_lease *lease);

/* Returns a broken slot: its next holder gets it as new, with SLOTBAG_FRESH. */
int slotbag_discard(struct slotbag *pool, struct slotbag_lease *lease);

/* 0 while the lease is held through pool; -ESTALE once it has ended, or after a fork. */
int slotbag_check(struct slotbag *pool, const struct slotbag_lease *lease);

/* The calling thread's own slot: borrowed on first use, returned when the thread ends. */
int slotbag_local(struct slotbag *pool, int timeout_ms, const struct slotbag_lease **lease);

/*
 * Hands a lease to another process. The ticket is plain bytes, which may be passed in any way, and
 * whoever imports it first has the lease. It outlives its exporter by the pool's handoff_timeout.
 */
struct slotbag_ticket {
    uint64_t private_words[4];
};

int slotbag_export(struct slotbag *pool, struct slotbag_lease *lease,
                   struct slotbag_ticket *ticket);
int slotbag_import(struct slotbag *pool, const struct slotbag_ticket *ticket,
                   struct slotbag_lease *lease);

/* The number of a queue, or with "NAME.dead" of its dead letters, for the calls below; or -ENOENT.
 */
int slotbag_queue(struct slotbag *pool, const char *name);

/*
 * Ends a lease by moving its buffer, of which `length` bytes count, to a queue. A received lease
 * keeps its header and format. It waits only for room in a queue that has a max_depth.
 */
int slotbag_send(struct slotbag *pool, struct slotbag_lease *lease, int queue, size_t length);

#define SLOTBAG_HEADER_MAX 256
#define SLOTBAG_FORMAT_MAX 247

/* What goes with a buffer. Set size to sizeof(struct slotbag_message). */
struct slotbag_message {
    size_t size;
    size_t length;      /* the bytes of the buffer that count */
    const void *header; /* for the program's own use */
    size_t header_size;
    const char *format; /* text that describes the buffer's bytes, or NULL */
};

/* Sends to all of these queues or to none. Receivers of a buffer that went to several only read it.
 */
int slotbag_send_message(struct slotbag *pool, struct slotbag_lease *lease, const int queues[],
                         size_t count, const struct slotbag_message *message, int timeout_ms);

/* Takes the oldest buffer from a queue, as a lease. Gives -EPIPE at the end of the stream. */
int slotbag_recv(struct slotbag *pool, int queue, int timeout_ms, struct slotbag_lease *lease);

/* What came with a received lease. The pointers last as long as the lease. */
int slotbag_message_of(struct slotbag *pool, const struct slotbag_lease *lease,
                       struct slotbag_message *message);

#define SLOTBAG_FAILED 0x1u /* it counts against the pool's `redeliver`, as a death does */

/* Ends a received lease by putting its message back at the head of its queue. */
int slotbag_put_back(struct slotbag *pool, struct slotbag_lease *lease, unsigned flags);

/* A finished queue takes no new messages, and its stream ends when the last is consumed. */
int slotbag_finish(struct slotbag *pool, int queue);
int slotbag_reopen(struct slotbag *pool, int queue);

/* These give how many messages a queue has, and how many were removed from it. */
int slotbag_depth(struct slotbag *pool, int queue);
int slotbag_purge(struct slotbag *pool, int queue);

/*
 * For event loops: a borrow or receive that takes its place in line, and does not block. Call
 * slotbag_request_finish() at once, and again whenever the descriptor is readable, until it gives
 * something other than -EAGAIN. Then, or to cancel, close the request; nothing is claimed except
 * by finishing. One thread at a time may use a request. Close it before its pool.
 */
struct slotbag_request;

int slotbag_request_borrow(struct slotbag *pool, size_t n, struct slotbag_request **request);
int slotbag_request_values(struct slotbag *pool, const char *const values[], size_t n,
                           struct slotbag_request **request);
int slotbag_request_recv(struct slotbag *pool, int queue, struct slotbag_request **request);
int slotbag_request_send(struct slotbag *pool, const int queues[], size_t count,
                         struct slotbag_request **request);
int slotbag_request_fd(const struct slotbag_request *request);
int slotbag_request_finish(struct slotbag_request *request, struct slotbag_lease leases[]);
void slotbag_request_close(struct slotbag_request *request);

/*
 * For those who make a PostgreSQL driver use a pool's connections; see slotbag_postgres_reset(3).
 * A program that only wants a PGconn has slotbag-pq.h. `parameters` is a name and a value, each
 * ending in a NUL, for each of some of the server's parameters, and then one more NUL.
 */
#define SLOTBAG_POSTGRES_OPTIONS_SIZE 1024

/* The connection string by which libpq learns of the lease's connection, with no login. */
int slotbag_postgres_options(struct slotbag *pool, const struct slotbag_lease *lease,
                             int libpq_version, char *options, size_t size);

/* Clears any other process's session. *parameters is NULL if there was none to clear. */
int slotbag_postgres_reset(struct slotbag *pool, const struct slotbag_lease *lease, int timeout_ms,
                           const char **parameters);

/* Replaces a driver's descriptor by one that reports the parameters, and then is at its end. */
int slotbag_postgres_tell(int driver_fd, const char *parameters);

/* This thread's last failure, in words. Valid until its next one. */
const char *slotbag_errmsg(void);

#include "slotbag-inline.h"

#ifdef __cplusplus
}
#endif

#endif
