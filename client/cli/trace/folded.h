/* The trace as folded stacks, for a flame graph: a line for each stack, with its microseconds. */
#ifndef SB_TRACE_FOLDED_H
#define SB_TRACE_FOLDED_H

#include "client/cli/trace/record.h"

extern const struct format folded_format;

#endif
