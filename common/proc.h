/* What /proc says of a process. */
#ifndef SB_COMMON_PROC_H
#define SB_COMMON_PROC_H

#include <dirent.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/types.h>

#define SB_COMM_SIZE 16u
#define SB_STATUS_UNKNOWN (-1)

struct sb_proc {
    char comm[SB_COMM_SIZE];
    pid_t parent;
    uint64_t start_ticks;
    bool exiting; /* its first thread is exiting */
    bool dying;   /* that thread is exiting, or is about to */
    bool stopped;
    bool zombie; /* all of its threads have exited */
    int status;  /* as from wait(2), or SB_STATUS_UNKNOWN */
};

/* Whether /proc is that of our own PID namespace. If not, the next three learn nothing. */
bool sb_proc_is_ours(void);

bool sb_proc_read(pid_t pid, struct sb_proc *proc);

/* Whether the whole process is on its way out, as far as /proc shows; true if it shows nothing. */
bool sb_proc_is_dying(pid_t pid);

/* Identifies a process's namespace of a kind such as "pid"; 0 if that cannot be read. */
uint64_t sb_proc_namespace(pid_t pid, const char *kind);

/* umask(2) can read the mask only by changing it, which other threads would see. */
mode_t sb_proc_umask(void);

/* From here on, PIDs are as /proc numbers them. This gives 0 if it does not have this process. */
pid_t sb_proc_self(void);
DIR *sb_proc_open_threads(pid_t pid);

/* A process's directory, or -1. The rest read from that, and fail once it has been reaped. */
int sb_proc_open(pid_t pid);
bool sb_proc_read_stat(int process, struct sb_proc *proc);
bool sb_proc_read_lock_limit(int process, struct rlimit *limit);
/* 1 if its real or saved user is this one, which is what kill(2) asks; 0 if not; or -1. */
int sb_proc_is_of_user(int process, uid_t uid);

#endif
