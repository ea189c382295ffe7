#include "client/lib/guard.h"

#include "client/lib/fork_guard.h"
#include "common/cleanup.h"

struct sb_guard {
    int fd;
    ino_t inode;
    unsigned handles;
    LIST_ENTRY(sb_guard) link;
};

static LIST_HEAD(, sb_guard) guards; /* under the fork guard */

void sb_guard_drop(struct sb_handle *handle)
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

void sb_guard_keep(struct sb_handle *handle, int *fd)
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
        sb_guard_drop(handle);
        handle->guard = guard;
        handle->guard_fd = guard->fd;
    }
    sb_fork_guard_unlock();
}
