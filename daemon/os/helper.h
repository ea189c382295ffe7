/* Starting and reaping the programs that the daemon leaves its libraries to. */
#ifndef SB_OS_HELPER_H
#define SB_OS_HELPER_H

#include <limits.h>

#include "common/environment.h"
#include "daemon/os/loop.h"

/* If it is not installed, the error starts with `missing`. */
int helper_find(const char *program, const char *missing, char path[PATH_MAX],
                struct sb_error *error);

/* Its one argument is the pool's name. `exit` gets its pidfd, and is watched. */
int helper_spawn(char *path, char *pool_name, const struct sb_environment *environment, int input,
                 int errors, struct watcher *exit);

#define HELPER_WORDS_SIZE 240

/* Reads its standard error, which is a socket of packets. True if that replaced `words`. */
bool helper_read_words(struct watcher *errors, char words[HELPER_WORDS_SIZE]);

/*
 * For one that has exited. Says how in a sentence about `who`, and is true if that was well.
 * `libraries` is what to install if it could not be loaded.
 */
bool helper_reap(int pidfd, const char *who, const char *libraries, const char *last_stderr,
                 struct sb_error *how);

#endif
