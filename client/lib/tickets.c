/* Handing a lease to another process; see shm/export.h. */
#include "client/lib/bias.h"
#include "client/lib/deadline.h"
#include "client/lib/lease.h"
#include "client/lib/membership.h"
#include "client/lib/revocable.h"
#include "shm/export.h"
#include "shm/stream.h"

/* slotbag_ticket.private_words */
enum {
    TICKET_POOL,
    TICKET_INDEX,
    TICKET_GENERATION,
};

SB_EXPORT int slotbag_export(struct slotbag *pool, struct slotbag_lease *lease,
                             struct slotbag_ticket *ticket)
{
    if (!pool || !lease || !ticket)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_export: an argument is NULL");
    struct sb_handle *handle = sb_handle_of(pool);
    if (handle->traits->has_connections)
        return sb_fail(&sb_last_error, -EINVAL,
                       "pool '%s': a connection cannot be handed to another process; let that one "
                       "borrow its own",
                       handle->join.name);
    if (!sb_lease_is_ours(pool, lease))
        return sb_stale(pool, lease);
    if (sb_bias_of(pool, lease->index))
        sb_bias_give_up(pool);
    struct sb_grant grant = sb_held_by(pool, lease);
    uint64_t generation = sb_export(&handle->bag, grant.index, grant.word);
    if (!generation)
        return sb_stale(pool, lease);
    if (sb_rules(&handle->bag) & SB_RULES_REVOCABLE)
        sb_value_drop(handle, grant.index, grant.word);
    *ticket = (struct slotbag_ticket){{[TICKET_POOL] = handle->join.pool_id,
                                       [TICKET_INDEX] = grant.index,
                                       [TICKET_GENERATION] = generation}};
    return 0;
}

SB_EXPORT int slotbag_import(struct slotbag *pool, const struct slotbag_ticket *ticket,
                             struct slotbag_lease *lease)
{
    if (!pool || !ticket || !lease)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_import: an argument is NULL");
    const struct sb_handle *handle = sb_handle_of(pool);
    const uint64_t *words = ticket->private_words;
    if (words[TICKET_POOL] != handle->join.pool_id || words[TICKET_INDEX] >= SB_MAX_SLOTS)
        return sb_fail(&sb_last_error, -ESTALE, "pool '%s': this ticket is from another pool",
                       handle->join.name);
    int rc = sb_ensure_joined(pool, -1);
    if (rc < 0)
        return rc;
    struct sb_grant grant;
    if (!sb_may_lend(pool))
        return sb_fail_past_deadline(pool, -EHOSTDOWN);
    bool is_imported = sb_import(&handle->bag, (uint32_t)words[TICKET_INDEX],
                                 words[TICKET_GENERATION], pool->member, &grant);
    /* Afterwards: the daemon closes a pool that it destroys, and then looks for its holders. */
    if (atomic_load(&sb_header(&handle->bag)->closed))
        rc = sb_fail(&sb_last_error, -ESHUTDOWN, "pool '%s' was destroyed", handle->join.name);
    else
        rc = is_imported ? sb_make_lease(pool, &grant, -1, lease) : -EAGAIN;
    if (is_imported && rc < 0)
        sb_import_undo(&handle->bag, grant);
    if (rc == 0)
        sb_stream_note_imported(&handle->bag, grant);
    if (rc == SB_PAST_DEADLINE)
        return sb_fail_past_deadline(pool, -EHOSTDOWN);
    if (rc != -EAGAIN)
        return rc;
    return sb_fail(&sb_last_error, -ESTALE,
                   "pool '%s': another process has taken this lease over already, or the pool took "
                   "it back because its sender had been gone for handoff_timeout",
                   handle->join.name);
}
