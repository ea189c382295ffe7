/*
 * The temporary pools that this process has created, and has yet to open.
 *
 * Each has the creator's hold (daemon/pool/temporary.h) as a mapping, which a fork copies and an
 * exec ends. The hold counts only until somebody has joined. If they also leave before the creator
 * opens the pool, it has gone, and so the settings are kept too, to make it again.
 */
#ifndef SB_LIB_CREATIONS_H
#define SB_LIB_CREATIONS_H

#include <pthread.h>
#include <sys/queue.h>

#include "client/lib/internal.h"

struct sb_creation {
    char name[SB_NAME_SIZE];
    struct sb_run_dir run_dir;
    struct sb_settings settings;
    pthread_t thread;
    void *hold;
    TAILQ_ENTRY(sb_creation) link;
};

/* After a create that gave a hold. It does not take the descriptor. */
int sb_creation_add(const struct sb_call *call, int hold, struct sb_error *error);
/* Whether there is one for the pool that the call names. */
bool sb_creation_exists(const struct sb_call *call);
/* Takes such a one off the list, the calling thread's own if it has one. NULL if there is none. */
struct sb_creation *sb_creation_take(const struct sb_call *call);
void sb_creation_free(struct sb_creation *creation);

#endif
