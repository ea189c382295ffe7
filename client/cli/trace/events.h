/* Turns the probes' events into records. */
#ifndef SB_TRACE_EVENTS_H
#define SB_TRACE_EVENTS_H

#include "bpf/wait_probe.h"
#include "client/cli/trace/record.h"

void events_start(const struct format *format);
wait_listener events_handle;

/* At the end, each gives what the kernel still has. */
void events_report_unfinished(const struct wait_probe *probe);
void events_report_histograms(const struct wait_probe *probe);

#endif
