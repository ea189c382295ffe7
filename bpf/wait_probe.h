/* Loads the wait probes, attaches them to files, tells them of members, and reads their events. */
#ifndef SB_BPF_WAIT_PROBE_H
#define SB_BPF_WAIT_PROBE_H

#include <stdbool.h>
#include <stdint.h>

#include "bpf/refusal.h"
#include "bpf/wait.h"
#include "shm/probes.h"

struct wait_probe;

/* The snapshot is NULL unless the event has one. */
typedef void wait_listener(const struct wait_event *event, const struct wait_snapshot *snapshot);

/* NULL, with `why` filled in, if the kernel refuses. */
struct wait_probe *wait_probe_open(const struct wait_settings *settings, wait_listener *on_event,
                                   struct refusal *why);
void wait_probe_close(struct wait_probe *probe);

/*
 * To all the probes in a file, in every process that maps it. -ENOENT if it has none; other errors
 * are for refusal_of_attach().
 */
int wait_probe_attach(struct wait_probe *probe, const char *path);

/* From now on the probes learn of this daemon's new members by themselves. */
int wait_probe_watch_daemon(const struct wait_probe *probe, int pidfd, uint32_t daemon);

/* What was so before the trace began. */
void wait_probe_add_member(const struct wait_probe *probe, struct wait_key member, uint32_t pid);
void wait_probe_add_lease(const struct wait_probe *probe, struct wait_key slot, uint32_t member,
                          int64_t since_ns);

/* Readable when there is reason to hurry; other events wait for the next drain. */
int wait_probe_fd(const struct wait_probe *probe);
/* Stops after a while even if events keep coming. */
void wait_probe_drain(struct wait_probe *probe);
/* No more events are raised or counted, and those that were are delivered. */
void wait_probe_stop(struct wait_probe *probe);

bool wait_probe_state(const struct wait_probe *probe, struct wait_key cell,
                      struct wait_state *state);
uint64_t wait_probe_bucket(const struct wait_probe *probe, struct wait_key bucket);
uint64_t wait_probe_lost(const struct wait_probe *probe);

#endif
