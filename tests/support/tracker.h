/*
 * Who holds each slot by the holders' own account, in memory that a test shares with its children.
 * It is kept apart from the pool, so that a slot granted twice is caught by its second holder.
 */
#ifndef TEST_TRACKER_H
#define TEST_TRACKER_H

#include "tests/support/deliveries.h"

#define TRACKER_SLOTS 64

struct tracker;

struct tracker *tracker_open(void);

/* After a borrow, and before a return. Each fails if another has used the slot meanwhile. */
void tracker_note_borrow(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                         pid_t self);
void tracker_note_return(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                         pid_t self);

/* For a pool with queues, before it is used. A process may hold one delivery of a buffer at a time.
 */
struct deliveries *tracker_expect_messages(struct tracker *tracker, size_t pool, uint32_t lossy);

/* The library's calls, with their notes. A dead letter that is sent to its own queue goes again. */
int tracker_receive(struct tracker *tracker, size_t pool, struct slotbag *handle, int queue,
                    int timeout_ms, struct slotbag_lease *lease, pid_t self);
int tracker_send(struct tracker *tracker, size_t pool, struct slotbag *handle,
                 struct slotbag_lease *lease, uint32_t queues, int timeout_ms, pid_t self);
int tracker_put_back(struct tracker *tracker, size_t pool, struct slotbag *handle,
                     struct slotbag_lease *lease, unsigned flags, pid_t self);

/* Before an export and after its import. The queue is the one that it came from, or NO_QUEUE. */
int tracker_note_not_held(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                          pid_t self);
void tracker_note_held(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                       int queue, pid_t self);

/* Kills and reaps a child, whose slots others may have from the moment of the call. */
void tracker_kill(struct tracker *tracker, pid_t pid);

/* The leases of one process, or with 0 of all. */
uint32_t tracker_count_held(struct tracker *tracker, size_t pool, pid_t pid);
/* 0 if nobody has noted that it holds the slot. */
pid_t tracker_holder(struct tracker *tracker, size_t pool, uint32_t index);

#endif
