#include "client/lib/lease.h"

#include "client/lib/connections.h"
#include "client/lib/deadline.h"
#include "client/lib/ending.h"
#include "client/lib/lines.h"
#include "client/lib/membership.h"
#include "client/lib/pages.h"
#include "client/lib/revocable.h"
#include "shm/stream.h"

/* Leases keep their mappings in use, so each data map gets a copy of its own. */
static int map_read_only(struct slotbag *pool, uint32_t index, char **data)
{
    struct sb_handle *handle = sb_handle_of(pool);
    size_t offset = index * pool->stride;
    uint32_t map = 0;
    while (handle->data_maps[map].length <= offset) /* the slot is covered, so one has it */
        map++;
    /* Acquire: pairs with the CAS below. */
    void *copy = atomic_load_explicit(&handle->read_only_maps[map], memory_order_acquire);
    if (!copy) {
        struct sb_mapping original = handle->data_maps[map];
        void *made = mremap(original.address, 0, original.length, MREMAP_MAYMOVE);
        if (made == MAP_FAILED)
            return sb_fail_errno(&sb_last_error, "cannot map the slots of '%s'", handle->join.name);
        mprotect(made, original.length, PROT_READ);
        if (atomic_compare_exchange_strong(&handle->read_only_maps[map], &copy, made))
            copy = made;
        else
            munmap(made, original.length);
    }
    *data = (char *)copy + offset;
    return 0;
}

/* Others are reading this buffer, so its pages are left as they are. */
static int make_read_only_lease(struct slotbag *pool, struct sb_grant grant,
                                struct slotbag_lease *lease)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    struct sb_grant named = {.word = sb_reference_lease_word(bag, grant),
                             .index = sb_buffer_index(bag, grant.index)};
    char *data = NULL;
    int rc = sb_cover_slot(pool, named.index);
    if (rc < 0 || (rc = map_read_only(pool, named.index, &data)) < 0)
        return rc;
    sb_fill_lease(pool, named, lease);
    lease->data = data;
    lease->flags = SLOTBAG_READ_ONLY;
    return 0;
}

static int make_slot_lease(struct slotbag *pool, struct sb_grant *grant, int timeout_ms,
                           struct slotbag_lease *lease)
{
    struct sb_handle *handle = sb_handle_of(pool);
    int rc = sb_cover_slot(pool, grant->index);
    struct sb_connection connection = {.fd = -1};
    if (rc == 0 && handle->traits->has_connections)
        rc = sb_connection_take(pool, *grant, timeout_ms, &connection);
    if (rc == 0 && handle->traits->has_buffers)
        rc = sb_pages_prepare(pool, grant);
    if (rc == 0)
        rc = sb_deadline_allow_lease(pool);
    const char *own_value = NULL;
    if (rc == 0 && sb_rules(&handle->bag) & SB_RULES_REVOCABLE &&
        !(own_value = sb_value_keep(handle, *grant, sb_slot_data(pool, grant->index))))
        rc = sb_fail(&sb_last_error, -ENOMEM, "no memory for a token's value");
    if (own_value && !sb_slot_is_held(&handle->bag, grant->index, grant->word))
        rc = -EAGAIN; /* revoked already, so the copy may be of its replacement */
    if (rc < 0)
        return rc;
    sb_fill_lease(pool, *grant, lease);
    lease->fd = connection.fd;
    lease->serial = connection.serial;
    lease->flags |= connection.same_holder ? SLOTBAG_SAME_HOLDER : 0;
    if (own_value)
        lease->value = own_value;
    return 0;
}

int sb_make_lease(struct slotbag *pool, struct sb_grant *grant, int timeout_ms,
                  struct slotbag_lease *lease)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    int rc = sb_is_reference(bag, grant->index) ? make_read_only_lease(pool, *grant, lease)
                                                : make_slot_lease(pool, grant, timeout_ms, lease);
    if (rc < 0 || !sb_word_is_message(grant->word))
        return rc;
    struct sb_message_info info = sb_message_info_of(bag, grant->index, grant->word);
    lease->size = info.length < lease->size ? info.length : lease->size;
    lease->flags |= info.redeliveries ? SLOTBAG_REDELIVERED : 0;
    sb_mark_receiver(bag, grant->index, grant->word, sb_thread_number());
    return 0;
}

int sb_accept_grant(struct slotbag *pool, struct sb_grant grant, int timeout_ms,
                    struct slotbag_lease *lease)
{
    if (grant.index == SB_NONE)
        return 0; /* room to send, for a lease that the caller has already */
    int rc = sb_make_lease(pool, &grant, timeout_ms, lease);
    if (rc == -EAGAIN)
        sb_end_lease(pool, grant.index, grant.word, SB_END_UNFIT);
    else if (rc < 0)
        sb_put_back(pool, grant);
    return rc == SB_PAST_DEADLINE ? -EAGAIN : rc;
}

SB_EXPORT int slotbag_check(struct slotbag *pool, const struct slotbag_lease *lease)
{
    if (!pool || !lease)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_check: the pool or the lease is NULL");
    if (!sb_lease_is_ours(pool, lease))
        return sb_stale(pool, lease);
    struct sb_grant held = sb_held_by(pool, lease);
    return sb_slot_is_held(&sb_handle_of(pool)->bag, held.index, held.word) ? 0
                                                                            : sb_stale(pool, lease);
}

int sb_stale(struct slotbag *pool, const struct slotbag_lease *lease)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    const char *why = "this lease has ended already, or was revoked";
    if (!sb_lease_is_ours(pool, lease))
        why = "this lease is from another pool or handle, or from before a fork; a child must "
              "borrow its own";
    else if (sb_deadline_has_passed(&handle->bag, SB_DAEMON_ENDS_LEASES))
        why = "this lease was ended, since this host has not reached etcd in time for host_timeout";
    else if (sb_has_deadline(&handle->bag))
        why = "this lease has ended already, or was revoked, perhaps under host_timeout";
    return sb_fail(&sb_last_error, -ESTALE, "pool '%s': %s", handle->join.name, why);
}
