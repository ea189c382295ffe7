/* The trace in the Trace Event format, which Perfetto opens: a track a thread, a slice a wait. */
#ifndef SB_TRACE_TIMELINE_H
#define SB_TRACE_TIMELINE_H

#include "client/cli/trace/record.h"

void timeline_open(const char *path);
void timeline_record(const struct record *record);
void timeline_close(void);

#endif
