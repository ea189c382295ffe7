/* The calls for messages, with what the Python binding needs beyond slotbag.h. */
#ifndef SB_LIB_MESSAGES_H
#define SB_LIB_MESSAGES_H

#include <stdbool.h>

#include "client/lib/slotbag.h"

struct sb_interrupt;

/*
 * Added to the queue of a receive by a caller that holds no message, though its thread may. The
 * stream then ends only when nobody holds one.
 */
#define SB_AWAIT_ALL 0x1000

int sb_send_message(struct slotbag *pool, struct slotbag_lease *lease, const int queues[],
                    size_t count, const struct slotbag_message *message, int timeout_ms,
                    const struct sb_interrupt *interrupt);

/* For a request to wait in: the line for room in the first of these that has none, or the last. */
int sb_line_for_room(struct slotbag *pool, const int queues[], size_t count);
/* Such a request has had its turn, so the thread's next send may pass those behind it. */
void sb_send_has_waited(struct slotbag *pool);

/* Consumes a message, but keeps its slot as a plain lease. Any other lease stays as it is. */
int sb_consume(struct slotbag *pool, struct slotbag_lease *lease);

bool sb_lease_is_message(const struct slotbag_lease *lease);

#endif
