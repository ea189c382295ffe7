/*
 * Who holds each slot by the holders' own account, in memory that a test shares with its children.
 * It is kept apart from the pool, so that a slot granted twice is caught by its second holder.
 */
#ifndef TEST_TRACKER_H
#define TEST_TRACKER_H

#include "tests/support/sandbox.h"

#define TRACKER_SLOTS 64

struct tracker;

struct tracker *tracker_open(void);

/* After a borrow, and before a return. Each fails if another has used the slot meanwhile. */
void tracker_note_borrow(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                         pid_t self);
void tracker_note_return(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                         pid_t self);

/* Instead of tracker_note_return(): numbers the buffer, unless it was received, and sends the
 * whole. */
int tracker_send(struct tracker *tracker, size_t pool, struct slotbag *handle,
                 struct slotbag_lease *lease, int queue, pid_t self);
/* After a receive. Fails if it was never sent, or if it comes again without saying so. */
void tracker_note_receive(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                          pid_t self);
/* Its first send has returned, and nobody has noted its receipt. */
bool tracker_is_in_transit(struct tracker *tracker, size_t pool, uint32_t index);
uint64_t tracker_messages(struct tracker *tracker);
/* Those whose slots were borrowed again before any receiver had finished with them. */
uint64_t tracker_missing_messages(struct tracker *tracker);

/* Kills and reaps a child, whose slots others may have from the moment of the call. */
void tracker_kill(struct tracker *tracker, pid_t pid);

/* 0 if nobody has noted that it holds the slot. */
pid_t tracker_holder(struct tracker *tracker, size_t pool, uint32_t index);

#endif
