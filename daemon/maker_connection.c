/*
 * Connections. The daemon keeps a descriptor of each, because only shutdown() ends a connection
 * of which members have copies.
 */
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "daemon/dial.h"
#include "daemon/ledger.h"
#include "daemon/lifecycle.h"
#include "daemon/member.h"
#include "daemon/script.h"
#include "shm/cleanup.h"
#include "shm/text.h"

#define FAREWELL_LOOK_NS (10 * SB_MS)

struct connection_chore {
    struct lifecycle *life;
    uint32_t index;
    const char *name; /* of the exchange, for errors */
    struct dial dial;
    struct script script;
    struct watcher socket; /* the asset's */
    struct timer timeout;
    int64_t deadline_ns;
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
    struct sb_error failure;
    if (verdict == REPLY_WRONG) {
        char quote[128];
        script_quote(&chore->life->pool->settings, &chore->script, quote, sizeof(quote));
        sb_fail(&failure, 0, "the %s got the wrong reply: %s", chore->name, quote);
    } else {
        sb_fail(&failure, 0, "the %s failed: %s", chore->name, broke);
    }
    end(chore, verdict == REPLY_RIGHT ? NULL : &failure);
}

static void on_no_reply(struct timer *timer)
{
    struct connection_chore *chore = CONTAINER_OF(timer, struct connection_chore, timeout);
    struct sb_error failure;
    sb_fail(&failure, 0, "the %s timed out: the server did not answer within %s", chore->name,
            sb_time_words(timeout_of(chore->life)).text);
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
    struct stat status = {0};
    fstat(socket, &status);
    struct sb_error error;
    int rc =
        ledger_write(life->ledger, chore->index,
                     &(struct ledger_entry){.made = true, .socket_inode = status.st_ino}, &error);
    if (rc == 0 && chore->script.expect.length && (rc = converse(chore, &error)) == 0)
        return;
    end(chore, rc < 0 ? &error : NULL);
}

static void hang_up(struct lifecycle *life, uint32_t index)
{
    struct sb_error ignored;
    shutdown(life->assets[index].connection, SHUT_RDWR);
    sb_close(&life->assets[index].connection);
    ledger_write(life->ledger, index, &(struct ledger_entry){0}, &ignored);
}

static bool is_broken(const struct lifecycle *life, uint32_t index)
{
    struct pollfd closed = {.fd = life->assets[index].connection, .events = POLLRDHUP};
    return poll(&closed, 1, 0) > 0;
}

static void end_farewell(struct connection_chore *chore)
{
    loop_unwatch(&chore->socket);
    hang_up(chore->life, chore->index);
    end(chore, NULL);
}

static void look_for_farewell(struct timer *timer)
{
    struct connection_chore *chore = CONTAINER_OF(timer, struct connection_chore, timeout);
    if (sb_now_ns() >= chore->deadline_ns || is_broken(chore->life, chore->index))
        end_farewell(chore);
    else
        timer_start(timer, FAREWELL_LOOK_NS);
}

/* A server that is blocked in writing to us would never get to read our close. */
static void on_last_words(struct watcher *socket)
{
    struct connection_chore *chore = CONTAINER_OF(socket, struct connection_chore, socket);
    static char discarded[64 * 1024];
    ssize_t got = recv(socket->fd, discarded, sizeof(discarded), MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno != EAGAIN))
        end_farewell(chore);
}

/* Its replacement waits until the server has closed this one, so the server never counts both. */
static bool say_farewell(struct connection_chore *chore)
{
    chore->socket = (struct watcher){.fd = chore->life->assets[chore->index].connection,
                                     .on_ready = on_last_words};
    chore->timeout.on_time = look_for_farewell;
    /* Reading beside a living holder would leave holes in its reply. */
    bool may_be_held =
        chore->life->policy.things[chore->index].fate == FATE_ABANDONED || chore->life->clearing;
    timer_start(&chore->timeout, may_be_held ? 0 : timeout_of(chore->life));
    return shutdown(chore->socket.fd, SHUT_WR) == 0 &&
           (may_be_held || loop_watch(&chore->socket) == 0);
}

static void tell_members_it_ended(struct lifecycle *life, uint32_t index)
{
    const struct sb_bag *bag = &life->pool->segment.bag;
    if (!pool_is_open(life->pool) || !atomic_exchange(&sb_slot_at(bag, index)->serial, 0))
        return;
    atomic_fetch_add(&sb_header(bag)->closures, 1); /* pairs with the load in drop_ended() */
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
    struct sb_endpoint endpoint;
    int rc = script_for_handshake(settings, &chore->script, error);
    if (rc == 0)
        rc = sb_parse_endpoint(settings->text[SB_SET_CONNECT], &endpoint, error);
    if (rc == 0)
        dial_start(&chore->dial, &endpoint, timeout_of(chore->life));
    return rc;
}

static enum chore_result start(struct lifecycle *life, uint32_t index, enum stage stage)
{
    struct sb_error error = {"the daemon is out of memory"};
    struct connection_chore *chore = malloc(sizeof(*chore));
    if (chore)
        *chore = (struct connection_chore){.life = life,
                                           .index = index,
                                           .dial = {.on_done = on_dialled, .socket.fd = -1},
                                           .socket.fd = -1,
                                           .deadline_ns = sb_now_ns() + timeout_of(life)};
    life->assets[index].chore = chore;
    if (stage == STAGE_DESTROYING)
        tell_members_it_ended(life, index);
    if (chore &&
        (stage == STAGE_DESTROYING ? say_farewell(chore) : begin(chore, stage, &error) == 0))
        return CHORE_STARTED;
    if (chore)
        free_chore(chore);
    if (stage != STAGE_DESTROYING)
        return lifecycle_explain(life, &error);
    hang_up(life, index);
    return CHORE_DONE;
}

/*
 * An earlier daemon's connection lives on in the members' copies. We take one of those where we
 * may, so as to end it; where we may not, each member does when it next uses the pool.
 */
static void adopt(struct lifecycle *life, uint32_t index, uint64_t word)
{
    struct ledger_entry entry = ledger_read(life->ledger, index);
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

/* Holders keep theirs. The idle are ended now, while there is a daemon that can. */
static void let_go(struct lifecycle *life, uint32_t index)
{
    if (life->assets[index].chore)
        free_chore(life->assets[index].chore);
    const struct sb_bag *bag = &life->pool->segment.bag;
    if (pool_is_open(life->pool) && life->assets[index].connection >= 0) {
        sb_slot_recall(bag, index);
        atomic_store(&sb_slot_at(bag, index)->uses, SB_LAST_USE);
        if (!sb_word_is_out(atomic_load(sb_word_at(bag, index))))
            shutdown(life->assets[index].connection, SHUT_RDWR);
    }
    sb_close(&life->assets[index].connection);
}

const struct maker connection_maker = {
    .start = start, .adopt = adopt, .let_go = let_go, .is_broken = is_broken, .keeps_ledger = true};
