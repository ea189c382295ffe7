/* Following the daemons, through their restarts, and attaching to their members. */
#ifndef SB_TRACE_DAEMONS_H
#define SB_TRACE_DAEMONS_H

#include "bpf/wait_probe.h"
#include "client/cli/trace/processes.h"
#include "client/cli/trace/table.h"
#include "common/limits.h"
#include "common/settings.h"

#define PRIVILEGE_ADVICE                                                                           \
    "tracing needs root, or CAP_BPF, CAP_PERFMON, CAP_SYS_ADMIN and CAP_SYS_PTRACE; "              \
    "`slotbag top` shows holders and waits without any"

struct pool {
    uint64_t key; /* its id */
    char name[SB_NAME_SIZE];
    struct daemon *daemon;
    const struct pid_ns *pid_ns;
    char *queues[SB_MAX_QUEUES];
};

extern struct table pools;

/* The daemon that has this pool, or with NULL those that `slotbag status` would ask. */
void daemons_start(struct wait_probe *probe, const char *pool);
/* Notices that a daemon has gone, or come. */
void daemons_check(void);
void daemons_stop(void);

void daemons_on_joining(const struct wait_event *event);
void daemons_on_member(const struct wait_event *event);

const char *pool_queue_name(struct pool *pool, uint32_t queue);

#endif
