#include "daemon/kind/connection_close.h"

#include <poll.h>
#include <string.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/log.h"
#include "daemon/pool/member.h"
#include "daemon/store/slot_journal.h"
#include "shm/borrower.h"

#define LEAST_POLL_NS SB_MS
#define MOST_POLL_NS (250 * SB_MS)
#define DESTROY_WAIT_NS (5 * SB_SECOND)
#define EXIT_WAIT_NS (500 * SB_MS) /* for all pools; a successor waits 1 s for the lock */

_Static_assert(sizeof(struct connection_id) <= sizeof(((struct journal_entry *)0)->unused),
               "it is kept in the entry's spare bytes");

struct closing {
    struct lifecycle *life;
    uint32_t index;
    struct journal_entry entry;
    struct watcher socket; /* the asset's, from when we may read it */
    struct timer timer;
    int64_t began_ns;
    bool explained;
};

static int64_t setting_ns(const struct lifecycle *life, enum sb_key key)
{
    return (int64_t)life->pool->settings.number[key];
}

int connection_record(struct lifecycle *life, uint32_t index, const struct connection_id *id,
                      struct sb_error *error)
{
    struct stat status = {0};
    fstat(life->assets[index].connection, &status);
    struct journal_entry entry = {.made = true, .socket_inode = status.st_ino};
    memcpy(entry.unused, id, sizeof(*id));
    return journal_write(life->journal, index, &entry, error);
}

static void forget(struct lifecycle *life, uint32_t index)
{
    struct sb_error ignored;
    shutdown(life->assets[index].connection, SHUT_RDWR);
    sb_close(&life->assets[index].connection);
    journal_write(life->journal, index, &(struct journal_entry){0}, &ignored);
}

static void tell_members_it_ended(struct lifecycle *life, uint32_t index)
{
    const struct sb_bag *bag = &life->pool->segment.bag;
    if (!pool_is_open(life->pool) || !atomic_exchange(&sb_slot_at(bag, index)->serial, 0))
        return;
    /* Pairs with the load in drop_ended(). */
    atomic_fetch_add(&sb_header(bag)->closures, 1);
}

/* Reading beside a living holder would leave holes in its reply. */
static bool may_read(const struct lifecycle *life, uint32_t index, bool revoked)
{
    const struct pool *pool = life->pool;
    if (!pool_is_open(pool))
        return !pool->record.destroying && !pool->member_count;
    struct sb_borrower last = sb_borrower_of(sb_slot_at(&pool->segment.bag, index));
    return !revoked || !last.is_using || !member_find(pool, last.member, last.incarnation);
}

static enum server_end server_end(const struct closing *closing)
{
    int socket = closing->life->assets[closing->index].connection;
    if (socket >= 0)
        return server_end_of(socket);
    struct connection_id id;
    memcpy(&id, closing->entry.unused, sizeof(id));
    return closing->entry.socket_inode ? server_end_by_id(&id) : SERVER_END_CLOSED;
}

static bool is_time_to_give_up(const struct lifecycle *life, enum server_end end, int64_t waited_ns)
{
    int64_t close_timeout_ns = setting_ns(life, SB_SET_CLOSE_TIMEOUT);
    bool overdue = waited_ns >= setting_ns(life, SB_SET_CONNECT_TIMEOUT);
    return (close_timeout_ns && waited_ns >= close_timeout_ns) ||
           (end == SERVER_END_UNKNOWN && overdue) ||
           (life->pool->record.destroying && (overdue || waited_ns >= DESTROY_WAIT_NS));
}

static void explain(struct closing *closing)
{
    struct lifecycle *life = closing->life;
    closing->explained = true;
    struct sb_error cause;
    sb_fail(&cause, 0, "a slot is out of use until %s; close_timeout would limit the wait",
            life->assets[closing->index].connection >= 0
                ? "the server closes its old connection"
                : "an earlier daemon's connection is closed: by the server, once a member that has "
                  "it uses the pool or leaves");
    lifecycle_explain(life, &cause);
}

/* Whether the slot may have a new connection. If not, it is asked again. */
static bool is_over(struct closing *closing)
{
    struct lifecycle *life = closing->life;
    enum server_end end = server_end(closing);
    int64_t waited_ns = sb_now_ns() - closing->began_ns;
    if (end == SERVER_END_CLOSED)
        return true;
    if (is_time_to_give_up(life, end, waited_ns)) {
        log_seldom("pool %s: gave up after %s on a connection that the server may still count",
                   life->pool->name, sb_time_text(waited_ns).text);
        return true;
    }
    if (!closing->explained && waited_ns >= setting_ns(life, SB_SET_CONNECT_TIMEOUT))
        explain(closing);
    /* A server that is blocked in writing to us would never get to read our close. */
    int socket = life->assets[closing->index].connection;
    if (closing->socket.fd < 0 && socket >= 0 &&
        may_read(life, closing->index, closing->entry.revoked)) {
        closing->socket.fd = socket;
        if (loop_watch(&closing->socket) < 0)
            closing->socket.fd = -1;
    }
    int64_t poll_ns = LEAST_POLL_NS + waited_ns / 4;
    timer_start(&closing->timer, poll_ns < MOST_POLL_NS ? poll_ns : MOST_POLL_NS);
    return false;
}

void connection_close_cancel(struct lifecycle *life, uint32_t index)
{
    struct closing *closing = life->assets[index].chore;
    life->assets[index].chore = NULL;
    loop_unwatch(&closing->socket);
    timer_stop(&closing->timer);
    free(closing);
}

static void on_time(struct timer *timer)
{
    struct closing *closing = CONTAINER_OF(timer, struct closing, timer);
    struct lifecycle *life = closing->life;
    uint32_t index = closing->index;
    if (!is_over(closing))
        return;
    connection_close_cancel(life, index);
    forget(life, index);
    lifecycle_chore_done(life, index, true);
}

static void on_readable(struct watcher *socket)
{
    if (drain(socket->fd))
        return;
    loop_unwatch(socket);
    on_time(&CONTAINER_OF(socket, struct closing, socket)->timer);
}

static void end_our_half(struct lifecycle *life, uint32_t index)
{
    tell_members_it_ended(life, index);
    if (life->assets[index].connection >= 0)
        half_close(life->assets[index].connection, setting_ns(life, SB_SET_CONNECT_TIMEOUT));
}

enum chore_result connection_close(struct lifecycle *life, uint32_t index)
{
    struct journal_entry entry = journal_read(life->journal, index);
    if (life->policy.things[index].fate == FATE_ABANDONED) {
        struct sb_error ignored;
        entry.revoked = true;
        journal_write(life->journal, index, &entry, &ignored);
    }
    end_our_half(life, index);
    struct closing *closing = malloc(sizeof(*closing));
    if (closing) {
        *closing = (struct closing){.life = life,
                                    .index = index,
                                    .entry = entry,
                                    .socket = {.fd = -1, .on_ready = on_readable},
                                    .timer.on_time = on_time,
                                    .began_ns = sb_now_ns()};
        life->assets[index].chore = closing;
        if (!is_over(closing))
            return CHORE_STARTED;
        connection_close_cancel(life, index);
    }
    forget(life, index);
    return CHORE_DONE;
}

/* Gives how many the server still has. */
static uint32_t forget_closed(struct lifecycle *life)
{
    uint32_t open = 0;
    for (uint32_t index = 0; index < life->policy.count; index++) {
        int socket = life->assets[index].connection;
        if (socket < 0)
            continue;
        if (may_read(life, index, journal_read(life->journal, index).revoked))
            drain(socket);
        if (server_end_of(socket) == SERVER_END_CLOSED)
            forget(life, index);
        else
            open++;
    }
    return open;
}

/* Holders keep theirs. What is still open stays in the ledger, for the next daemon to wait for. */
void connections_close_idle(struct lifecycle *life)
{
    static int64_t deadline_ns;
    const struct sb_bag *bag = &life->pool->segment.bag;
    for (uint32_t index = 0; index < life->policy.count; index++) {
        bool is_idle = pool_is_open(life->pool) && life->assets[index].connection >= 0;
        if (is_idle) {
            sb_slot_recall(bag, index);
            atomic_store(&sb_slot_at(bag, index)->uses, SB_LAST_USE);
            is_idle = !sb_word_is_out(atomic_load(sb_word_at(bag, index)));
        }
        if (is_idle)
            end_our_half(life, index);
        else
            sb_close(&life->assets[index].connection);
    }
    while (forget_closed(life)) {
        deadline_ns = deadline_ns ? deadline_ns : sb_now_ns() + EXIT_WAIT_NS;
        if (sb_now_ns() >= deadline_ns)
            break;
        poll(NULL, 0, LEAST_POLL_NS / SB_MS);
    }
    for (uint32_t index = 0; index < life->policy.count; index++)
        sb_close(&life->assets[index].connection);
}
