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

/* After a borrow, and before a return. Each fails if another has used the slot meanwhile. */
void ledger_sign(struct ledger *ledger, size_t pool, const struct slotbag_lease *lease, pid_t self);
void ledger_sign_off(struct ledger *ledger, size_t pool, const struct slotbag_lease *lease,
                     pid_t self);

/* In place of signing off: numbers the buffer, unless it was received, and sends the whole. */
int ledger_send(struct ledger *ledger, size_t pool, struct slotbag *handle,
                struct slotbag_lease *lease, int queue, pid_t self);
/* After a receive. Fails if it was never sent, or if it comes again without saying so. */
void ledger_sign_for_message(struct ledger *ledger, size_t pool, const struct slotbag_lease *lease,
                             pid_t self);
/* Its first send has returned, and nobody has signed for it. */
bool ledger_is_in_transit(struct ledger *ledger, size_t pool, uint32_t index);
uint64_t ledger_messages(struct ledger *ledger);
/* Those whose slots were borrowed again before any receiver had finished with them. */
uint64_t ledger_missing_messages(struct ledger *ledger);

/* Kills and reaps a child, whose slots others may have from the moment of the call. */
void ledger_kill(struct ledger *ledger, pid_t pid);

/* 0 if nobody has signed for it. */
pid_t ledger_holder(struct ledger *ledger, size_t pool, uint32_t index);

#endif
