/* The exit probe, if it can be had. Nothing depends on it but speed and dying threads. */
#ifndef SB_OS_PROBES_H
#define SB_OS_PROBES_H

#include <stdbool.h>
#include <stdint.h>

#include "bpf/exit.h"

/* Loads in the background, so that the first client need not wait. Calls on_loaded if it does. */
void probes_start(void (*on_event)(const struct exit_event *event), void (*on_loaded)(void));
void probes_stop(void);

extern struct probes {
    bool are_loading;
    bool are_on;
    char detail[160]; /* the hook, or why there is none */
} probes;

uint64_t probes_dropped(void);

/* These do nothing while the probes are off. */
void probes_watch(int pidfd, uint64_t cookie);
void probes_unwatch(int pidfd);
void probes_drain(void);

#endif
