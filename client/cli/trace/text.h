/* The trace as text: for a terminal, or for a flame graph. */
#ifndef SB_TRACE_TEXT_H
#define SB_TRACE_TEXT_H

#include "client/cli/trace/record.h"

extern const struct format text_format;
/* A line for each stack, with its microseconds. */
extern const struct format folded_format;

#endif
