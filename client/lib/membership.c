#include "client/lib/membership.h"

#include <sys/mman.h>

#include "client/lib/bias.h"
#include "client/lib/connections.h"
#include "client/lib/creations.h"
#include "client/lib/deadline.h"
#include "client/lib/fork_guard.h"
#include "client/lib/revocable.h"

#define LEAST_JOIN_TIMEOUT_MS 1000 /* a child's borrow that does not wait must still join */
#define MEMBERSHIP_SIZE (SB_BLOCK + sizeof(struct slotbag))
#define STAGGER ((size_t)5 * SB_CACHE_LINE)

_Static_assert(sizeof(struct sb_handle) <= SB_BLOCK, "it has one page");

SB_THREAD_LOCAL struct sb_recent sb_recents[SB_RECENT_POOLS];

/* A member's copy of its pool's guard (daemon/store/guard.h). Handles share their copies. */
struct sb_guard {
    int fd;
    ino_t inode;
    unsigned handles;
    LIST_ENTRY(sb_guard) link;
};

static LIST_HEAD(, sb_guard) guards; /* under the fork guard */

static void drop_guard(struct sb_handle *handle)
{
    sb_fork_guard_lock();
    struct sb_guard *guard = handle->guard;
    if (guard && --guard->handles == 0) {
        if (sb_socket_inode(guard->fd) == guard->inode)
            close(guard->fd);
        LIST_REMOVE(guard, link);
        free(guard);
    }
    handle->guard = NULL;
    handle->guard_fd = -1;
    sb_fork_guard_unlock();
}

/* Takes the descriptor, which may be -1, in place of any that the handle had. */
static void keep_guard(struct sb_handle *handle, int *fd)
{
    ino_t inode = *fd < 0 ? 0 : sb_socket_inode(*fd);
    if (!inode)
        return;
    sb_fork_guard_lock();
    struct sb_guard *guard = NULL;
    LIST_FOREACH (guard, &guards, link)
        if (guard->inode == inode && guard->fd != *fd && sb_socket_inode(guard->fd) == guard->inode)
            break;
    if (!guard && (guard = malloc(sizeof(*guard)))) {
        /* A closed copy's number may be this one's now, and must not be closed again. */
        struct sb_guard *other = NULL;
        LIST_FOREACH (other, &guards, link)
            if (other->fd == *fd)
                other->fd = -1;
        *guard = (struct sb_guard){.fd = sb_take_fd(fd), .inode = inode};
        LIST_INSERT_HEAD(&guards, guard, link);
    }
    if (guard) {
        guard->handles++;
        drop_guard(handle);
        handle->guard = guard;
        handle->guard_fd = guard->fd;
    }
    sb_fork_guard_unlock();
}

/*
 * Each starts elsewhere in its page, or a few pools in turn would fill one set of the cache. The
 * first is far from the set of slot 0, where AMD's way predictor made one process in ten 3x slower.
 */
static struct slotbag *allocate(void)
{
    static _Atomic size_t count;
    size_t page = (size_t)getpagesize();
    char *pages = mmap(NULL, page + MEMBERSHIP_SIZE, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
        return NULL;
    if (madvise(pages + page, MEMBERSHIP_SIZE, MADV_WIPEONFORK) == 0)
        return (struct slotbag *)(pages + page + (SB_BLOCK / 2 + count++ * STAGGER) % SB_BLOCK);
    munmap(pages, page + MEMBERSHIP_SIZE);
    return NULL;
}

void sb_free_handle(struct slotbag *pool)
{
    struct sb_handle *handle = sb_handle_of(pool);
    size_t page = (size_t)getpagesize();
    if (pool->lock_page)
        munmap(pool->lock_page, 1);
    sb_close(&handle->lock_fd);
    sb_close(&handle->segment_fd);
    drop_guard(handle);
    sb_connections_drop(handle);
    free(handle->current_copies);
    sb_values_drop_all(handle);
    for (uint32_t i = 0; i < handle->data_map_count; i++) {
        munmap(handle->data_maps[i].address, handle->data_maps[i].length);
        if (handle->read_only_maps[i])
            munmap(handle->read_only_maps[i], handle->data_maps[i].length);
    }
    if (handle->bag.queues)
        munmap(handle->bag.queues, handle->first_join.data_offset);
    if (handle->bag.segment)
        munmap(handle->bag.segment, sb_mapped_size(&handle->first_join));
    munmap((char *)(handle + 1) - page, page + MEMBERSHIP_SIZE);
}

static bool has_data(const struct sb_handle *handle)
{
    return handle->traits->has_buffers || handle->traits->has_values;
}

static int map_pool(struct sb_handle *handle, const struct sb_answer *answer)
{
    const struct sb_membership *membership = &answer->reply.membership;
    void *segment = mmap(NULL, sb_mapped_size(membership), PROT_READ | PROT_WRITE, MAP_SHARED,
                         answer->fds[SB_FD_SEGMENT], 0);
    if (segment == MAP_FAILED)
        return sb_fail_errno(&sb_last_error, "cannot map pool '%s'", handle->join.name);
    handle->bag = (struct sb_bag){.segment = segment, .capacity = SB_MAX_SLOTS};
    handle->first_join = *membership;
    handle->traits = sb_kind_traits((enum sb_kind)membership->kind);
    handle->join.pool_id = membership->pool_id;
    if (!has_data(handle))
        return 0;
    if (membership->queue_count) {
        void *queues = mmap(NULL, membership->data_offset, PROT_READ | PROT_WRITE, MAP_SHARED,
                            answer->fds[SB_FD_DATA], 0);
        if (queues == MAP_FAILED)
            return sb_fail_errno(&sb_last_error, "cannot map the queues of '%s'",
                                 handle->join.name);
        handle->bag.queues = queues;
        handle->bag.queue_count = membership->queue_count;
        handle->bag.ring_size = membership->ring_size;
        handle->bag.references =
            sb_reference_layout_for(membership->queue_count, membership->ring_size);
    }
    size_t length = membership->stride * membership->slot_count;
    void *data = mmap(NULL, length, PROT_READ | (handle->traits->has_buffers ? PROT_WRITE : 0),
                      MAP_SHARED, answer->fds[SB_FD_DATA], (off_t)membership->data_offset);
    if (data == MAP_FAILED)
        return sb_fail_errno(&sb_last_error, "cannot map the slots of '%s'", handle->join.name);
    handle->data_maps[handle->data_map_count++] = (struct sb_mapping){data, length};
    return 0;
}

static void become_member(struct slotbag *pool, const struct sb_answer *answer)
{
    static _Atomic uint32_t handles;
    struct sb_handle *handle = sb_handle_of(pool);
    const struct sb_membership *membership = &answer->reply.membership;
    pool->serial = atomic_fetch_add(&handles, 1) + 1;
    pool->recent = pool->serial % SB_RECENT_POOLS;
    sb_recents[pool->recent] = (struct sb_recent){0}; /* it was another handle's */
    pool->slots = handle->bag.segment->slots;
    pool->grant_step = sb_word_grant_step(membership->member);
    pool->stride = membership->stride;
    pool->size = membership->size;
    pool->buffer_mask = handle->traits->has_buffers ? UINTPTR_MAX : 0;
    pool->member = membership->member;
    pool->incarnation = membership->incarnation;
    if (handle->data_map_count)
        pool->data = (uintptr_t)handle->data_maps[handle->data_map_count - 1].address;
    sb_deadline_join(pool);
    sb_bias_join(pool);
    /* Release (J): publishes the fields above. Pairs with the acquire in sb_ensure_joined(). */
    atomic_store_explicit(&pool->key, membership->pool_id ^ membership->member,
                          memory_order_release);
}

static int join(struct slotbag *pool, const struct sb_call *call, struct sb_control_reply *reply)
{
    struct sb_handle *handle = sb_handle_of(pool);
    struct sb_answer answer;
    int rc = sb_call(call, &answer, &sb_last_error);
    if (rc < 0)
        return rc;
    SB_NO_CANCEL;
    *reply = answer.reply;
    sb_connections_drop(handle); /* a parent's, which this child may have closed or reused */
    pool->lock_page = answer.lock_page;
    keep_guard(handle, &answer.fds[SB_FD_GUARD]);
    if (!handle->bag.segment) {
        handle->lock_fd = sb_take_fd(&answer.fds[SB_FD_LOCK]);
        rc = map_pool(handle, &answer);
        if (rc == 0 && handle->lock_fd >= 0 && sb_is_in_cluster(&handle->bag))
            handle->segment_fd = sb_take_fd(&answer.fds[SB_FD_SEGMENT]);
    }
    if (rc == 0)
        become_member(pool, &answer);
    if (rc == 0 && call->data_fd)
        *call->data_fd = sb_take_fd(&answer.fds[SB_FD_DATA]);
    sb_close_fds(answer.fds);
    return rc;
}

/* A temporary pool may have had its last member since this process created it. */
static int join_first(struct slotbag *pool, const struct sb_call *call,
                      struct sb_control_reply *reply)
{
    struct sb_creation *creation = call->request.pool_id ? NULL : sb_creation_take(call);
    int rc = join(pool, call, reply);
    if (rc == -ENOENT && creation) {
        struct sb_call creating = *call;
        creating.settings = &creation->settings;
        rc = join(pool, &creating, reply);
    }
    sb_creation_free(creation);
    return rc;
}

int sb_open(const struct sb_call *call, uint64_t flags, struct slotbag **pool,
            struct sb_control_reply *reply)
{
    struct slotbag *opened = allocate();
    if (!opened)
        return sb_fail_errno(&sb_last_error, "cannot open pool '%s'", call->request.name);
    *sb_handle_of(opened) = (struct sb_handle){.pool = opened,
                                               .run_dir = call->run_dir,
                                               .join = call->request,
                                               .flags = flags,
                                               .lock_fd = -1,
                                               .segment_fd = -1,
                                               .guard_fd = -1};
    int rc = join_first(opened, call, reply);
    if (rc < 0)
        sb_free_handle(opened);
    else
        *pool = opened;
    return rc;
}

int sb_ensure_joined(struct slotbag *pool, int timeout_ms)
{
    if (atomic_load_explicit(&pool->key, memory_order_acquire)) /* (J) */
        return 0;
    struct sb_handle *handle = sb_handle_of(pool);
    if (atomic_load(&sb_header(&handle->bag)->closed))
        return sb_fail(&sb_last_error, -ESHUTDOWN, "pool '%s' was destroyed", handle->join.name);
    struct sb_call call = {.run_dir = handle->run_dir, .request = handle->join};
    call.timeout_ms = timeout_ms > LEAST_JOIN_TIMEOUT_MS ? timeout_ms : LEAST_JOIN_TIMEOUT_MS;
    int rc = 0;
    do {
        pthread_mutex_lock(&pool->mutex);
        rc = pool->key ? 0 : join(pool, &call, &(struct sb_control_reply){0});
        pthread_mutex_unlock(&pool->mutex);
        pthread_testcancel();
    } while (rc == -ETIMEDOUT && timeout_ms < 0);
    return rc;
}

static int map_more_data(struct slotbag *pool, uint32_t index)
{
    struct sb_handle *handle = sb_handle_of(pool);
    struct sb_mapping *last = &handle->data_maps[handle->data_map_count - 1];
    size_t needed = ((size_t)index + 1) * pool->stride;
    if (needed <= last->length)
        return 0;
    size_t length = needed > 2 * last->length ? needed : 2 * last->length;
    /* An old size of 0 makes a second mapping of the same file, which needs no descriptor. */
    void *data = mremap(last->address, 0, length, MREMAP_MAYMOVE);
    if (data == MAP_FAILED)
        return sb_fail_errno(&sb_last_error, "cannot map the new slots of '%s'", handle->join.name);
    last[1] = (struct sb_mapping){data, length};
    handle->data_map_count++;
    /* Relaxed: the limit publishes it, and either mapping serves the slots below the old limit. */
    atomic_store_explicit(&pool->data, (uintptr_t)data, memory_order_relaxed);
    return 0;
}

int sb_cover_slot(struct slotbag *pool, uint32_t index)
{
    if (index < atomic_load(&pool->fast_limit))
        return 0;
    int rc = 0;
    if (has_data(sb_handle_of(pool))) {
        pthread_mutex_lock(&pool->mutex);
        rc = map_more_data(pool, index);
        pthread_mutex_unlock(&pool->mutex);
    }
    if (rc < 0)
        return rc;
    sb_raise(&pool->fast_limit, index + 1); /* (L): pairs with the fast paths' acquire */
    sb_fork_guard_lock();
    if (!pool->keeps_deadline)
        sb_raise(&pool->unchecked_limit, index + 1); /* (L) too */
    sb_fork_guard_unlock();
    return 0;
}
