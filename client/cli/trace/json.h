/* The trace as JSON: one object a line, or a timeline. */
#ifndef SB_TRACE_JSON_H
#define SB_TRACE_JSON_H

#include "client/cli/trace/record.h"

extern const struct format json_format;

/* In the Trace Event format, which Perfetto opens: a track a thread, a slice a wait. */
void timeline_open(const char *path);
void timeline_record(const struct record *record);
void timeline_close(void);

#endif
