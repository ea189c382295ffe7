#include "daemon/access.h"

#include <grp.h>
#include <pwd.h>
#include <sys/socket.h>

#include "shm/cleanup.h"
#include "shm/quantity.h"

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

bool peer_may(const struct peer *peer, const struct pool *pool, unsigned wanted)
{
    if (peer_owns_daemon(peer))
        return true;
    uint64_t mode = pool->settings.number[SB_SET_MODE];
    if (peer->uid == pool->record.uid)
        mode >>= 6;
    else if (is_in_group(peer, pool->record.gid))
        mode >>= 3;
    return (mode & wanted) == wanted;
}

static bool read_id(const char *text, uint32_t *id)
{
    uint64_t number = 0;
    if (sb_parse_quantity(text, SB_PLAIN_NUMBER, &number) < 0 || number >= UINT32_MAX)
        return false;
    *id = (uint32_t)number;
    return true;
}

int access_resolve(const struct sb_settings *settings, struct record *record,
                   struct sb_error *error)
{
    const char *user = settings->text[SB_SET_USER];
    const char *group = settings->text[SB_SET_GROUP];
    record->uid = geteuid();
    record->gid = getegid();
    if (user && !read_id(user, &record->uid)) {
        const struct passwd *found = getpwnam(user);
        if (!found)
            return sb_fail(error, -EINVAL, "user: there is no user '%.64s'", user);
        record->uid = found->pw_uid;
    }
    if (group && !read_id(group, &record->gid)) {
        const struct group *found = getgrnam(group);
        if (!found)
            return sb_fail(error, -EINVAL, "group: there is no group '%.64s'", group);
        record->gid = found->gr_gid;
    }
    if (home.place.kind == SB_USER_PLACE &&
        (record->uid != geteuid() || settings->number[SB_SET_MODE] & 077))
        return sb_fail(error, -EINVAL,
                       "mode: nobody else can reach your own daemon; share a pool through the "
                       "system's, or through " SB_DIR_VARIABLE);
    return 0;
}
