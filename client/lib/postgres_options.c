/* How a member's libpq reaches the login socket; see common/login_socket.h. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "client/lib/connections.h"
#include "client/lib/fork_guard.h"
#include "common/login_socket.h"

#define HOST_SIZE (sizeof(((struct sockaddr_un *)0)->sun_path) - sizeof(SB_LOGIN_SOCKET_FILE))

/* The PG* variables are meant for the real server. A libpq refuses options that it lacks. */
static const struct {
    int since_version;
    const char *text;
} overrides[] = {
    {0, " hostaddr='' user=slotbag dbname=slotbag password=none requirepeer='' connect_timeout=10"
        " sslmode=disable sslrootcert=none target_session_attrs=any"},
    {120000, " gssencmode=disable"},
    {130000, " channel_binding=disable"},
    {160000, " require_auth=none sslcertmode=disable"},
    {170000, " sslnegotiation=postgres"},
    {180000, " min_protocol_version=3.0 max_protocol_version=3.0"},
};

struct open_run_dir {
    int fd;
    SLIST_ENTRY(open_run_dir) link;
};

/* Under the fork guard. They stay open, since a driver sends its cancel requests to the same host.
 */
static SLIST_HEAD(, open_run_dir) open_run_dirs;

static bool is_same_file(int fd, int other)
{
    struct stat a;
    struct stat b;
    return fstat(fd, &a) == 0 && fstat(other, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static int keep_open(const struct sb_run_dir *run_dir)
{
    SB_NO_CANCEL;
    SB_AUTO_CLOSE int fd = sb_run_dir_open(run_dir, &sb_last_error);
    if (fd < 0)
        return fd;
    sb_fork_guard_lock();
    struct open_run_dir *kept = NULL;
    SLIST_FOREACH(kept, &open_run_dirs, link)
    if (kept->fd == fd || is_same_file(kept->fd, fd))
        break;
    if (!kept && (kept = malloc(sizeof(*kept)))) {
        kept->fd = fd;
        SLIST_INSERT_HEAD(&open_run_dirs, kept, link);
    }
    sb_fork_guard_unlock();
    if (!kept)
        return sb_fail(&sb_last_error, -ENOMEM, "no memory to keep %s open", run_dir->path);
    return kept->fd == fd ? sb_take_fd(&fd) : kept->fd;
}

/* A path that is too long for a socket, or that libpq would split or unquote, goes by descriptor.
 */
static int name_host(const struct sb_run_dir *run_dir, char host[HOST_SIZE])
{
    if (!strpbrk(run_dir->path, ",'\\") &&
        snprintf(host, HOST_SIZE, "%s", run_dir->path) < (int)HOST_SIZE)
        return 0;
    int fd = keep_open(run_dir);
    snprintf(host, HOST_SIZE, "/proc/thread-self/fd/%d", fd);
    return fd < 0 ? fd : 0;
}

SB_EXPORT int slotbag_postgres_options(struct slotbag *pool, const struct slotbag_lease *lease,
                                       int libpq_version, char *options, size_t size)
{
    char host[HOST_SIZE];
    int rc = sb_connection_session(pool, lease, &(struct sb_session *){NULL});
    if (rc == 0)
        rc = name_host(&sb_handle_of(pool)->run_dir, host);
    if (rc < 0)
        return rc;
    char text[SLOTBAG_POSTGRES_OPTIONS_SIZE];
    snprintf(text, sizeof(text), "host='%s' port=" SB_LOGIN_SOCKET_PORT " options='%s %u %u'", host,
             sb_handle_of(pool)->join.name, lease->index, lease->serial);
    for (size_t i = 0; i < SB_LENGTH(overrides); i++)
        if (libpq_version >= overrides[i].since_version)
            strncat(text, overrides[i].text, sizeof(text) - strlen(text) - 1);
    if (!options || strlen(text) >= size)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_postgres_options: it needs %zu bytes",
                       strlen(text) + 1);
    memcpy(options, text, strlen(text) + 1);
    return 0;
}
