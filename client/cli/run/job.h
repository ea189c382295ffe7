/*
 * A job is four processes:
 *
 *   wrapper   `slotbag run` itself: the shell's child. It passes signals on to the command, and
 *    |        stops and exits as the command does.
 *    +-- witness   sits in the wrapper's process group, to tell which signals went to all of it
 *    +-- keeper    the pool's member. It borrows, starts the command, and as a subreaper in a
 *         |        session of its own keeps all the command's descendants its own. It returns
 *         |        the slots when the last has gone.
 *         +-- command   in the wrapper's process group, with its terminal and descriptors
 *
 * What each death leaves:
 *
 *   wrapper   Before the slots are held, the kernel kills the keeper too. From then until it has
 *             let the command go, the command exits. After that the job goes on.
 *   keeper    Before JOB_STARTED the wrapper fails, and any command exits. After it the wrapper,
 *             also a subreaper, takes over and holds the member's lock.
 *   both      The daemon keeps the slots while the command lives, or anything has the lock's
 *             descriptor or the job's mark (common/job_mark.h), which the command passes on.
 */
#ifndef SB_RUN_JOB_H
#define SB_RUN_JOB_H

#include <signal.h>

#include "client/cli/run/descriptors.h"
#include "client/cli/run/token_pipes.h"
#include "client/lib/internal.h"
#include "common/job_tree.h"

/* As in env(1). */
#define EXIT_OWN_FAILURE 125
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

#define JOB_LISTED 4096 /* of its processes, at a time */

enum leftovers {
    LEFTOVERS_WAIT,
    LEFTOVERS_KILL,
    LEFTOVERS_IGNORE,
};

struct job {
    char **command;
    enum leftovers leftovers;
    int timeout_ms;
    int timeout_status; /* the exit status if it gives up */
    bool quiet;
    bool has_jobserver; /* see jobserver.h */
    struct token_pipes pipes;
    size_t lease_count;
    const char **picks; /* from --pick, ending with NULL; or NULL */
    struct sb_call join;
    struct sb_job_tree tree;
    pid_t wrapper;
    int start_pipe[2]; /* a byte from the wrapper lets the command exec */

    /* How `run` found them, for the command. */
    sigset_t signal_mask;
    struct sigaction on_child;

    /* Only the keeper and the command have these. */
    struct slotbag *pool;
    struct sb_membership membership;
    struct slotbag_lease *leases;
    int channel; /* to the wrapper */
    int lock_fd;
    int guard_fd;
    int segment_fd; /* -1 unless the pool is in a cluster */

    pid_t pid;
    int status;     /* as from wait(2) */
    bool abandoned; /* the daemon has said to kill it */
};

/* The keeper's messages to the wrapper. It exits with 0 once it has returned the slots. */
struct job_event {
    enum {
        JOB_WAITING,
        JOB_READY,      /* to end its wait, once a byte shows that the wrapper is not stopped */
        JOB_IN_CLUSTER, /* comes just before the next, with the segment's descriptor */
        JOB_STARTED,
        JOB_CHANGED, /* stopped, continued or ended */
        JOB_LEFT_BEHIND,
        JOB_CANCELLED,
    } kind;
    int number; /* the member, the pid, the wait status, how many were left, or who cancelled */
    struct sb_descendant example;
    uint32_t member;      /* with JOB_STARTED and JOB_IN_CLUSTER */
    uint32_t incarnation; /* with JOB_IN_CLUSTER */
};

/* The descriptors that come with JOB_STARTED. */
enum {
    JOB_FD_COMMAND, /* a pidfd */
    JOB_FD_LOCK,
    JOB_FD_GUARD, /* absent if the pool has none */
    JOB_FD_COUNT,
};

/* A control request about the job's pool, and about its member if it has one. Starts no daemon. */
struct sb_call job_call(const struct job *job, enum sb_op op, int timeout_ms);

/* `fds` may be NULL. Receiving gives false once the keeper has gone. */
bool job_event_send(int channel, const struct job_event *event, const int fds[JOB_FD_COUNT]);
bool job_event_receive(int channel, struct job_event *event, int fds[JOB_FD_COUNT]);

/* The second signal may be the same as the first. */
sigset_t signal_set(int first, int second);
bool is_readable(int fd, int timeout_ms);

/* SIGTERM is followed by SIGCONT. */
void job_signal_tree(const struct job *job, int signal);
/* For the keeper. Does nothing if the wrapper has gone. */
void job_signal_wrapper(const struct job *job, int signal);

/* Unlocks the member's lock for everyone who shares the descriptor, ignored leftovers too. */
void job_unlock(int lock_fd);

/* Sets the name that ps and pkill see. The command line keeps the job's command, or nothing. */
void set_process_title(const struct job *job, const char *name, bool with_command);

#endif
