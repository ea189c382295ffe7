/* What a service manager expects of its service. */
#ifndef SB_OS_SUPERVISOR_H
#define SB_OS_SUPERVISOR_H

/* Says that clients can be served, as sd_notify(3) describes, if anyone is listening. */
void supervisor_tell_ready(void);

/* Keeps the daemon's capabilities and its way to the manager from the commands that it runs. */
void supervisor_keep_to_ourselves(void);

#endif
