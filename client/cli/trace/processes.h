/* What is known of members' processes, kept so that it can be said of the dead too. */
#ifndef SB_TRACE_PROCESSES_H
#define SB_TRACE_PROCESSES_H

#include "client/cli/trace/record.h"

/* A daemon's PID namespace. */
struct pid_ns {
    int proc; /* its /proc */
};

/* Attaches to whatever it has mapped. */
void process_examine(const struct pid_ns *pid_ns, uint32_t pid);
void process_set_name(const struct pid_ns *pid_ns, uint32_t pid, const char *comm);
void process_set_owner(const struct pid_ns *pid_ns, uint32_t pid, uint32_t uid, const char *label);

struct process_id process_identity(const struct pid_ns *pid_ns, uint32_t pid);
void process_unwind(const struct pid_ns *pid_ns, uint32_t pid, const struct wait_snapshot *snapshot,
                    struct stack *stack);

/* Lets go of the files of those that had gone by the last call too. */
void processes_prune(void);

#endif
