/* A message costs three system calls: a poll, a read and a write. None is made to hear EAGAIN. */
#include "daemon/connector/relay.h"

#include <errno.h>
#include <openssl/err.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>

#include "daemon/connector/tls.h"
#include "daemon/os/half_close.h"

#define BUFFER_SIZE (4 * SSL3_RT_MAX_PLAIN_LENGTH)

struct direction {
    size_t start;
    size_t end;
    short awaits;   /* what the TLS call of this direction needs of the server's socket, or 0 */
    bool is_ending; /* its source has ended */
    bool has_ended; /* and that has been passed on */
    char bytes[BUFFER_SIZE];
};

struct relay {
    SSL *tls;
    int server;
    int plain;
    int64_t timeout_ns;
    bool has_failed;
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
    if (SSL_get_error(relay->tls, rc) == SSL_ERROR_SSL && !relay->has_failed) {
        fprintf(stderr, "TLS failed: %s\n", tls_failure());
        relay->has_failed = true;
    }
    ERR_clear_error();
}

static void read_plain(struct relay *relay)
{
    struct direction *up = &relay->up;
    ssize_t got = recv(relay->plain, up->bytes, sizeof(up->bytes), MSG_DONTWAIT);
    up->start = 0;
    up->end = got > 0 ? (size_t)got : 0;
    up->is_ending = got == 0 || (got < 0 && errno != EAGAIN);
}

static void write_tls(struct relay *relay)
{
    struct direction *up = &relay->up;
    int rc = 1;
    if (!is_empty(up))
        rc = SSL_write(relay->tls, up->bytes, (int)up->end);
    else if (up->is_ending)
        rc = SSL_shutdown(relay->tls) < 0 ? -1 : 1;
    up->awaits = rc > 0 ? 0 : tls_awaits(relay->tls, rc);
    if (up->awaits)
        return;
    up->start = up->end;
    if (rc > 0 && !up->is_ending)
        return;
    /* After a failed write the server's last words may still be there to read. */
    ERR_clear_error();
    shutdown(relay->plain, SHUT_RD);
    half_close(relay->server, relay->timeout_ns);
    up->has_ended = true;
}

/* Leaves `awaits` at 0 if OpenSSL has read ahead, since no poll would report those bytes. */
static void read_tls(struct relay *relay)
{
    struct direction *down = &relay->down;
    down->start = down->end = 0;
    int rc = 0;
    do {
        rc = SSL_read(relay->tls, down->bytes + down->end, (int)(BUFFER_SIZE - down->end));
        down->end += rc > 0 ? (size_t)rc : 0;
    } while (rc > 0 && down->end < BUFFER_SIZE && SSL_has_pending(relay->tls));
    if (rc > 0) {
        down->awaits = SSL_has_pending(relay->tls) ? 0 : POLLIN;
    } else if (!(down->awaits = tls_awaits(relay->tls, rc))) {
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
        ssize_t sent = send(relay->plain, down->bytes + down->start, length, MSG_DONTWAIT);
        down->start += sent >= 0 ? (size_t)sent : errno == EAGAIN ? 0 : length;
    }
    if (is_empty(down) && down->is_ending) {
        shutdown(relay->plain, SHUT_WR);
        down->has_ended = true;
    }
}

static bool allows(const struct pollfd *polled, short event)
{
    return event && polled->revents & (event | POLLHUP | POLLERR);
}

/* False once nobody can write to the plain socket or read from it. */
static bool take_turn(struct relay *relay)
{
    struct direction *up = &relay->up;
    struct direction *down = &relay->down;
    short to_read = !up->has_ended && !up->awaits ? POLLIN : 0;
    short to_write = !is_empty(down) ? POLLOUT : 0;
    bool wants_tls = !down->has_ended && is_empty(down);
    short of_server = (short)(up->awaits | (wants_tls ? down->awaits : 0));
    /* A hang-up is reported unasked, so a socket is left out while it could not be acted on. */
    struct pollfd polled[] = {
        {to_read || to_write || up->has_ended ? relay->plain : -1, (short)(to_read | to_write), 0},
        {of_server ? relay->server : -1, of_server, 0}};
    bool has_read_ahead = wants_tls && !down->awaits;
    poll(polled, 2, has_read_ahead ? 0 : -1);
    if (up->has_ended && polled[0].revents & POLLHUP)
        return false;

    if (has_read_ahead || (wants_tls && allows(&polled[1], down->awaits))) {
        read_tls(relay);
        write_plain(relay);
    } else if (allows(&polled[0], to_write)) {
        write_plain(relay);
    }
    if (allows(&polled[0], to_read)) {
        read_plain(relay);
        write_tls(relay);
    } else if (allows(&polled[1], up->awaits)) {
        write_tls(relay);
    }
    return true;
}

bool relay(const struct link *link, int plain, int64_t timeout_ns)
{
    static struct relay state;
    state.tls = link->tls;
    state.server = link->socket;
    state.plain = plain;
    state.timeout_ns = timeout_ns;
    /* This takes libpq's own reader and writer out of the way. */
    SSL_set_fd(state.tls, state.server);
    SSL_set_options(state.tls, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_set_read_ahead(state.tls, true); /* or each record would take two reads */
    ERR_clear_error();
    while (!(state.up.has_ended && state.down.has_ended) && take_turn(&state)) {
    }
    return !state.has_failed;
}
