#include "daemon/api/access.h"

#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "common/cleanup.h"
#include "common/pidfd.h"
#include "common/quantity.h"
#include "daemon/os/user_names.h"

#define LOOK_UP_BUFFER ((size_t)1024 * 1024) /* a group's entry lists all its users */

int peer_identify(int socket, struct peer *peer)
{
    struct ucred credentials;
    socklen_t size = sizeof(credentials);
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) < 0)
        return -errno;
    *peer = (struct peer){socket, credentials.pid, credentials.uid, credentials.gid};
    return 0;
}

bool peer_owns_daemon(const struct peer *peer)
{
    return peer->uid == geteuid() || peer->uid == 0;
}

static bool is_in_group(const struct peer *peer, gid_t gid)
{
    if (peer->gid == gid)
        return true;
    socklen_t size = 0;
    getsockopt(peer->socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &size); /* fails, giving the size */
    SB_AUTO_FREE gid_t *groups = size ? malloc(size) : NULL;
    if (!groups || getsockopt(peer->socket, SOL_SOCKET, SO_PEERGROUPS, groups, &size) < 0)
        return false;
    for (size_t i = 0; i < size / sizeof(gid_t); i++)
        if (groups[i] == gid)
            return true;
    return false;
}

bool peer_has_access(const struct peer *peer, uid_t owner, gid_t group, uint64_t mode,
                     unsigned wanted)
{
    if (peer_owns_daemon(peer))
        return true;
    if (peer->uid == owner)
        mode >>= 6;
    else if (is_in_group(peer, group))
        mode >>= 3;
    return (mode & wanted) == wanted;
}

bool peer_may(const struct peer *peer, const struct pool *pool, unsigned wanted)
{
    if (wanted == MAY_SEE && pool->state == POOL_AWAITING_HOLDERS)
        return false; /* it has been destroyed, and only its name is still taken */
    return peer_has_access(peer, pool->record.uid, pool->record.gid,
                           pool->settings.number[SB_SET_MODE], wanted);
}

int peer_await_name(const struct peer *peer, struct sb_error *error)
{
    return !*user_name(peer->uid).text && user_names_are_coming()
               ? sb_fail(error, SB_TRY_AGAIN, "the daemon is looking up your name")
               : 0;
}

bool peer_lacks_only_group(const struct peer *peer, const struct pool *pool)
{
    return pool->settings.text[SB_SET_GROUP] && peer->uid != pool->record.uid &&
           !is_in_group(peer, pool->record.gid) && !pool_is_destroyed(pool) &&
           (pool->settings.number[SB_SET_MODE] >> 3 & MAY_USE) == MAY_USE;
}

int peer_refuse(const struct peer *peer, const struct pool *pool, struct sb_error *error)
{
    if (!peer_lacks_only_group(peer, pool))
        return sb_fail(error, -EACCES,
                       "uid %u may not use pool '%s'; the pool's mode does not allow it", peer->uid,
                       pool->name);
    if (peer_await_name(peer, error) < 0)
        return SB_TRY_AGAIN;
    const char *group = pool->settings.text[SB_SET_GROUP];
    struct user_name name = user_name(peer->uid);
    return sb_fail(error, -EACCES,
                   "uid %u may not use pool '%s', which is for the group %.64s; join that group "
                   "(as root, `usermod -aG %.64s "
                   "%s`), and if you are in it already, log in again",
                   peer->uid, pool->name, group, group, *name.text ? name.text : "USER");
}

/* How many PID namespaces number the process, from that of /proc down; 0 if that is unknown. */
static size_t namespace_depth(int pidfd)
{
    char line[512];
    snprintf(line, sizeof(line), "/proc/self/fdinfo/%d", pidfd);
    FILE *facts = pidfd < 0 ? NULL : fopen(line, "re");
    if (!facts)
        return 0;
    size_t depth = 0;
    while (fgets(line, sizeof(line), facts))
        for (char *at = line + strlen("NSpid:");
             !strncmp(line, "NSpid:", strlen("NSpid:")) && strtol(at, &at, 10) > 0;)
            depth++;
    fclose(facts);
    return depth;
}

/* A peer that has a PID here is in our namespace or below it, so equal depth means ours. */
bool peer_shares_pid_namespace(const struct peer *peer)
{
    SB_AUTO_CLOSE int own = pidfd_open(getpid(), 0);
    SB_AUTO_CLOSE int theirs = process_open_peer(peer->socket, peer->pid);
    size_t depth = namespace_depth(theirs);
    return peer->pid > 0 && depth && depth == namespace_depth(own);
}

int peer_check_manager(const struct peer *peer, struct sb_error *error)
{
    if (!peer_owns_daemon(peer))
        return sb_fail(error, -EACCES,
                       "only the owner of the daemon in %s (uid %u)%s may do that%s",
                       store.run_dir.path, geteuid(), geteuid() ? " or root" : "",
                       store.run_dir.kind == SB_SYSTEM_RUN_DIR ? "; use sudo" : "");
    if (store.run_dir.kind == SB_SYSTEM_RUN_DIR && !peer_shares_pid_namespace(peer))
        return sb_fail(error, -EACCES,
                       "a process in another PID namespace may use the system's pools, but not "
                       "create or change them; do that on the host, or in the configuration file");
    return 0;
}

static bool read_id(const char *text, uint64_t *id)
{
    return sb_parse_quantity(text, SB_PLAIN_NUMBER, id) == 0 && *id < UINT32_MAX;
}

bool access_has_only_numbers(const struct sb_settings *settings)
{
    const char *user = settings->text[SB_SET_USER];
    const char *group = settings->text[SB_SET_GROUP];
    uint64_t id = 0;
    return (!user || read_id(user, &id)) && (!group || read_id(group, &id));
}

int access_look_up(struct sb_settings *settings, struct sb_error *error)
{
    const char *user = settings->text[SB_SET_USER];
    const char *group = settings->text[SB_SET_GROUP];
    SB_AUTO_FREE char *buffer = user || group ? malloc(LOOK_UP_BUFFER) : NULL;
    if (!buffer && (user || group))
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    if (user && !read_id(user, &settings->number[SB_SET_USER])) {
        struct passwd entry;
        struct passwd *found = NULL;
        if (getpwnam_r(user, &entry, buffer, LOOK_UP_BUFFER, &found) != 0 || !found)
            return sb_fail(error, -EINVAL, "user: there is no user '%.64s'", user);
        settings->number[SB_SET_USER] = found->pw_uid;
    }
    if (group && !read_id(group, &settings->number[SB_SET_GROUP])) {
        struct group entry;
        struct group *found = NULL;
        if (getgrnam_r(group, &entry, buffer, LOOK_UP_BUFFER, &found) != 0 || !found)
            return sb_fail(error, -EINVAL, "group: there is no group '%.64s'", group);
        settings->number[SB_SET_GROUP] = found->gr_gid;
    }
    return 0;
}
