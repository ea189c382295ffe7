/* Opening and closing a pool. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "client/lib/arguments.h"
#include "client/lib/bias.h"
#include "client/lib/ending.h"
#include "client/lib/local.h"
#include "client/lib/membership.h"
#include "client/lib/sleeper.h"

#define KNOWN_FLAGS                                                                                \
    (SLOTBAG_INTERRUPTIBLE | SLOTBAG_IN_ORDER | SLOTBAG_NONBLOCKING | SLOTBAG_RESET_MODES)

static int read_options(const struct slotbag_opts *given, struct slotbag_opts *opts)
{
    *opts = (struct slotbag_opts){0};
    if (!given)
        return 0;
    int rc = sb_read_sized(opts, sizeof(*opts), given, "opts");
    if (rc < 0)
        return rc;
    if (opts->flags & ~(uint64_t)KNOWN_FLAGS)
        return sb_fail(&sb_last_error, -EINVAL, "opts->flags has flags that this library lacks");
    if (opts->label && strlen(opts->label) >= SB_NAME_SIZE)
        return sb_fail(&sb_last_error, -EINVAL, "opts->label is longer than %u bytes",
                       SB_NAME_SIZE - 1);
    return 0;
}

SB_EXPORT int slotbag_open(const char *name, const struct slotbag_opts *opts, struct slotbag **pool)
{
    if (!pool)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_open: pool is NULL");
    struct slotbag_opts options;
    struct sb_call call;
    int rc = read_options(opts, &options);
    if (rc == 0)
        rc = sb_call_existing(&call, SB_OP_JOIN, name, &sb_last_error);
    if (rc < 0)
        return rc;
    if (options.label)
        snprintf(call.request.label, sizeof(call.request.label), "%s", options.label);
    return sb_open(&call, options.flags, pool, &(struct sb_control_reply){0});
}

/* Needs no daemon: one that missed the message finds the mark, and the lock free. */
static void leave(struct slotbag *pool)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    sb_end_all_leases(pool);
    atomic_fetch_or(&bag->segment->member_flags[pool->member], SB_MEMBER_LEFT);
    munmap(pool->lock_page, 1);
    pool->lock_page = NULL;
}

SB_EXPORT void slotbag_close(struct slotbag *pool)
{
    if (!pool)
        return;
    sb_sleeper_free(pool);
    sb_deadline_unwatch(&pool->watch, false);
    sb_locals_forget(sb_handle_of(pool));
    sb_bias_leave(pool);
    bool is_member = pool->key;
    if (is_member)
        leave(pool);
    struct sb_call leaving = sb_member_call(pool, SB_OP_NOTIFY);
    leaving.request.flags = SB_REQUEST_LEAVING;
    bool is_temporary = sb_handle_of(pool)->first_join.is_temporary;
    sb_free_handle(pool); /* first, so that the daemon finds a temporary pool's hold gone */
    if (is_member)
        sb_notify(&leaving.run_dir, &leaving.request);
    if (is_temporary)
        sb_ensure_daemon(&leaving);
}
