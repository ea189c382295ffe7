/* Watching processes end, by pidfd and by probe. One is shared by all its memberships. */
#ifndef SB_OS_PROCESS_H
#define SB_OS_PROCESS_H

#include "common/clock.h"
#include "common/proc.h"
#include "daemon/os/loop.h"

/* The kernel goes through all its numbers before it reuses a dead thread's, which takes longer. */
#define THREAD_NUMBER_LIFE_NS (100 * SB_MS)

/* Enough for a later daemon to tell this process from another that gets its PID. */
struct identity {
    uint64_t start_ticks;
    uint64_t pidfd_inode; /* unique from Linux 6.9; before that the same for all */
    int32_t pid;          /* 0 if our PID namespace cannot see it */
    char comm[SB_COMM_SIZE];
    int32_t parent; /* when it was identified; only to be shown */
};

/* Each implies those before it. */
enum process_state {
    PROCESS_RUNNING,
    PROCESS_EXITING, /* a probe saw its last thread stop running */
    PROCESS_EXITED,  /* its pidfd is readable: files, ports and devices are closed */
    PROCESS_UNSEEN,  /* there is no way to watch it */
};

/* Only process.c writes to it. */
struct process {
    struct identity identity;
    uint64_t cookie; /* a serial number over the PID */
    struct watcher pidfd;
    enum process_state state;
    int status; /* as from wait(2), or SB_STATUS_UNKNOWN */
    bool probed;
    bool quiet; /* a probe saw that it has stopped, and that nothing else can write to its memory */
    bool indexed;
    bool is_stopped; /* at the last process_refresh() */
    LIST_HEAD(, process_watch) watches;
};

struct process_watch {
    struct process *process; /* NULL when not watching */
    void (*on_end)(struct process_watch *watch);
    /* The thread's number is certain to mean the dead one only until `valid_ns`. */
    void (*on_thread_end)(struct process_watch *watch, uint32_t tid, int64_t valid_ns);
    LIST_ENTRY(process_watch) link;
};

/* The daemon's own. PIDs and start times mean something only within these. 0 if unknown. */
struct namespaces {
    uint64_t pid;
    uint64_t time;
};

struct namespaces own_namespaces(void);

void processes_start(void);

/* A pidfd of whoever connected, or -1 with errno set. */
int process_open_peer(int socket, pid_t pid);
int process_watch_peer(struct process_watch *watch, int socket, pid_t pid, struct sb_error *error);
/* For a process that an earlier daemon recorded, from the namespaces that it was in. */
int process_watch_again(struct process_watch *watch, const struct identity *identity,
                        uint64_t pid_namespace, uint64_t time_namespace, struct sb_error *error);
void process_unwatch(struct process_watch *watch);

/* Asks the kernel now, without waiting for the loop to hear. */
void process_poll(struct process *process);
/* Reads its name again, and how it is ending. True if it is. */
bool process_refresh(struct process *process);

/* False in any doubt. */
bool process_thread_is_gone(struct process *process, uint32_t tid);

/* Only if this user could have sent it, since the daemon may have more power than its members. */
bool process_signal(const struct process *process, uid_t sender, int signal);
/* A descriptor of the socket with this inode, if it has one and we may trace it; else -1. */
int process_copy_socket(const struct process *process, uint64_t inode);

struct identity process_identify(pid_t pid, int pidfd);
/* A pidfd, or -ESRCH if that process has gone. Start times compare only within a time namespace. */
int process_reopen(const struct identity *identity, bool same_clock);

#endif
