/* The five kinds of slot, and all that differs between them but how they are made. */
#ifndef SB_COMMON_KIND_H
#define SB_COMMON_KIND_H

#include <stdbool.h>

enum sb_kind {
    SB_COUNT_POOL,
    SB_BUFFER_POOL,
    SB_GIVEN_TOKEN_POOL,
    SB_CONNECTION_POOL,
    SB_MADE_TOKEN_POOL,
    SB_KIND_COUNT,
};

#define SB_DEFAULT_KIND SB_COUNT_POOL

/* How much of a holder must be gone before its slot may be lent again. */
enum sb_held_until {
    /* Nothing runs in its address space. A probe can tell that early, and an exec is enough. */
    SB_UNTIL_STOPPED,
    /* The whole process has exited, and so has closed its ports and devices. */
    SB_UNTIL_EXITED,
};

struct sb_kind_traits {
    const char *name;
    bool is_singular;   /* whether a sentence needs "a" before the name */
    unsigned max_slots; /* 0 if only SB_MAX_SLOTS limits them */
    enum sb_held_until held_until;
    /* What a lease has, besides its index. */
    bool has_values;
    bool has_buffers;
    bool has_connections;
    /* Whether the daemon makes each slot on demand, and destroys it again. */
    bool is_made;
    /* Whether its slots exist outside the pool, so that an idle one is never evicted. */
    bool is_fixed;
    /* Whether its slots are the listed `values`, and not the first so many. */
    bool is_listed;
    /* Whether what it made is still there after a reboot, so that its journal is backed up. */
    bool outlasts_reboot;
    /* Whether a thread that ends with its slotbag_local slot discards it, rather than return it. */
    bool discard_at_thread_end;
    /* Whether two pools of one name would lend the same things, so that only one may be in use. */
    bool needs_guard;
};

/* A number that is no kind gives the traits of a count, under the name "unknown". */
const struct sb_kind_traits *sb_kind_traits(enum sb_kind kind);

static inline const char *sb_kind_name(enum sb_kind kind)
{
    return sb_kind_traits(kind)->name;
}

#endif
