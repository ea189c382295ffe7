/*
 * What a kind of slot must implement, and all that it sees of its pool. A kind carries out
 * operations on single slots. It does not decide when, and it knows nothing of pools or their
 * members.
 */
#ifndef SB_KIND_OPS_H
#define SB_KIND_OPS_H

#include "daemon/kind/slot_op.h"
#include "daemon/os/connector_message.h"
#include "daemon/store/segment.h"

/* The PostgreSQL process behind a connection. An earlier daemon's has a key, and no parameters. */
struct backend {
    uint32_t serial; /* the connection's, which members could overwrite in the segment */
    struct postgres_session session;
};

/* What the daemon has open or under way for one slot. */
struct slot_resource {
    enum slot_op op;         /* the latest that was started */
    int connection;          /* or -1 */
    bool is_relayed;         /* the connection leads to a connector, which has the TLS session */
    int beyond_relay;        /* a copy of that connector's socket to the server, or -1 */
    struct backend *backend; /* or NULL */
    void *op_data;           /* the kind's own, while the operation is under way */
    /* If not NULL, SLOT_OP_MAKE logs in with the passwords in these settings, not the pool's. */
    const struct sb_settings *login;
};

struct kind_context {
    const char *name;
    const struct record *record;
    const struct sb_settings *settings;
    const struct environments *environments;
    struct segment *segment; /* it may be unmapped at any time, so ask kind_bag() */
    int journal;             /* -1 unless the kind keeps one */
    struct slot_resource *resources;
    uint32_t count;
    bool is_clearing; /* every slot is being destroyed, and nothing will be lent again */
    bool is_final;    /* and that is because the pool itself is being destroyed */

    /* Reports the end of an operation for which start() gave SLOT_OP_STARTED. */
    void (*op_ended)(struct kind_context *context, uint32_t index, bool succeeded);
    /* Says why an operation is about to fail, or why destroying is slow. Gives SLOT_OP_FAILED. */
    enum slot_op_result (*explain)(struct kind_context *context, const struct sb_error *cause);
    /* Whether the slot is neither made nor being worked on. */
    bool (*is_vacant)(const struct kind_context *context, uint32_t index);
    /* Whether this membership still exists; for SB_NONE, whether any does. */
    bool (*has_member)(const struct kind_context *context, uint32_t member, uint32_t incarnation);
    /* Gives a copy of some member's socket with this inode, or -1. */
    int (*copy_socket)(const struct kind_context *context, uint64_t inode);
};

/* NULL while there is no segment. */
static inline const struct sb_bag *kind_bag(const struct kind_context *context)
{
    return context->segment->bag.segment ? &context->segment->bag : NULL;
}

/* What a slot was found to have, from an earlier daemon or from before it had a lifecycle. */
enum adoption {
    ADOPTED_NOTHING,
    ADOPTED_SOUND,
    ADOPTED_BROKEN, /* it must be destroyed when it comes back */
    ADOPTED_BUSY,   /* an operation is still running, and op_ended() will report it as failed */
};

struct kind_ops {
    bool keeps_journal;
    /* `revoked` says that a slot which is to be destroyed was taken from a living holder. */
    enum slot_op_result (*start)(struct kind_context *context, uint32_t index, enum slot_op op,
                                 bool revoked);
    /* Without a segment, the word is parked and has never been lent. Sets the age if it knows it.
     */
    enum adoption (*adopt)(struct kind_context *context, uint32_t index, struct sb_word word,
                           int64_t *age_ns);

    /* The rest may be NULL. */

    /* Frees everything, and leaves what the next daemon can adopt. */
    void (*release)(struct kind_context *context);
    /* Has the operation that is under way fail soon. A kind whose slots are given needs this. */
    void (*interrupt)(struct kind_context *context, uint32_t index);
    /* Whether an idle slot has broken by itself. */
    bool (*is_broken)(const struct kind_context *context, uint32_t index);
    /* Whether a vacant slot still has something that could not be destroyed. */
    bool (*is_undestroyed)(const struct kind_context *context, uint32_t index);
};

static inline int64_t setting_ns(const struct kind_context *context, enum sb_key key)
{
    return (int64_t)context->settings->number[key];
}

#endif
