/* How the library starts a daemon, and the daemon a command. */
#ifndef SB_COMMON_SPAWN_H
#define SB_COMMON_SPAWN_H

#include <signal.h>
#include <spawn.h>

/* In a session of its own, with none of its parent's signal mask or dispositions. */
static inline void sb_init_spawn_attributes(posix_spawnattr_t *attributes)
{
    sigset_t none;
    sigset_t all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_init(attributes);
    posix_spawnattr_setsigmask(attributes, &none);
    posix_spawnattr_setsigdefault(attributes, &all);
    posix_spawnattr_setflags(attributes,
                             POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSID);
}

#endif
