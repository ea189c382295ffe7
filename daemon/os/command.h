/* Running one of a pool's commands under /bin/sh, with a timeout, without holding up the loop. */
#ifndef SB_OS_COMMAND_H
#define SB_OS_COMMAND_H

#include "common/environment.h"
#include "common/limits.h"
#include "daemon/os/process.h"

/* Start from zeroes, with the first three fields set. */
struct command {
    /* Stores `identity`. The text is not run if this fails, or if the daemon dies before it. */
    int (*on_identified)(struct command *command, struct sb_error *error);
    void (*on_done)(struct command *command, const struct sb_error *failure /* or NULL */);
    const char *name; /* for errors */

    struct identity identity;
    struct watcher pidfd;
    struct timer timeout;
    int64_t timeout_ns;
    int errors; /* its standard error */
    bool is_child;
    bool timed_out;
};

/*
 * `variables` are added to the environment. If the command succeeds, a NUL follows what
 * it wrote to `output`, so that even a daemon which is not its parent can tell.
 */
int command_start(struct command *command, const char *text,
                  const struct sb_environment *environment, char *const variables[], int output,
                  int64_t timeout_ns, struct sb_error *error);

/*
 * Starts the program at arguments[0] as it would a command of this setting, but with no shell, and
 * with these standard streams. The caller reaps it.
 */
int command_spawn(const char *setting, char *const arguments[],
                  const struct sb_environment *environment, const int streams[3], pid_t *pid);

/* Waits for one that an earlier daemon started. With a pid of 0, for the whole timeout. */
void command_resume(struct command *command, const struct identity *identity, int64_t timeout_ns);

/* Where to make the empty directory in which a command runs when its own has gone. */
void commands_keep_files_in(const char *directory);

/* Its whole process group, if it still runs. */
void command_signal(const struct command *command, int number);

/* Leaves it running. */
void command_let_go(struct command *command);

/* The last line in the file that is not blank. False if it is cut short or has a NUL in it. */
bool command_last_line(int fd, char line[SB_VALUE_SIZE], bool *succeeded);

#endif
