/*
 * Who holds each slot by the holders' own account, in memory that a test shares with its children.
 * It is kept apart from the pool, so that a slot granted twice is caught by its second holder.
 */
#ifndef TEST_LEDGER_H
#define TEST_LEDGER_H

#include "tests/support/sandbox.h"

#define LEDGER_SLOTS 64

struct ledger;

struct ledger *ledger_open(void);

/* After a borrow, and before a return. Each fails if another has, or has had, the slot meanwhile.
 */
void ledger_sign(struct ledger *ledger, size_t pool, const struct slotbag_lease *lease, pid_t self);
void ledger_sign_off(struct ledger *ledger, size_t pool, const struct slotbag_lease *lease,
                     pid_t self);

/* Kills and reaps a child, whose slots others may have from the moment of the call. */
void ledger_kill(struct ledger *ledger, pid_t pid);

/* 0 if nobody has signed for it. */
pid_t ledger_holder(struct ledger *ledger, size_t pool, uint32_t index);

#endif
