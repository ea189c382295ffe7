/*
 * Which values a job may get: those of --pick, within those that an outer scheduler has left in the
 * pool's `env` variable.
 *
 * Inside a job of the same pool, that variable holds the enclosing job's own values, which limit
 * nothing. So each job passes two more variables down, named after the pool's id: the values that
 * it and its enclosing jobs hold, and what the outer scheduler allowed.
 */
#ifndef SB_RUN_PICK_H
#define SB_RUN_PICK_H

#include "client/cli/run/job.h"

/* The values of --pick, ending with NULL. Exits if they are no list. */
const char **pick_parse(const char *text);

/* For the keeper, once it has joined. Restricts its borrows, or exits if none could succeed. */
void pick_apply(const struct job *job);

/* For the command: passes on what nested jobs need. False with errno set if it fails. */
bool pick_export(const struct job *job, const char *values);

#endif
