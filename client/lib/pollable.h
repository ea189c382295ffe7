/* Pollable requests for the Python binding, whose loops have one descriptor for all of theirs. */
#ifndef SB_LIB_POLLABLE_H
#define SB_LIB_POLLABLE_H

#include "client/lib/slotbag.h"

/*
 * A request without a descriptor: finish it at once, and again after each call of on_ready(). Any
 * thread may make that call, until the request is closed, and it must not use the library.
 *
 * Any number may wait. In a long line, most of them keep their places without a cell (sleeper.h).
 * `queue` is -1 to borrow.
 */
int sb_task_request(struct slotbag *pool, size_t n, int queue, void (*on_ready)(void *context),
                    void *context, struct slotbag_request **request);

#endif
