/* Turns a snapshot of a thread into its stack, by the unwind tables in its process's files. */
#ifndef SB_TRACE_UNWIND_H
#define SB_TRACE_UNWIND_H

#include "client/cli/trace/files.h"
#include "client/cli/trace/record.h"

struct unwinder;

/* Needs nothing of the process itself, which may have gone. */
struct unwinder *unwinder_open(const struct mappings *mappings);
void unwinder_close(struct unwinder *unwinder);

/* False if the stack was cut short at code that is in none of the mappings. */
bool unwind(struct unwinder *unwinder, const struct wait_snapshot *snapshot, struct stack *stack);

#endif
