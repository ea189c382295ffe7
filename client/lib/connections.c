#include "client/lib/connections.h"

#include <fcntl.h>
#include <signal.h>

#include "client/lib/fork_guard.h"
#include "shm/connection_user.h"

#define LEAST_FETCH_MS 100
#define FETCH_WITHOUT_WAITING_MS 1000

struct sb_copy {
    int fd;
    uint32_t index;
    uint32_t serial;
    ino_t inode;
    uint64_t lease; /* the word of the lease that is using the number, or 0 */
    pid_t thread;   /* whose slotbag_local lease that is, or 0 */
    LIST_ENTRY(sb_copy) link;
};

/*
 * The fork guard is the lock of the copies, so that a child inherits them whole. A second lock
 * would deadlock with a thread's exit, which returns its lease under the guard.
 */
static void drop(struct sb_handle *handle, struct sb_copy *copy)
{
    if (handle->current_copies[copy->index] == copy)
        handle->current_copies[copy->index] = NULL;
    LIST_REMOVE(copy, link);
    if (sb_socket_inode(copy->fd) == copy->inode)
        close(copy->fd);
    free(copy);
}

static bool has_ended(const struct sb_handle *handle, const struct sb_copy *copy)
{
    return atomic_load(&sb_slot_at(&handle->bag, copy->index)->serial) != copy->serial;
}

/*
 * For a connection whose daemon died with it open. Only our half: a daemon that does have it is
 * waiting to read the server's close, and would take SHUT_RD for that.
 */
static void hang_up(const struct sb_copy *copy)
{
    if (sb_socket_inode(copy->fd) == copy->inode)
        shutdown(copy->fd, SHUT_WR);
}

static bool has_vanished(pid_t thread)
{
    return thread && tgkill(getpid(), thread, 0) < 0 && errno == ESRCH;
}

/*
 * A revoked lease keeps its number until it is returned, or its holder would write into whatever
 * got that number next. A thread that has vanished with its own lease will do neither.
 */
static void drop_ended(struct slotbag *pool)
{
    struct sb_handle *handle = sb_handle_of(pool);
    uint32_t closures = atomic_load(&sb_header(&handle->bag)->closures);
    if (closures == pool->closures_seen)
        return;
    pool->closures_seen = closures;
    for (struct sb_copy *copy = LIST_FIRST(&handle->copies), *next = NULL; copy; copy = next) {
        next = LIST_NEXT(copy, link);
        if (has_ended(handle, copy) && (!copy->lease || has_vanished(copy->thread))) {
            sb_connection_user_clear(sb_slot_at(&handle->bag, copy->index), copy->lease);
            hang_up(copy);
            drop(handle, copy);
        }
    }
}

void sb_connections_drop_ended(struct slotbag *pool)
{
    if (!sb_handle_of(pool)->traits->has_connections)
        return;
    sb_fork_guard_lock();
    drop_ended(pool);
    sb_fork_guard_unlock();
}

static int add_copy(struct sb_handle *handle, struct sb_grant grant, uint32_t serial, int *fd)
{
    if (!handle->current_copies)
        handle->current_copies = calloc(SB_MAX_CONNECTIONS, sizeof(struct sb_copy *));
    ino_t inode = sb_socket_inode(*fd);
    struct sb_copy *copy = handle->current_copies && inode ? malloc(sizeof(*copy)) : NULL;
    if (!copy)
        return sb_fail_errno(&sb_last_error, "cannot keep a connection of '%s'", handle->join.name);
    *copy = (struct sb_copy){.fd = sb_take_fd(fd),
                             .index = grant.index,
                             .serial = serial,
                             .inode = inode,
                             .lease = grant.word};
    LIST_INSERT_HEAD(&handle->copies, copy, link);
    handle->current_copies[grant.index] = copy;
    return copy->fd;
}

static int fetch(struct slotbag *pool, struct sb_grant grant, uint32_t serial, int timeout_ms)
{
    struct sb_handle *handle = sb_handle_of(pool);
    struct sb_call call = sb_member_call(pool, SB_OP_FETCH);
    call.request.index = grant.index;
    if (timeout_ms >= 0)
        call.timeout_ms = timeout_ms == 0               ? FETCH_WITHOUT_WAITING_MS
                          : timeout_ms < LEAST_FETCH_MS ? LEAST_FETCH_MS
                                                        : timeout_ms;
    struct sb_answer answer;
    struct sb_error error;
    int rc = sb_call(&call, &answer, &error);
    /* One who waits without limit gives this connection up, and waits in line for a daemon. */
    if (rc == -ESTALE || (rc == -ETIMEDOUT && timeout_ms < 0))
        return -EAGAIN;
    if (rc < 0)
        return sb_fail(&sb_last_error, rc, "pool '%s': cannot get a connection: %s",
                       handle->join.name, error.text);
    sb_fork_guard_lock();
    rc = add_copy(handle, grant, serial, &answer.fds[0]);
    sb_fork_guard_unlock();
    sb_close_fds(answer.fds);
    return rc;
}

/* O_NONBLOCK and the timeouts belong to the connection, so the last holder's would carry over. */
static bool make_fit(int fd)
{
    static const struct timeval no_timeout;
    char unread = 0;
    return recv(fd, &unread, 1, MSG_PEEK | MSG_DONTWAIT) < 0 && errno == EAGAIN &&
           fcntl(fd, F_SETFL, 0) == 0 &&
           setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &no_timeout, sizeof(no_timeout)) == 0 &&
           setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &no_timeout, sizeof(no_timeout)) == 0;
}

int sb_connection_take(struct slotbag *pool, struct sb_grant grant, int timeout_ms)
{
    struct sb_handle *handle = sb_handle_of(pool);
    uint32_t serial = atomic_load(&sb_slot_at(&handle->bag, grant.index)->serial);
    if (grant.index >= SB_MAX_CONNECTIONS)
        return -EAGAIN;
    sb_connection_user_set(sb_slot_at(&handle->bag, grant.index), grant.word, pool->member,
                           pool->incarnation);
    SB_NO_CANCEL;
    sb_fork_guard_lock();
    drop_ended(pool);
    struct sb_copy *copy = handle->current_copies ? handle->current_copies[grant.index] : NULL;
    if (copy && copy->serial == serial && sb_socket_inode(copy->fd) != copy->inode) {
        drop(handle, copy);
        copy = NULL;
    }
    int fd = copy && copy->serial == serial ? copy->fd : -1;
    if (fd >= 0)
        copy->lease = grant.word;
    sb_fork_guard_unlock();
    if (fd < 0)
        fd = fetch(pool, grant, serial, timeout_ms);
    if (fd >= 0 && !make_fit(fd))
        fd = -EAGAIN;
    return fd;
}

static struct sb_copy *find_lent(struct sb_handle *handle, uint32_t index, uint64_t granted)
{
    struct sb_copy *copy =
        handle->current_copies && index < SB_MAX_CONNECTIONS ? handle->current_copies[index] : NULL;
    if (copy && copy->lease == granted)
        return copy;
    LIST_FOREACH (copy, &handle->copies, link)
        if (copy->index == index && copy->lease == granted)
            break;
    return copy;
}

void sb_connection_bind(struct sb_handle *handle, uint32_t index, uint64_t granted)
{
    sb_fork_guard_lock();
    struct sb_copy *copy = find_lent(handle, index, granted);
    if (copy)
        copy->thread = gettid();
    sb_fork_guard_unlock();
}

void sb_connection_put(struct slotbag *pool, uint32_t index, uint64_t granted, bool cut)
{
    struct sb_handle *handle = sb_handle_of(pool);
    SB_NO_CANCEL;
    sb_fork_guard_lock();
    sb_connection_user_clear(sb_slot_at(&handle->bag, index), granted);
    struct sb_copy *copy = find_lent(handle, index, granted);
    if (copy) {
        copy->lease = 0;
        copy->thread = 0;
        if (cut && atomic_load(&sb_slot_at(&handle->bag, index)->uses) == SB_LAST_USE)
            hang_up(copy);
        if (cut || has_ended(handle, copy))
            drop(handle, copy);
    }
    drop_ended(pool);
    sb_fork_guard_unlock();
}

void sb_connections_drop(struct sb_handle *handle)
{
    SB_NO_CANCEL;
    sb_fork_guard_lock();
    for (struct sb_copy *copy = NULL; (copy = LIST_FIRST(&handle->copies)); drop(handle, copy))
        if (has_ended(handle, copy))
            hang_up(copy);
    sb_fork_guard_unlock();
}
