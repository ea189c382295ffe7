/*
 * Keeps the history within 64 MiB, or a sixteenth of its file system. What goes is always the
 * oldest file of the largest pool of the largest user, so nobody who has less than their share
 * loses any. A user's pools that have yet to fill a file count as one, or thousands of them would
 * stay for ever, and leave no room for the pool that is in use.
 */
#ifndef SB_STORE_HISTORY_TRIM_H
#define SB_STORE_HISTORY_TRIM_H

#include <sys/types.h>

#include "common/settings.h"

struct history_owner {
    char pool[SB_NAME_SIZE]; /* "" if the file is not one of records */
    uid_t uid;
};

struct history_owner history_owner_of(const char *file);

/* At this size a file is full. */
off_t history_file_limit(void);

/* Trims, off the loop, once enough has been written since the last time. */
void history_trim_after(int directory, size_t written, bool is_new_file);

#endif
