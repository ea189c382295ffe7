#include "daemon/api/answer.h"

#include <linux/sockios.h>
#include <string.h>
#include <sys/ioctl.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"

#define SHARE_OF_ONE_CLIENT 8 /* it may fill an eighth of the table */
#define CHECK_AGAIN_NS (50 * SB_MS)

static struct peer unread[MAX_CONNECTIONS];

static void forget_what_was_read(struct timer *timer)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < connection_counts.unread; i++) {
        int queued = 0;
        if (ioctl(unread[i].socket, SIOCOUTQ, &queued) == 0 && queued > 0)
            unread[kept++] = unread[i];
        else
            close(unread[i].socket);
    }
    connection_counts.unread = kept;
    if (kept)
        timer_start(timer, SB_SECOND);
}

static struct timer checking = {.on_time = forget_what_was_read};

/* The owner's processes count apart, since they are most of a user's daemon's clients. */
static bool is_same_client(const struct peer *a, const struct peer *b)
{
    return a->uid == b->uid && (!peer_owns_daemon(a) || a->pid == b->pid);
}

bool answers_are_unread(const struct peer *peer)
{
    forget_what_was_read(&checking);
    uint32_t own = 0;
    for (uint32_t i = 0; i < connection_counts.unread; i++)
        own += is_same_client(&unread[i], peer);
    return own > descriptors_connection_limit() / SHARE_OF_ONE_CLIENT ||
           (connection_counts.unread == descriptors_connection_limit() && !peer_owns_daemon(peer));
}

void answer_send(const struct peer *peer, struct sb_control_reply *reply, const int fds[SB_MAX_FDS])
{
    reply->protocol = SB_PROTOCOL;
    int rc = sb_send_reply(peer->socket, reply, fds);
    if (rc == -ETOOMANYREFS) {
        reply->status = sb_fail(&reply->message, -EMFILE,
                                "the daemon's user has too many descriptors in flight on sockets");
        log_seldom("cannot answer pid %d: %s", peer->pid, reply->message.text);
        sb_send_reply(peer->socket, reply, NULL);
    }
    if (rc < 0 || !fds || connection_counts.unread == descriptors_connection_limit()) {
        close(peer->socket);
        return;
    }
    unread[connection_counts.unread++] = *peer;
    timer_start(&checking, CHECK_AGAIN_NS);
}
