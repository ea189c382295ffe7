/*
 * O_NONBLOCK and the two timeouts belong to a connection, not to a descriptor, so one holder's
 * would reach the next. They are set whenever a connection comes from another thread or process.
 *
 * A thread that gets its own connection back can meet only its own changes, and most programs make
 * none. So those borrows are inspected at first, and then ever more rarely; once an inspection has
 * found a change, all of that process's are.
 */
#ifndef SB_LIB_SOCKET_MODES_H
#define SB_LIB_SOCKET_MODES_H

#include <stdbool.h>
#include <stdint.h>

/* Counts one more borrow by the thread that had the connection last. */
bool sb_inspection_is_due(uint64_t *repeats_of_connection);

/* The program has changed a connection's modes, or closed its descriptor. */
void sb_inspect_always(void);

/* Both are false if the descriptor is of no use. The second also notes a change. */
bool sb_modes_set(int fd, bool nonblocking);
bool sb_modes_inspect(int fd, bool nonblocking);

#endif
