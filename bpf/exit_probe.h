/* Loads the exit probe, tells it whom to watch, and reads its events. */
#ifndef SB_BPF_EXIT_PROBE_H
#define SB_BPF_EXIT_PROBE_H

#include <stdbool.h>
#include <stdint.h>

#include "bpf/exit.h"
#include "bpf/refusal.h"

struct exit_probe;

/*
 * Attaches by the best hook that this kernel accepts. Takes tens of milliseconds, and may run in
 * any thread. NULL, with `why` filled in, if there is none.
 */
struct exit_probe *exit_probe_open(void (*on_event)(const struct exit_event *event),
                                   struct refusal *why);
void exit_probe_close(struct exit_probe *probe);

const char *exit_probe_hook(const struct exit_probe *probe);
/* Whether the hook runs before the process's memory is freed. */
bool exit_probe_is_early(const struct exit_probe *probe);

int exit_probe_watch(const struct exit_probe *probe, int pidfd, uint64_t cookie);
void exit_probe_unwatch(const struct exit_probe *probe, int pidfd);

/* Readable when there are events to drain. */
int exit_probe_fd(const struct exit_probe *probe);
void exit_probe_drain(struct exit_probe *probe);
uint64_t exit_probe_dropped(const struct exit_probe *probe);

#endif
