/*
 * Who has a connection's descriptor in use. The slot's word stops saying so when a lease is
 * revoked, and the daemon must not read from the connection until that holder has returned it or
 * gone. It is kept in the slot's first message header, which connections do not otherwise use.
 */
#ifndef SB_SHM_CONNECTION_USER_H
#define SB_SHM_CONNECTION_USER_H

#include "shm/layout.h"

struct sb_connection_user {
    bool is_using;
    uint32_t member;
    uint32_t incarnation;
};

static inline void sb_connection_user_set(struct sb_slot *slot, uint64_t granted, uint32_t member,
                                          uint32_t incarnation)
{
    /* Relaxed: the ticket publishes it. */
    atomic_store_explicit(&slot->message_headers->address, (uint64_t)member << 32 | incarnation,
                          memory_order_relaxed);
    /*
     * Release: pairs with sb_connection_user_of(). The daemon asks that after its shutdown(), so
     * the socket's own lock orders it after this store for a holder whose request was still sent.
     */
    atomic_store_explicit(&slot->message_headers->ticket, granted, memory_order_release);
}

/* Does nothing if a later lease has the connection. */
static inline void sb_connection_user_clear(struct sb_slot *slot, uint64_t granted)
{
    atomic_compare_exchange_strong(&slot->message_headers->ticket, &granted, 0);
}

static inline struct sb_connection_user sb_connection_user_of(struct sb_slot *slot)
{
    bool is_using = atomic_load(&slot->message_headers->ticket);
    uint64_t who = atomic_load(&slot->message_headers->address);
    return (struct sb_connection_user){is_using, (uint32_t)(who >> 32), (uint32_t)who};
}

#endif
