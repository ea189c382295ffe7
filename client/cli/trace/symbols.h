/* Names for addresses. Each file's symbols are read once, however many processes map it. */
#ifndef SB_TRACE_SYMBOLS_H
#define SB_TRACE_SYMBOLS_H

#include <elfutils/libdwfl.h>

#include "client/cli/trace/files.h"
#include "client/cli/trace/record.h"

/* Lasts as long as the trace. */
const struct frame *symbols_find(struct file *file, uint64_t address);

/* Adds a file to a session: at this address, or with 0 where it was linked. NULL on failure. */
Dwfl_Module *symbols_report(Dwfl *session, const struct file *file, uint64_t base);

#endif
