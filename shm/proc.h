/* What /proc says of a process. Everything fails if /proc is not of our own PID namespace. */
#ifndef SB_PROC_H
#define SB_PROC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define SB_COMM_SIZE 16u
#define SB_KEEPER_NAME "lease-keeper" /* not "slotbag", so that it outlives a pkill of that */
#define SB_STATUS_UNKNOWN (-1)

struct sb_proc {
    char comm[SB_COMM_SIZE];
    pid_t parent;
    uint64_t start_ticks;
    bool exiting; /* its first thread is */
    bool doomed;  /* or is about to be */
    bool zombie;  /* all of it has gone */
    int status;   /* as from wait(2), or SB_STATUS_UNKNOWN */
};

bool sb_proc_read(pid_t pid, struct sb_proc *proc);

/* Whether the whole process is on its way out, as far as /proc shows; true if it shows nothing. */
bool sb_proc_is_dying(pid_t pid);

/* Identifies a process's namespace of a kind such as "pid"; 0 if that cannot be read. */
uint64_t sb_proc_namespace(pid_t pid, const char *kind);

struct sb_descendant {
    pid_t pid;
    char comm[SB_COMM_SIZE];
};

/* Lists up to `most` of a job's living processes: all below its keeper, but for any slotbagd. */
size_t sb_proc_job(pid_t keeper, struct sb_descendant found[], size_t most);

/* True if it has children, and is certain that each is a living slotbagd. */
bool sb_proc_has_only_daemons(pid_t keeper);

#endif
