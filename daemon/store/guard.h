/*
 * Guards: names in the kernel that say that a pool is in use, whatever has become of its files.
 *
 * A guard is an abstract socket that never listens. The daemon binds one while a pool has members,
 * and each of them keeps a copy, so it outlives the daemon and its directory, and is seen from
 * under a private /tmp. Its name has the directory's path, the pool's name, an id and a random
 * part. Guards are found by listing sockets, and only those of the daemon's own user count, so no
 * other user can take a name first or forge one.
 */
#ifndef SB_STORE_GUARD_H
#define SB_STORE_GUARD_H

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

#define GUARD_OF_DAEMON "" /* in the place of a pool's name */

/* Retired guards are noted in the run directory, whose descriptor changes if it is made again. */
void guards_init(uint32_t hash_of_path, const int *run_dir_fd);

uint32_t guard_new_id(void);

/* Gives the descriptor. */
int guard_bind(const char *pool, uint32_t id, struct sb_error *error);
bool guard_exists(const char *pool, uint32_t id);

/* -EADDRINUSE if a pool of this name, with another id, is in use. */
int guard_check(const char *pool, uint32_t id, struct sb_error *error);

/* From now on guards with this id do not count: whoever still has one holds nothing. */
void guard_retire(const char *pool, uint32_t id);
/* Forgets the retired guards that nobody has any more. */
void guards_prune(void);

/* False if the kernel does not let the daemon list sockets, so that guards do nothing. */
bool guards_work(void);

#endif
