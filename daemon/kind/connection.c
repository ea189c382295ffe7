/*
 * Connections. The daemon keeps a descriptor of each, because only shutdown() ends a connection
 * of which members have copies.
 */
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/kind/connection_close.h"
#include "daemon/kind/handshake.h"
#include "daemon/os/dial.h"
#include "daemon/pool/lifecycle.h"
#include "daemon/pool/member.h"
#include "daemon/store/slot_journal.h"

#define ACCEPT_POLLS 100 /* a millisecond apart */

struct connection_chore {
    struct lifecycle *life;
    uint32_t index;
    const char *name; /* of the exchange, for errors */
    struct password_request password;
    struct dial dial;
    struct script script;
    struct watcher socket; /* the asset's */
    struct timer timeout;
    int64_t deadline_ns;
    unsigned accept_polls;
};

static int64_t timeout_of(const struct lifecycle *life)
{
    return (int64_t)life->pool->settings.number[SB_SET_CONNECT_TIMEOUT];
}

static void free_chore(struct connection_chore *chore)
{
    chore->life->assets[chore->index].chore = NULL;
    loop_unwatch(&chore->socket);
    timer_stop(&chore->timeout);
    password_cancel(&chore->password);
    dial_cancel(&chore->dial);
    explicit_bzero(&chore->script, sizeof(chore->script));
    free(chore);
}

static void end(struct connection_chore *chore, const struct sb_error *failure)
{
    struct lifecycle *life = chore->life;
    uint32_t index = chore->index;
    if (failure)
        lifecycle_explain(life, failure);
    free_chore(chore);
    lifecycle_chore_done(life, index, !failure);
}

/* It is read afresh each time, so that it can be changed. */
static int read_password(struct connection_chore *chore, struct sb_error *error)
{
    return password_read(&chore->password, chore->life->pool->settings.text[SB_SET_PASSWORD_FILE],
                         timeout_of(chore->life), error);
}

static struct connection_chore *take_password(struct password_request *request,
                                              const char *password)
{
    struct connection_chore *chore = CONTAINER_OF(request, struct connection_chore, password);
    snprintf(chore->script.password, PASSWORD_SIZE, "%s", password ? password : "");
    return chore;
}

static void end_with_quote(struct connection_chore *chore)
{
    char quote[128];
    script_quote(&chore->life->pool->settings, &chore->script, quote, sizeof(quote));
    struct sb_error failure;
    sb_fail(&failure, 0, "the %s got the wrong reply: %s", chore->name, quote);
    end(chore, &failure);
}

static void on_password_for_quote(struct password_request *request, const char *password,
                                  const struct sb_error *failure)
{
    (void)failure;
    end_with_quote(take_password(request, password));
}

/* A ping sends no password, but may hear a late echo of the handshake's. */
static void on_wrong_reply(struct connection_chore *chore)
{
    loop_unwatch(&chore->socket);
    timer_stop(&chore->timeout);
    chore->password.on_done = on_password_for_quote;
    struct sb_error ignored;
    if (*chore->script.password || !chore->life->pool->settings.text[SB_SET_PASSWORD_FILE] ||
        read_password(chore, &ignored) < 0)
        end_with_quote(chore);
}

static void on_reply(struct watcher *socket)
{
    struct connection_chore *chore = CONTAINER_OF(socket, struct connection_chore, socket);
    struct sb_bytes *heard = &chore->script.heard;
    ssize_t got = recv(socket->fd, heard->data + heard->length, sizeof(heard->data) - heard->length,
                       MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN)
        return;
    const char *broke = got < 0 ? strerrordesc_np(errno) : "the server closed the connection";
    heard->length += got > 0 ? (size_t)got : 0;
    enum verdict_on_reply verdict = script_judge(&chore->script);
    if (got > 0 && verdict == REPLY_INCOMPLETE)
        return;
    if (verdict == REPLY_WRONG) {
        on_wrong_reply(chore);
        return;
    }
    struct sb_error failure;
    sb_fail(&failure, 0, "the %s failed: %s", chore->name, broke);
    end(chore, verdict == REPLY_RIGHT ? NULL : &failure);
}

static void on_no_reply(struct timer *timer)
{
    struct connection_chore *chore = CONTAINER_OF(timer, struct connection_chore, timeout);
    struct sb_error failure;
    sb_fail(&failure, 0, "the %s timed out: the server did not answer within %s", chore->name,
            sb_time_text(timeout_of(chore->life)).text);
    end(chore, &failure);
}

/* A script is far smaller than a socket's buffer, so one that does not go at once never will. */
static int converse(struct connection_chore *chore, struct sb_error *error)
{
    const struct sb_bytes *words = &chore->script.send;
    chore->socket =
        (struct watcher){.fd = chore->life->assets[chore->index].connection, .on_ready = on_reply};
    chore->timeout.on_time = on_no_reply;
    errno = EAGAIN;
    if (words->length && send(chore->socket.fd, words->data, words->length,
                              MSG_DONTWAIT | MSG_NOSIGNAL) != (ssize_t)words->length)
        return sb_fail_errno(error, "the %s could not be sent", chore->name);
    timer_start(&chore->timeout, chore->deadline_ns - sb_now_ns());
    return loop_watch(&chore->socket) < 0 ? sb_fail(error, -ENOMEM, "the daemon is out of memory")
                                          : 0;
}

/* From the clock at first, so that no member takes a new daemon's connection for one that it has.
 */
static uint32_t next_serial(void)
{
    static uint32_t last;
    if (!last)
        last = (uint32_t)(sb_now_ns() / SB_US);
    return ++last ? last : ++last;
}

/* The server's end of a Unix socket has no inode to record until the server has accepted it. */
static void record_and_greet(struct timer *timer)
{
    struct connection_chore *chore = CONTAINER_OF(timer, struct connection_chore, timeout);
    struct connection_id id = connection_id_of(chore->life->assets[chore->index].connection);
    struct sb_error error;
    int rc = connection_record(chore->life, chore->index, &id, &error);
    if (rc == 0 && id.inode && !id.peer_inode && chore->accept_polls++ < ACCEPT_POLLS &&
        chore->deadline_ns - sb_now_ns() > timeout_of(chore->life) / 2) {
        timer_start(timer, SB_MS);
        return;
    }
    if (rc == 0 && chore->script.expect.length && (rc = converse(chore, &error)) == 0)
        return;
    end(chore, rc < 0 ? &error : NULL);
}

static void on_dialled(struct dial *dial, int socket, const struct sb_error *failure)
{
    struct connection_chore *chore = CONTAINER_OF(dial, struct connection_chore, dial);
    struct lifecycle *life = chore->life;
    if (socket < 0) {
        end(chore, failure);
        return;
    }
    life->assets[chore->index].connection = socket;
    if (pool_is_open(life->pool))
        atomic_store(&sb_slot_at(&life->pool->segment.bag, chore->index)->serial, next_serial());
    chore->timeout.on_time = record_and_greet;
    record_and_greet(&chore->timeout);
}

static bool is_broken(const struct lifecycle *life, uint32_t index)
{
    struct pollfd closed = {.fd = life->assets[index].connection, .events = POLLRDHUP};
    return poll(&closed, 1, 0) > 0;
}

static int begin_dialling(struct connection_chore *chore, struct sb_error *error)
{
    const struct sb_settings *settings = &chore->life->pool->settings;
    struct sb_endpoint endpoint;
    int rc = script_for_handshake(settings, &chore->script, error);
    if (rc == 0)
        rc = sb_parse_endpoint(settings->text[SB_SET_CONNECT], &endpoint, error);
    if (rc == 0)
        dial_start(&chore->dial, &endpoint, chore->deadline_ns - sb_now_ns());
    return rc;
}

static void on_password_for_login(struct password_request *request, const char *password,
                                  const struct sb_error *failure)
{
    struct connection_chore *chore = take_password(request, password);
    struct sb_error error;
    if (!password || begin_dialling(chore, &error) < 0)
        end(chore, password ? &error : failure);
}

static int begin(struct connection_chore *chore, enum stage stage, struct sb_error *error)
{
    const struct sb_settings *settings = &chore->life->pool->settings;
    if (stage == STAGE_CHECKING) {
        chore->name = "ping";
        int rc = script_for_ping(settings, &chore->script, error);
        return rc < 0 ? rc : converse(chore, error);
    }
    chore->name = "handshake";
    return settings->text[SB_SET_PASSWORD_FILE] ? read_password(chore, error)
                                                : begin_dialling(chore, error);
}

static enum chore_result start(struct lifecycle *life, uint32_t index, enum stage stage)
{
    if (stage == STAGE_DESTROYING)
        return connection_close(life, index);
    struct sb_error error = {"the daemon is out of memory"};
    struct connection_chore *chore = malloc(sizeof(*chore));
    if (!chore)
        return lifecycle_explain(life, &error);
    *chore = (struct connection_chore){.life = life,
                                       .index = index,
                                       .password.on_done = on_password_for_login,
                                       .dial = {.on_done = on_dialled, .socket.fd = -1},
                                       .socket.fd = -1,
                                       .deadline_ns = sb_now_ns() + timeout_of(life)};
    life->assets[index].chore = chore;
    if (begin(chore, stage, &error) == 0)
        return CHORE_STARTED;
    free_chore(chore);
    return lifecycle_explain(life, &error);
}

/*
 * An earlier daemon's connection lives on in the members' copies. We take one of those where we
 * may, so as to end it; where we may not, each member does when it next uses the pool.
 * Either way its slot stays out of use until the server has closed it.
 */
static void adopt(struct lifecycle *life, uint32_t index, uint64_t word)
{
    struct journal_entry entry = journal_read(life->journal, index);
    if (!entry.made && sb_word_state(word) == SB_PARKED)
        return;
    struct pool *pool = life->pool;
    for (uint32_t at = 0;
         entry.socket_inode && at < pool->member_room && life->assets[index].connection < 0; at++)
        if (pool->members[at])
            life->assets[index].connection =
                process_copy_socket(pool->members[at]->process.process, entry.socket_inode);
    if (pool_is_open(pool))
        atomic_store(&sb_slot_at(&pool->segment.bag, index)->uses, SB_LAST_USE);
    lifecycle_adopt_sound(life, index, word, 0);
    life->policy.things[index].doomed = true;
}

/* With the last slot, so that the server closes them all at the same time. */
static void let_go(struct lifecycle *life, uint32_t index)
{
    if (life->assets[index].chore && life->policy.things[index].stage == STAGE_DESTROYING)
        connection_close_cancel(life, index);
    else if (life->assets[index].chore)
        free_chore(life->assets[index].chore);
    if (index + 1 == life->policy.count)
        connections_close_idle(life);
}

const struct maker connection_maker = {.start = start,
                                       .adopt = adopt,
                                       .let_go = let_go,
                                       .is_broken = is_broken,
                                       .keeps_journal = true};
