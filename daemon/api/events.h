/* Who listens to the pools' events: the log, the death history and the tracing probes. */
#ifndef SB_API_EVENTS_H
#define SB_API_EVENTS_H

void events_listen(void);

#endif
