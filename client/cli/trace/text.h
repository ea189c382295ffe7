/* The parts of the text format that serve beside folded stacks too. */
#ifndef SB_TRACE_TEXT_H
#define SB_TRACE_TEXT_H

#include <stdio.h>

#include "client/cli/trace/record.h"

void text_lost(uint64_t count);
void text_summary(FILE *out, const struct summary *summary, uint64_t lost);

#endif
