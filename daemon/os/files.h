/* The daemon's own files: naming, listing, replacing and copying them. */
#ifndef SB_OS_FILES_H
#define SB_OS_FILES_H

#include <sys/stat.h>
#include <sys/uio.h>

#include "common/settings.h"

/* systemd-tmpfiles never removes a file that has the sticky bit. */
#define KEPT_FILE_MODE (S_ISVTX | 0600)

struct file_name {
    char text[SB_NAME_SIZE + 16];
};

struct file_name file_of(const char *pool, const char *suffix);

/* Gives a descriptor, or fails unless it is a plain file of the daemon's own user. */
int file_open_own(int directory, const char *name, int flags, struct sb_error *error);

/* Opens an open file anew, so that it has locks of its own: by its name, unless that has gone. */
int file_reopen(int fd, int directory, const char *name, int flags);

bool file_exists(int directory, const char *name);
/* Whether an open file, or directory, has lost its name. */
bool file_was_removed(int fd);

/* A short write means a full disk, and does not set errno: this does. */
bool file_wrote(ssize_t written, size_t length);

/* Both replace the file whole, by rename, and set errno. */
bool file_write(int directory, const char *name, const struct iovec parts[], int count);
bool file_copy(int from, int directory, const char *name);
/* To a descriptor, in place. */
bool file_copy_to(int from, int to);
/* Skips the holes, and what is reserved but was never written. */
bool file_copy_sparse_to(int from, int to);

/* Visits the names that have this suffix, without it, in order. Stops at the first failure. */
int files_each(int directory, const char *suffix, int (*visit)(char *stem, struct sb_error *error),
               struct sb_error *error);

#endif
