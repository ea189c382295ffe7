/* A message costs at most three system calls: a wait, a read and a write. None is made to hear
 * EAGAIN. */
#include "daemon/connector/relay.h"

#include <errno.h>
#include <openssl/err.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/connector/tls.h"
#include "daemon/os/half_close.h"

_Static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT, "tls_awaits() serves for both");

#define UNWATCHED (-1)
#define BUFFER_SIZE (4 * SSL3_RT_MAX_PLAIN_LENGTH)

struct direction {
    size_t start;
    size_t end;
    short awaits;   /* what the TLS call of this direction needs of the server's socket, or 0 */
    bool is_ending; /* its source has ended */
    bool has_ended; /* and that has been passed on */
    char bytes[BUFFER_SIZE];
};

struct side {
    struct relay *relay;
    int fd;
    int watched; /* the events, or UNWATCHED */
};

struct relay {
    struct link link;
    struct side server;
    struct side plain;
    int epoll;
    int64_t timeout_ns;
    struct relay *next_ended;
    bool has_ended;
    struct direction up; /* to the server */
    struct direction down;
};

static bool is_empty(const struct direction *direction)
{
    return direction->start == direction->end;
}

/* A reset is an ordinary end. Only what is wrong with TLS itself is worth a line in the log. */
static void note_end(struct relay *relay, int rc)
{
    if (SSL_get_error(relay->link.tls, rc) == SSL_ERROR_SSL)
        fprintf(stderr, "TLS failed: %s\n", tls_failure());
    ERR_clear_error();
}

static void read_plain(struct relay *relay)
{
    struct direction *up = &relay->up;
    ssize_t got = recv(relay->plain.fd, up->bytes, sizeof(up->bytes), MSG_DONTWAIT);
    up->start = 0;
    up->end = got > 0 ? (size_t)got : 0;
    up->is_ending = got == 0 || (got < 0 && errno != EAGAIN);
}

static void write_tls(struct relay *relay)
{
    struct direction *up = &relay->up;
    int rc = 1;
    if (!is_empty(up))
        rc = SSL_write(relay->link.tls, up->bytes, (int)up->end);
    else if (up->is_ending)
        rc = SSL_shutdown(relay->link.tls) < 0 ? -1 : 1;
    up->awaits = (short)(rc > 0 ? 0 : tls_awaits(relay->link.tls, rc));
    if (up->awaits)
        return;
    up->start = up->end;
    if (rc > 0 && !up->is_ending)
        return;
    /* After a failed write the server's last words may still be there to read. */
    ERR_clear_error();
    shutdown(relay->plain.fd, SHUT_RD);
    half_close(relay->server.fd, relay->timeout_ns);
    up->has_ended = true;
}

/* Leaves `awaits` at 0 if OpenSSL has read ahead, since no poll would report those bytes. */
static void read_tls(struct relay *relay)
{
    struct direction *down = &relay->down;
    down->start = down->end = 0;
    int rc = 0;
    do {
        rc = SSL_read(relay->link.tls, down->bytes + down->end, (int)(BUFFER_SIZE - down->end));
        down->end += rc > 0 ? (size_t)rc : 0;
    } while (rc > 0 && down->end < BUFFER_SIZE && SSL_has_pending(relay->link.tls));
    if (rc > 0) {
        down->awaits = SSL_has_pending(relay->link.tls) ? 0 : POLLIN;
    } else if (!(down->awaits = tls_awaits(relay->link.tls, rc))) {
        note_end(relay, rc);
        down->is_ending = true;
    }
}

/* What nobody will read is dropped, since a server that is blocked in writing would never close. */
static void write_plain(struct relay *relay)
{
    struct direction *down = &relay->down;
    if (!is_empty(down)) {
        size_t length = down->end - down->start;
        ssize_t sent = send(relay->plain.fd, down->bytes + down->start, length, MSG_DONTWAIT);
        down->start += sent >= 0 ? (size_t)sent : errno == EAGAIN ? 0 : length;
    }
    if (is_empty(down) && down->is_ending) {
        shutdown(relay->plain.fd, SHUT_WR);
        down->has_ended = true;
    }
}

static bool watch(struct side *side, int events)
{
    if (events == side->watched)
        return true;
    int op = events == UNWATCHED          ? EPOLL_CTL_DEL
             : side->watched == UNWATCHED ? EPOLL_CTL_ADD
                                          : EPOLL_CTL_MOD;
    side->watched = events;
    struct epoll_event event = {.events = (uint32_t)events, .data.ptr = side};
    return epoll_ctl(side->relay->epoll, op, side->fd, &event) == 0;
}

static bool wants_plain(const struct relay *relay)
{
    return !relay->up.has_ended && !relay->up.awaits;
}

/* Either bytes wait in our buffer, or OpenSSL has read some ahead. */
static bool has_more_for_plain(const struct relay *relay)
{
    return !relay->down.has_ended && (!is_empty(&relay->down) || !relay->down.awaits);
}

static short wanted_for_reading(const struct relay *relay)
{
    return (short)(relay->down.has_ended || has_more_for_plain(relay) ? 0 : relay->down.awaits);
}

/* A hang-up is reported unasked, so a socket is left out while it could not be acted on. */
static bool watch_both(struct relay *relay)
{
    int of_plain = (wants_plain(relay) ? POLLIN : 0) | (has_more_for_plain(relay) ? POLLOUT : 0);
    int of_server = relay->up.awaits | wanted_for_reading(relay);
    return watch(&relay->plain, of_plain || relay->up.has_ended ? of_plain : UNWATCHED) &&
           watch(&relay->server, of_server ? of_server : UNWATCHED);
}

static bool allows(uint32_t events, short wanted)
{
    return wanted && (int)events & (wanted | POLLHUP | POLLERR);
}

/* False when the relay has ended. */
static bool serve(struct relay *relay, uint32_t of_plain, uint32_t of_server)
{
    if (relay->up.has_ended && of_plain & EPOLLHUP)
        return false;
    if (has_more_for_plain(relay) ? allows(of_plain, POLLOUT)
                                  : allows(of_server, wanted_for_reading(relay))) {
        if (is_empty(&relay->down))
            read_tls(relay);
        write_plain(relay);
    }
    if (wants_plain(relay) && allows(of_plain, POLLIN)) {
        read_plain(relay);
        write_tls(relay);
    } else if (allows(of_server, relay->up.awaits)) {
        write_tls(relay);
    }
    return !(relay->up.has_ended && relay->down.has_ended) && watch_both(relay);
}

/* The daemon has a copy of the server's socket, so closing ours would leave it in the epoll. */
static void free_relay(struct relay *relay)
{
    watch(&relay->server, UNWATCHED);
    watch(&relay->plain, UNWATCHED);
    shutdown(relay->server.fd, SHUT_WR);
    relay->link.release(&relay->link);
    ERR_clear_error();
    close(relay->plain.fd);
    free(relay);
}

unsigned relays_serve(const struct epoll_event events[], int count)
{
    struct relay *ended = NULL;
    for (int i = 0; i < count; i++) {
        const struct side *side = events[i].data.ptr;
        struct relay *relay = side->relay;
        bool is_plain = side == &relay->plain;
        if (relay->has_ended ||
            serve(relay, is_plain ? events[i].events : 0, is_plain ? 0 : events[i].events))
            continue;
        relay->has_ended = true; /* its other side may be later in the batch */
        relay->next_ended = ended;
        ended = relay;
    }
    unsigned freed = 0;
    for (struct relay *relay = NULL; (relay = ended); freed++) {
        ended = relay->next_ended;
        free_relay(relay);
    }
    return freed;
}

bool relay_start(struct relay *relay, int epoll)
{
    relay->epoll = epoll;
    if (watch_both(relay))
        return true;
    free_relay(relay);
    return false;
}

struct relay *relay_new(const struct link *link, int plain, int64_t timeout_ns)
{
    struct relay *relay = calloc(1, sizeof(*relay));
    /* This takes libpq's own reader and writer out of the way. */
    if (!relay || !SSL_set_fd(link->tls, link->socket)) {
        free(relay);
        return NULL;
    }
    SSL_set_options(link->tls, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_set_read_ahead(link->tls, true); /* or each record would take two reads */
    relay->link = *link;
    relay->server = (struct side){relay, link->socket, UNWATCHED};
    relay->plain = (struct side){relay, plain, UNWATCHED};
    relay->timeout_ns = timeout_ns;
    return relay;
}
