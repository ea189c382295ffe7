/*
 * A job is four processes:
 *
 *   wrapper   `slotbag run` itself: the shell's child. It passes signals on to the command, and
 *    |        stops and exits as the command does.
 *    +-- witness   sits in the wrapper's process group, to tell which signals went to all of it
 *    +-- keeper    a subreaper in a session of its own, so that all the command's descendants
 *         |        stay its own. It returns the slots when the last has gone.
 *         +-- command   in the wrapper's process group, with its terminal and descriptors
 *
 * The slots stay held while the keeper or the command lives, both of which the daemon watches, or
 * while anything has the descriptor of the member's lock, which the command inherits.
 */
#ifndef SB_CLI_JOB_H
#define SB_CLI_JOB_H

#include <signal.h>

#include "client/handle.h"
#include "shm/proc.h"

/* As in env(1). */
#define EXIT_OWN_FAILURE 125
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

enum leftovers {
    LEFTOVERS_WAIT,
    LEFTOVERS_KILL,
    LEFTOVERS_IGNORE,
};

struct job {
    char **command;
    enum leftovers leftovers;
    int timeout_ms;
    int gave_up; /* the exit status for that */
    struct slotbag *pool;
    struct slotbag_lease *leases;
    size_t lease_count;
    uint32_t member; /* a fork wipes the pool's own copies of these */
    uint32_t incarnation;

    /* How `run` found them, for the command. */
    sigset_t signal_mask;
    struct sigaction on_child;

    pid_t wrapper;
    pid_t pid;
    int status; /* as from wait(2) */
};

/* What the keeper tells the wrapper. Its exit with 0 says that the slots are back. */
struct job_event {
    enum {
        JOB_STARTED,
        JOB_CHANGED, /* stopped, continued or ended */
        JOB_LEFT_BEHIND,
    } kind;
    int number; /* the pid, the wait status, or how many were left */
    struct sb_descendant example;
};

/* The wrapper, once it holds the slots. */
_Noreturn void job_run(struct job *job);

/* The keeper. Every signal is blocked. */
_Noreturn void keeper_run(struct job *job, int channel);

/* The command, up to its exec. */
_Noreturn void command_start(const struct job *job, int channel);

/* For the keeper, or a wrapper that stands in for it: from the command's end to the return. */
void job_wind_up(const struct job *job, void (*tell)(const struct job_event *event));

/* Closes what the command has inherited, so that its pipes end when it closes them. */
void close_all_but(int first, int second, int third);

/* Sets what ps and pkill see: the name, and in the command line the job's command or nothing more.
 */
void retitle(const struct job *job, const char *name, bool with_command);

void witness_start(const struct job *job);
void witness_stop(void);
/* After so long with nothing to do, unless that is -1, the wrapper calls witness_relieve(). */
int witness_relief_ms(void);
void witness_relieve(int signals /* its signalfd */);
/* Whether a signal that the wrapper has just had went to its whole process group. */
bool witness_had_it_too(int signal);

#endif
