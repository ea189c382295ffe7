#include "client/lib/lease.h"

#include "client/lib/connections.h"
#include "client/lib/ending.h"
#include "client/lib/membership.h"
#include "client/lib/pages.h"
#include "client/lib/revocable.h"
#include "shm/queue.h"

int sb_accept_grant(struct slotbag *pool, struct sb_grant grant, int timeout_ms,
                    struct slotbag_lease *lease)
{
    struct sb_handle *handle = sb_handle_of(pool);
    int rc = sb_cover_slot(pool, grant.index);
    struct sb_connection connection = {.fd = -1};
    if (rc == 0 && handle->traits->has_connections)
        rc = sb_connection_take(pool, grant, timeout_ms, &connection);
    if (rc == 0 && handle->traits->has_buffers)
        rc = sb_pages_prepare(pool, &grant);
    const char *own_value = NULL;
    if (rc == 0 && sb_rules(&handle->bag) & SB_RULES_REVOCABLE &&
        !(own_value = sb_value_keep(handle, grant, sb_slot_data(pool, grant.index))))
        rc = sb_fail(&sb_last_error, -ENOMEM, "no memory for a token's value");
    if (own_value && !sb_slot_is_held(&handle->bag, grant.index, grant.word))
        rc = -EAGAIN; /* revoked already, so the copy may be of its replacement */
    if (rc == -EAGAIN)
        sb_end_lease(pool, grant.index, grant.word, SB_END_UNFIT);
    else if (rc < 0)
        sb_put_back(pool, grant);
    if (rc < 0)
        return rc;
    sb_fill_lease(pool, grant, lease);
    lease->fd = connection.fd;
    lease->serial = connection.serial;
    lease->flags |= connection.same_holder ? SLOTBAG_SAME_HOLDER : 0;
    if (own_value)
        lease->value = own_value;
    if (sb_word_decode(grant.word).is_message) {
        uint64_t length = sb_message_info_of(&handle->bag, grant.index, grant.word).length;
        lease->size = length < lease->size ? length : lease->size;
    }
    return 0;
}

SB_EXPORT int slotbag_check(struct slotbag *pool, const struct slotbag_lease *lease)
{
    if (!pool || !lease)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_check: the pool or the lease is NULL");
    return sb_lease_is_ours(pool, lease) && sb_slot_is_held(&sb_handle_of(pool)->bag, lease->index,
                                                            lease->private_words[SB_LEASE_WORD])
               ? 0
               : sb_stale(pool, lease);
}

int sb_stale(struct slotbag *pool, const struct slotbag_lease *lease)
{
    return sb_fail(&sb_last_error, -ESTALE, "pool '%s': %s", sb_handle_of(pool)->join.name,
                   sb_lease_is_ours(pool, lease)
                       ? "this lease has ended already, or was revoked"
                       : "this lease is from another pool or handle, or from before a fork");
}
