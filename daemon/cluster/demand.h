/* What a host tells the others that it wants. */
#ifndef SB_CLUSTER_DEMAND_H
#define SB_CLUSTER_DEMAND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A set of values, by sb_value_hash(). An empty one stands for any slot. Start from zeroes. */
struct picks {
    uint64_t *values; /* sorted */
    uint32_t count;
};

void picks_add(struct picks *picks, uint64_t value);
void picks_remove(struct picks *picks, uint64_t value);
bool picks_allow(const struct picks *picks, uint64_t value);
bool picks_are_same(const struct picks *first, const struct picks *second);
struct picks picks_copy(const struct picks *picks);
void picks_free(struct picks *picks);
#define SB_AUTO_PICKS __attribute__((cleanup(picks_free)))

/* The ticket of a host that has yet to publish it, which is younger than any other. */
#define NEW_TICKET INT64_MAX

/* Each number counts the claims that the host has too, so a demand is met without a write. */
struct demand {
    uint32_t want;
    bool is_stalled; /* its daemon does not answer, so it can neither give nor take */

    /* A ticket asks for `need` claims among `picks` for one waiter, whatever the shares. */
    int64_t ticket; /* the revision at which it was first published; 0 for none */
    uint64_t waiter;
    uint32_t need;
    uint32_t extra; /* as many more as can be had, since that many of its own stay lent */
    bool is_nested; /* older tickets may be waiting for the job that this waiter is inside */
    struct picks picks;

    /* One slot for the waiters behind a ticket that cannot be met, or that waits for its picks. */
    int64_t second_ticket;
    struct picks second_picks;

    /* For all of its waiters that pick values. */
    uint32_t picked_want;
    struct picks all_picks;
};

/* The lowest is met first. 0 without a ticket. */
static inline int64_t ticket_rank(const struct demand *demand)
{
    return demand->ticket && demand->is_nested ? demand->ticket + INT64_MIN : demand->ticket;
}

bool demands_are_same(const struct demand *first, const struct demand *second);
void demand_free(struct demand *demand);

#endif
