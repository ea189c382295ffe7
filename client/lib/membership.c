/* Joining a pool, mapping it, and leaving it. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "client/lib/connections.h"
#include "client/lib/guard.h"
#include "client/lib/revocable.h"
#include "common/cleanup.h"

#define KNOWN_FLAGS (SLOTBAG_INTERRUPTIBLE | SLOTBAG_IN_ORDER)
#define LEAST_JOIN_TIMEOUT_MS 1000 /* a child's borrow that does not wait must still join */

_Static_assert(sizeof(struct sb_handle) <= SB_BLOCK && sizeof(struct slotbag) <= SB_BLOCK,
               "each has one page");

static struct slotbag *allocate(void)
{
    size_t page = (size_t)getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return NULL;
    if (madvise(pages + page, page, MADV_WIPEONFORK) == 0)
        return (struct slotbag *)(pages + page);
    munmap(pages, 2 * page);
    return NULL;
}

static void release_memory(struct slotbag *pool)
{
    struct sb_handle *handle = sb_handle_of(pool);
    size_t page = (size_t)getpagesize();
    if (pool->lock_page)
        munmap(pool->lock_page, 1);
    sb_close(&handle->lock_fd);
    sb_guard_drop(handle);
    sb_connections_drop(handle);
    free(handle->current_copies);
    sb_values_drop_all(handle);
    for (uint32_t i = 0; i < handle->data_map_count; i++)
        munmap(handle->data_maps[i].address, handle->data_maps[i].length);
    if (handle->bag.queues)
        munmap(handle->bag.queues, handle->shape.data_offset);
    if (handle->bag.segment)
        munmap(handle->bag.segment, sb_segment_size(SB_MAX_SLOTS));
    munmap((char *)pool - page, 2 * page);
}

/* The words are mapped at their limit, past the file's end, so that growth never moves them. */
static int map_pool(struct sb_handle *handle, const struct sb_answer *answer)
{
    const struct sb_membership *membership = &answer->reply.membership;
    void *segment = mmap(NULL, sb_segment_size(SB_MAX_SLOTS), PROT_READ | PROT_WRITE, MAP_SHARED,
                         answer->fds[SB_FD_SEGMENT], 0);
    if (segment == MAP_FAILED)
        return sb_fail_errno(&sb_last_error, "cannot map pool '%s'", handle->join.name);
    handle->bag = (struct sb_bag){.segment = segment, .capacity = SB_MAX_SLOTS};
    handle->shape = *membership;
    handle->join.pool_id = membership->pool_id;
    if (!membership->stride)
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
    }
    size_t length = membership->stride * membership->slot_count;
    void *data = mmap(NULL, length, membership->size ? PROT_READ | PROT_WRITE : PROT_READ,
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
    pool->recent = atomic_fetch_add(&handles, 1) % SB_RECENT_POOLS;
    pool->slots = handle->bag.segment->slots;
    pool->grant_step = sb_word_grant_step(membership->member);
    pool->stride = membership->stride;
    pool->size = membership->size;
    pool->member = membership->member;
    pool->incarnation = membership->incarnation;
    if (handle->data_map_count)
        pool->data = (uintptr_t)handle->data_maps[handle->data_map_count - 1].address;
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
    int cancel_state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    *reply = answer.reply;
    sb_connections_drop(handle); /* a parent's, which this child may have closed or reused */
    pool->lock_page = answer.lock_page;
    sb_guard_keep(handle, &answer.fds[SB_FD_GUARD]);
    if (!handle->bag.segment) {
        handle->lock_fd = sb_take_fd(&answer.fds[SB_FD_LOCK]);
        rc = map_pool(handle, &answer);
    }
    if (rc == 0)
        become_member(pool, &answer);
    sb_close_fds(answer.fds);
    pthread_setcancelstate(cancel_state, NULL);
    return rc;
}

int sb_open(const struct sb_call *call, uint64_t flags, struct slotbag **pool,
            struct sb_control_reply *reply)
{
    struct slotbag *opened = allocate();
    if (!opened)
        return sb_fail_errno(&sb_last_error, "cannot open pool '%s'", call->request.name);
    *sb_handle_of(opened) = (struct sb_handle){.run_dir = call->run_dir,
                                               .join = call->request,
                                               .flags = flags,
                                               .lock_fd = -1,
                                               .guard_fd = -1};
    int rc = join(opened, call, reply);
    if (rc < 0)
        release_memory(opened);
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

struct sb_call sb_member_call(struct slotbag *pool, enum sb_op op)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    struct sb_call call = {.run_dir = handle->run_dir, .request = handle->join};
    call.request.op = (uint16_t)op;
    call.request.member = pool->member;
    call.request.incarnation = pool->incarnation;
    return call;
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
    if (pool->stride) {
        pthread_mutex_lock(&pool->mutex);
        rc = map_more_data(pool, index);
        pthread_mutex_unlock(&pool->mutex);
    }
    if (rc == 0)
        sb_raise(&pool->fast_limit, index + 1); /* (L): pairs with the fast paths' acquire */
    return rc;
}

static int read_options(const struct slotbag_opts *given, struct slotbag_opts *opts)
{
    *opts = (struct slotbag_opts){0};
    if (!given)
        return 0;
    if (given->size < sizeof(given->size) || given->size > SB_BLOCK)
        return sb_fail(&sb_last_error, -EINVAL, "opts->size must be sizeof(struct slotbag_opts)");
    memcpy(opts, given, given->size < sizeof(*opts) ? given->size : sizeof(*opts));
    for (size_t at = sizeof(*opts); at < given->size; at++)
        if (((const char *)given)[at])
            return sb_fail(&sb_last_error, -E2BIG, "opts has fields that this library lacks");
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
    struct sb_handle *handle = sb_handle_of(pool);
    const struct sb_bag *bag = &handle->bag;
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        uint64_t word = atomic_load(sb_word_at(bag, index));
        if (sb_word_is(word, SB_HELD, pool->member))
            sb_end_lease(pool, index, word & ~SB_SLOW_BITS, SB_END_DISCARDED);
    }
    atomic_fetch_or(&bag->segment->marks[pool->member], SB_MARK_LEFT);
    munmap(pool->lock_page, 1);
    pool->lock_page = NULL;
    struct sb_call leaving = sb_member_call(pool, SB_OP_NOTIFY);
    leaving.request.flags = SB_REQUEST_LEAVING;
    sb_notify(&leaving.run_dir, &leaving.request);
}

SB_EXPORT void slotbag_close(struct slotbag *pool)
{
    if (!pool)
        return;
    sb_locals_forget(sb_handle_of(pool));
    if (pool->key)
        leave(pool);
    release_memory(pool);
}
