#include "client/lib/connections.h"

#include <signal.h>
#include <sys/syscall.h>

#include "client/lib/fork_guard.h"
#include "client/lib/socket_modes.h"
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
    /* Every grant raises the generation, so these say whether anyone has had it since. */
    uint64_t granted_next; /* the generation after our last grant */
    uint64_t lent_next;   /* the same, unless that grant was put back and another had come before */
    uint64_t last_thread; /* that both borrowed and returned it, or 0 */
    uint64_t repeats;     /* borrows by the thread that had it last */
    bool same_holder;     /* of the lease */
    struct sb_session session;
    LIST_ENTRY(sb_copy) link;
    LIST_ENTRY(sb_copy) process_link;
};

static LIST_HEAD(, sb_copy) all_copies;

/* Never 0, and never used again in this process, as a thread's id or address may be. */
static uint64_t thread_number(void)
{
    static _Atomic uint64_t threads;
    static SB_THREAD_LOCAL uint64_t number;
    if (!number)
        number = atomic_fetch_add(&threads, 1) + 1;
    return number;
}

/*
 * The fork guard is the lock of the copies, so that a child inherits them whole. A second lock
 * would deadlock with a thread's exit, which returns its lease under the guard.
 */
static void drop(struct sb_handle *handle, struct sb_copy *copy)
{
    SB_NO_CANCEL;
    if (handle->current_copies[copy->index] == copy)
        handle->current_copies[copy->index] = NULL;
    LIST_REMOVE(copy, link);
    LIST_REMOVE(copy, process_link);
    if (sb_socket_inode(copy->fd) == copy->inode)
        close(copy->fd);
    free(copy->session.reset);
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
    return thread && syscall(SYS_tgkill, getpid(), thread, 0) < 0 && errno == ESRCH;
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

void sb_connections_cut(struct sb_handle *handle)
{
    sb_fork_guard_lock();
    const struct sb_copy *copy = NULL;
    LIST_FOREACH (copy, &handle->copies, link)
        hang_up(copy);
    sb_fork_guard_unlock();
}

static struct sb_copy *add_copy(struct sb_handle *handle, struct sb_grant grant, uint32_t serial,
                                int *fd)
{
    if (!handle->current_copies)
        handle->current_copies = calloc(SB_MAX_CONNECTIONS, sizeof(struct sb_copy *));
    ino_t inode = sb_socket_inode(*fd);
    struct sb_copy *copy = handle->current_copies && inode ? malloc(sizeof(*copy)) : NULL;
    if (!copy)
        return NULL;
    *copy = (struct sb_copy){.fd = sb_take_fd(fd),
                             .index = grant.index,
                             .serial = serial,
                             .inode = inode,
                             .lease = grant.word};
    /* If the program closed another copy, a repeat borrow would take this one for it. */
    const struct sb_copy *other = NULL;
    LIST_FOREACH (other, &all_copies, process_link)
        if (other->fd == copy->fd)
            sb_inspect_always();
    LIST_INSERT_HEAD(&all_copies, copy, process_link);
    LIST_INSERT_HEAD(&handle->copies, copy, link);
    handle->current_copies[grant.index] = copy;
    return copy;
}

static int fetch(struct slotbag *pool, struct sb_grant grant, uint32_t serial, int timeout_ms,
                 struct sb_copy **copy)
{
    SB_NO_CANCEL;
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
    *copy = add_copy(handle, grant, serial, &answer.fds[0]);
    if (!*copy)
        rc = sb_fail_errno(&sb_last_error, "cannot keep a connection of '%s'", handle->join.name);
    sb_fork_guard_unlock();
    sb_close_fds(answer.fds);
    return rc;
}

/* No unread bytes, and no close. Not libc's recv(), which is a cancellation point. */
static bool is_quiet(int fd)
{
    char unread = 0;
    return syscall(SYS_recvfrom, fd, &unread, 1, MSG_PEEK | MSG_DONTWAIT, NULL, NULL) < 0 &&
           errno == EAGAIN;
}

/* -EAGAIN if the connection is unfit, and -EBADF if the descriptor is no longer ours. */
static int make_fit(const struct sb_handle *handle, struct sb_copy *copy, uint64_t generation)
{
    bool is_repeat = copy->granted_next == generation && copy->last_thread == thread_number() &&
                     !(handle->flags & SLOTBAG_RESET_MODES);
    if (is_repeat && !sb_inspection_is_due(&copy->repeats) && is_quiet(copy->fd))
        return 0;
    if (sb_socket_inode(copy->fd) != copy->inode)
        return -EBADF;
    bool nonblocking = handle->flags & SLOTBAG_NONBLOCKING;
    return is_quiet(copy->fd) && (is_repeat ? sb_modes_inspect(copy->fd, nonblocking)
                                            : sb_modes_set(copy->fd, nonblocking))
               ? 0
               : -EAGAIN;
}

/* Until it is put, no other thread drops the copy or uses its history. NULL if we have none. */
static struct sb_copy *reserve_copy(struct slotbag *pool, struct sb_grant grant, uint32_t serial)
{
    struct sb_handle *handle = sb_handle_of(pool);
    sb_fork_guard_lock();
    drop_ended(pool);
    struct sb_copy *copy = handle->current_copies ? handle->current_copies[grant.index] : NULL;
    if (copy && (copy->serial != serial || copy->lease))
        copy = NULL;
    if (copy)
        copy->lease = grant.word;
    sb_fork_guard_unlock();
    return copy;
}

/* For a copy whose descriptor the program has closed. */
static int fetch_again(struct slotbag *pool, struct sb_grant grant, int timeout_ms,
                       struct sb_copy **copy)
{
    uint32_t serial = (*copy)->serial;
    uint64_t lent_next = (*copy)->lent_next;
    bool is_ours = (*copy)->session.is_ours;
    sb_inspect_always();
    sb_fork_guard_lock();
    drop(sb_handle_of(pool), *copy);
    sb_fork_guard_unlock();
    int rc = fetch(pool, grant, serial, timeout_ms, copy);
    if (rc < 0)
        return rc;
    (*copy)->lent_next = lent_next;
    (*copy)->session.is_ours = is_ours;
    return make_fit(sb_handle_of(pool), *copy, sb_word_decode(grant.word).generation) ? -EAGAIN : 0;
}

int sb_connection_take(struct slotbag *pool, struct sb_grant grant, int timeout_ms,
                       struct sb_connection *connection)
{
    struct sb_handle *handle = sb_handle_of(pool);
    struct sb_slot *slot = sb_slot_at(&handle->bag, grant.index);
    uint32_t serial = atomic_load(&slot->serial);
    if (grant.index >= SB_MAX_CONNECTIONS)
        return -EAGAIN;
    sb_connection_user_set(slot, grant.word, pool->member, pool->incarnation);
    uint64_t generation = sb_word_decode(grant.word).generation;
    struct sb_copy *copy = reserve_copy(pool, grant, serial);
    int rc = copy ? 0 : fetch(pool, grant, serial, timeout_ms, &copy);
    if (rc < 0)
        return rc;
    rc = make_fit(handle, copy, generation);
    if (rc == -EBADF)
        rc = fetch_again(pool, grant, timeout_ms, &copy);
    if (rc < 0)
        return rc;
    bool is_fresh = grant.lease_flags & SB_FRESH;
    copy->same_holder = !is_fresh && copy->lent_next == generation;
    copy->session.is_ours = is_fresh || (copy->same_holder && copy->session.is_ours);
    copy->granted_next = copy->lent_next = generation + 1;
    copy->last_thread = thread_number();
    *connection = (struct sb_connection){copy->fd, serial, copy->same_holder};
    return 0;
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

int sb_connection_session(struct slotbag *pool, const struct slotbag_lease *lease,
                          struct sb_session **session)
{
    int rc = slotbag_check(pool, lease);
    if (rc < 0)
        return rc;
    struct sb_handle *handle = sb_handle_of(pool);
    sb_fork_guard_lock();
    struct sb_copy *copy = find_lent(handle, lease->index, lease->private_words[SB_LEASE_WORD]);
    sb_fork_guard_unlock();
    if (!copy)
        return sb_fail(&sb_last_error, -EINVAL, "pool '%s' is not a pool of connections",
                       handle->join.name);
    *session = &copy->session;
    return 0;
}

static void put_copy(struct sb_handle *handle, struct sb_copy *copy, bool cut)
{
    copy->lease = 0;
    copy->thread = 0;
    if (copy->last_thread != thread_number())
        copy->last_thread = 0;
    bool has_no_daemon =
        cut && atomic_load(&sb_slot_at(&handle->bag, copy->index)->uses) == SB_LAST_USE;
    if (has_no_daemon || (!cut && copy->session.is_out_of_step))
        hang_up(copy);
    if (cut || copy->session.is_out_of_step || has_ended(handle, copy))
        drop(handle, copy);
}

void sb_connection_put(struct slotbag *pool, uint32_t index, uint64_t granted, bool cut)
{
    struct sb_handle *handle = sb_handle_of(pool);
    sb_fork_guard_lock();
    sb_connection_user_clear(sb_slot_at(&handle->bag, index), granted);
    struct sb_copy *copy = find_lent(handle, index, granted);
    if (copy)
        put_copy(handle, copy, cut);
    drop_ended(pool);
    sb_fork_guard_unlock();
}

void sb_connection_put_back(struct slotbag *pool, struct sb_grant grant)
{
    sb_fork_guard_lock();
    struct sb_copy *copy = find_lent(sb_handle_of(pool), grant.index, grant.word);
    if (copy && !copy->same_holder)
        copy->lent_next = 0;
    sb_connection_put(pool, grant.index, grant.word, false);
    sb_fork_guard_unlock();
}

void sb_connections_drop(struct sb_handle *handle)
{
    sb_fork_guard_lock();
    for (struct sb_copy *copy = NULL; (copy = LIST_FIRST(&handle->copies)); drop(handle, copy))
        if (has_ended(handle, copy))
            hang_up(copy);
    sb_fork_guard_unlock();
}
