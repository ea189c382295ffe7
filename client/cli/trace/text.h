/* The trace for a terminal. The folded format uses its parts too. */
#ifndef SB_TRACE_TEXT_H
#define SB_TRACE_TEXT_H

#include <stdio.h>

#include "client/cli/trace/record.h"

extern const struct format text_format;

void text_lost(uint64_t count);
void text_summary(FILE *out, const struct summary *summary, uint64_t lost);

#endif
