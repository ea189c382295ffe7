#include "daemon/api/login_socket.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/login_socket.h"
#include "common/quantity.h"
#include "daemon/api/access.h"
#include "daemon/kind/postgres.h"
#include "daemon/os/descriptors.h"
#include "daemon/os/listener.h"
#include "daemon/os/log.h"
#include "daemon/os/postgres_cancel.h"
#include "daemon/pool/lifecycle.h"
#include "shm/slot.h"

#define SILENCE_NS (30 * SB_SECOND) /* an event loop may be slow to take its driver's next step */
#define MOST_STARTUP_BYTES 10000    /* as in the server */
#define HEAD_SIZE 8                 /* a packet's length and code */
#define CANCEL_SIZE 16
#define SSL_REQUEST_CODE 80877103u
#define GSS_REQUEST_CODE 80877104u
#define MAJOR_VERSION 3

#define GIVE_UP "08P01"
#define BORROW_AGAIN "08006"

struct client {
    struct watcher socket;
    struct timer silence;
    struct postgres_cancel cancel;
    TAILQ_ENTRY(client) link;
    size_t length;
    char packet[MOST_STARTUP_BYTES + 1];
};

static TAILQ_HEAD(, client) clients = TAILQ_HEAD_INITIALIZER(clients); /* oldest first */
static uint32_t client_count;

static void drop(struct client *client)
{
    TAILQ_REMOVE(&clients, client, link);
    client_count--;
    postgres_cancel_stop(&client->cancel);
    timer_stop(&client->silence);
    loop_close_watcher(&client->socket);
    free(client);
}

static struct kind_context *postgres_slots(struct pool *pool)
{
    bool is_postgres = pool->settings.number[SB_SET_PROTOCOL] == SB_POSTGRES;
    return is_postgres && pool_is_open(pool) && pool->capacity.lifecycle
               ? &pool->capacity.lifecycle->kind
               : NULL;
}

/* Processes in a PID namespace that we cannot see all have the number 0. */
static bool is_holder(const struct peer *peer, const struct pool *pool, struct sb_word word)
{
    const struct member *holder =
        word.state == SB_HELD ? member_at(&pool->members, word.owner) : NULL;
    return holder && holder->entry.process.pid == peer->pid &&
           (peer->pid || holder->entry.uid == peer->uid);
}

/* It names the member too, which tells those processes apart. */
static uint32_t secret_for(const struct backend *backend, struct sb_word word)
{
    return backend->serial ^ word.owner << 20;
}

static void on_cancelled(struct postgres_cancel *cancel)
{
    drop(CONTAINER_OF(cancel, struct client, cancel));
}

static bool pass_on_to_slot(struct client *client, const struct peer *peer, struct pool *pool,
                            uint32_t index)
{
    const struct kind_context *slots = postgres_slots(pool);
    const struct backend *backend = slots->resources[index].backend;
    if (!backend || backend->session.key.pid != postgres_number(client->packet + HEAD_SIZE))
        return false;
    const struct sb_bag *bag = pool_bag(pool);
    struct sb_word word = sb_read_word(bag, index);
    if (!is_holder(peer, pool, word) || !backend->session.key.secret_length ||
        secret_for(backend, word) != postgres_number(client->packet + HEAD_SIZE + 4))
        return false;
    /* The recall is in the word, so either the return parks the slot, or we see that it has been.
     */
    pool->capacity.lifecycle->policy.slots[index].must_destroy = true;
    sb_slot_recall(bag, index);
    timer_start(pool->capacity.lifecycle->timer, 0);
    struct sb_word again = sb_read_word(bag, index);
    if (again.state != SB_HELD || again.lease != word.lease)
        return false;
    client->cancel.on_done = on_cancelled;
    postgres_cancel_start(&client->cancel, &backend->session.key,
                          setting_ns(slots, SB_SET_CONNECT_TIMEOUT));
    return true;
}

/* Like the server, it does not say whether a request was any good. */
static bool pass_on_cancel(struct client *client, const struct peer *peer)
{
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link)
        for (uint32_t index = 0; postgres_slots(pool) && index < postgres_slots(pool)->count;
             index++)
            if (pass_on_to_slot(client, peer, pool, index))
                return true;
    return false;
}

static char *options_of(struct client *client)
{
    char *end = client->packet + client->length;
    for (char *name = client->packet + HEAD_SIZE; name < end && *name;) {
        char *value = name + strlen(name) + 1;
        if (value >= end)
            break;
        if (!strcmp(name, "options"))
            return value;
        name = value + strlen(value) + 1;
    }
    return NULL;
}

static bool read_number(char **rest, uint64_t *number)
{
    const char *word = strsep(rest, " ");
    return word && sb_parse_quantity(word, SB_PLAIN_NUMBER, number) == 0;
}

static void greet(struct client *client, const struct peer *peer, struct postgres_messages *answer)
{
    char *rest = options_of(client);
    const char *name = strsep(&rest, " ");
    uint64_t index = 0;
    uint64_t serial = 0;
    if (!read_number(&rest, &index) || !read_number(&rest, &serial) || rest) {
        postgres_add_error(answer, GIVE_UP,
                           "this is slotbagd, not a server; borrow a connection through "
                           "libslotbag-pq or slotbag.postgres");
        return;
    }
    struct pool *pool = pool_find(name);
    if (pool && !peer_may(peer, pool, MAY_USE))
        pool = NULL;
    struct sb_error error;
    if (pool && pool->settings.number[SB_SET_PROTOCOL] != SB_POSTGRES) {
        sb_fail(&error, 0, "'%s' is not a PostgreSQL pool", pool->name);
        postgres_add_error(answer, GIVE_UP, error.text);
        return;
    }
    const struct kind_context *slots = pool ? postgres_slots(pool) : NULL;
    bool exists = slots && index < slots->count;
    struct sb_word word =
        exists ? sb_read_word(pool_bag(pool), (uint32_t)index) : sb_word_decode(0);
    const struct backend *backend = exists ? slots->resources[index].backend : NULL;
    if (!exists || !is_holder(peer, pool, word))
        postgres_add_error(answer, BORROW_AGAIN, "this process does not hold that slot");
    else if (!backend || backend->serial != serial)
        postgres_add_error(answer, BORROW_AGAIN, "that connection has been replaced");
    else if (!backend->session.parameters_length)
        postgres_add_error(answer, BORROW_AGAIN, "an earlier daemon made that connection");
    else
        postgres_add_greeting(answer, &backend->session, secret_for(backend, word));
}

/* False if that was the end of this client. */
static bool serve(struct client *client)
{
    uint32_t code = postgres_number(client->packet + 4);
    if (code == SSL_REQUEST_CODE || code == GSS_REQUEST_CODE) {
        client->length = 0;
        return send(client->socket.fd, "N", 1, MSG_NOSIGNAL) == 1;
    }
    struct peer peer;
    if (peer_identify(client->socket.fd, &peer) < 0)
        return false;
    loop_unwatch(&client->socket);
    timer_stop(&client->silence);
    if (code == POSTGRES_CANCEL_CODE)
        return client->length == CANCEL_SIZE && pass_on_cancel(client, &peer);
    if (code >> 16 != MAJOR_VERSION)
        return false;
    struct postgres_messages answer;
    answer.length = 0;
    if (code & UINT16_MAX)
        postgres_add_protocol_version(&answer);
    client->packet[client->length] = '\0';
    greet(client, &peer, &answer);
    /* It is far smaller than a socket's buffer. */
    send(client->socket.fd, answer.bytes, answer.length, MSG_NOSIGNAL);
    return false;
}

static void on_readable(struct watcher *socket)
{
    struct client *client = CONTAINER_OF(socket, struct client, socket);
    ssize_t got =
        recv(socket->fd, client->packet + client->length, MOST_STARTUP_BYTES - client->length, 0);
    if (got < 0 && errno == EAGAIN)
        return;
    client->length += got > 0 ? (size_t)got : 0;
    uint32_t whole = client->length < HEAD_SIZE ? HEAD_SIZE : postgres_number(client->packet);
    if (got <= 0 || whole > MOST_STARTUP_BYTES || client->length > whole ||
        (client->length == whole && !serve(client)))
        drop(client);
}

static void on_silence(struct timer *timer)
{
    drop(CONTAINER_OF(timer, struct client, silence));
}

/* Those that have sent nothing must not crowd out the rest. */
static void make_room(void)
{
    struct client *client = NULL;
    TAILQ_FOREACH (client, &clients, link)
        if (client->silence.pending) {
            drop(client);
            return;
        }
}

static void on_accepted(int fd)
{
    if (client_count >= descriptors_connection_limit())
        make_room();
    struct sb_error ignored;
    bool has_room =
        client_count < descriptors_connection_limit() && descriptors_check(fd, &ignored) == 0;
    struct client *client = has_room ? calloc(1, sizeof(*client)) : NULL;
    if (!client) {
        close(fd);
        return;
    }
    client->socket = (struct watcher){fd, on_readable};
    client->silence.on_time = on_silence;
    TAILQ_INSERT_TAIL(&clients, client, link);
    client_count++;
    timer_start(&client->silence, SILENCE_NS);
    if (loop_watch(&client->socket) < 0)
        drop(client);
    else
        on_readable(&client->socket);
}

static struct listener listener = {
    .name = SB_LOGIN_SOCKET_FILE, .type = SOCK_STREAM, .on_accepted = on_accepted, .socket.fd = -1};

int login_socket_open(struct sb_error *error)
{
    return listener_open(&listener, store.directory, store.run_dir.path, error);
}

void login_socket_close(void)
{
    listener_close(&listener, store.directory);
    while (!TAILQ_EMPTY(&clients))
        drop(TAILQ_FIRST(&clients));
}
