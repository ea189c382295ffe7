/*
 * Clearing another process's session from a PostgreSQL connection, in one round trip.
 *
 *   sent      Parse, Bind, Execute (DISCARD ALL)     Query (SHOW a; SHOW b; ...)
 *   expected  ParseComplete, BindComplete,           RowDescription, DataRow and CommandComplete
 *             CommandComplete                        for each; ReadyForQuery (idle)
 *
 * With no Sync between the two, the server answers both in one write, and neither if the first
 * fails. Any other reply means that the last holder left something unfinished.
 *
 * The server reports a parameter only when it changes, and to whoever holds the connection then. So
 * a driver that was away may believe anything, and the values are asked for. The reply is read
 * here, and not by the driver, because libpq would take it for the result of the holder's first
 * query.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>

#include "client/lib/connections.h"
#include "client/lib/fork_guard.h"
#include "common/clock.h"

#define DISCARD "DISCARD ALL"
#define HEADER_SIZE 5u /* a type, and a length that counts itself */
#define BUFFER_SIZE 4096u

/*
 * Each SHOW costs the server a fifth of what DISCARD ALL does. So only the parameters by which
 * drivers read and write values are asked for every time, and the rest once for each connection.
 */
static const char *const names[] = {
    "client_encoding",
    "standard_conforming_strings",
    "TimeZone",
    "DateStyle",
    "IntervalStyle",
    "application_name",
    "session_authorization",
    "is_superuser",
    "default_transaction_read_only",
    "search_path",
};
#define ALWAYS_ASKED 5u

struct bytes {
    size_t length;
    char data[BUFFER_SIZE];
};

struct sb_postgres_reset {
    size_t asked;    /* how many of the names */
    size_t step;     /* how many of the expected messages have come */
    size_t to_skip;  /* the rest of a message that we do not want */
    bool has_failed; /* for good */
    struct bytes received;
    struct bytes parameters;
    struct bytes asked_once;
};

/* False if there is no room. It leaves some, for the NUL that ends a list. */
static bool append(struct bytes *bytes, const void *data, size_t length)
{
    if (length >= sizeof(bytes->data) - bytes->length)
        return false;
    memcpy(bytes->data + bytes->length, data, length);
    bytes->length += length;
    bytes->data[bytes->length] = '\0';
    return true;
}

static bool append_message(struct bytes *bytes, char type, const void *body, size_t length)
{
    uint32_t counted = htonl((uint32_t)(length + sizeof(counted)));
    return append(bytes, &type, 1) && append(bytes, &counted, sizeof(counted)) &&
           append(bytes, body, length);
}

static uint32_t number_at(const char *data)
{
    uint32_t number = 0;
    memcpy(&number, data, sizeof(number));
    return ntohl(number);
}

/* On a socket with nothing unsent, so little goes at once or not at all. */
static bool send_all(int fd, const struct bytes *bytes)
{
    return send(fd, bytes->data, bytes->length, MSG_DONTWAIT | MSG_NOSIGNAL) ==
           (ssize_t)bytes->length;
}

static bool send_request(int fd, struct sb_postgres_reset *reset)
{
    static const char parse[] = "\0" DISCARD "\0\0"; /* unnamed, with no parameters */
    static const char zeroes[8];                     /* unnamed, and with nothing else */
    reset->asked = reset->asked_once.length ? ALWAYS_ASKED : SB_LENGTH(names);
    reset->step = reset->parameters.length = 0;
    struct bytes *query = &reset->received;
    for (size_t i = 0; i < reset->asked; i++) {
        append(query, ";SHOW ", strlen(";SHOW "));
        append(query, names[i], strlen(names[i]));
    }
    struct bytes request;
    request.length = 0;
    append_message(&request, 'P', parse, sizeof(parse));
    append_message(&request, 'B', zeroes, 8);
    append_message(&request, 'E', zeroes, 5);
    append_message(&request, 'Q', query->data, query->length + 1);
    query->length = 0;
    return send_all(fd, &request);
}

/* The replies come in threes: one for DISCARD ALL, one for each name, and then the last. */
static size_t last_step(const struct sb_postgres_reset *reset)
{
    return 3 * (1 + reset->asked);
}

static char expected_type(const struct sb_postgres_reset *reset)
{
    const char *types = reset->step == last_step(reset) ? "Z" : reset->step < 3 ? "12C" : "TDC";
    return types[reset->step % 3];
}

static bool take_row(struct sb_postgres_reset *reset, size_t which, const char *body, size_t length)
{
    const size_t head = 6; /* the number of columns, and the length of the only one */
    struct bytes *list = which < ALWAYS_ASKED ? &reset->parameters : &reset->asked_once;
    return length >= head && number_at(body + 2) == length - head &&
           !memchr(body + head, '\0', length - head) &&
           append(list, names[which], strlen(names[which]) + 1) &&
           append(list, body + head, length - head) && append(list, "", 1);
}

static bool take_message(struct sb_postgres_reset *reset, char type, const char *body,
                         size_t length)
{
    size_t step = reset->step++;
    if (type == 'D')
        return take_row(reset, step / 3 - 1, body, length);
    if (type == 'Z')
        return length == 1 && *body == 'I' &&
               append(&reset->parameters, reset->asked_once.data, reset->asked_once.length);
    return step != 2 || (length == sizeof(DISCARD) && memcmp(body, DISCARD, length) == 0);
}

/* Notifications, notices and reports of parameters come unasked, and are the old session's. */
static bool take_received(struct sb_postgres_reset *reset)
{
    const char *at = reset->received.data;
    size_t left = reset->received.length;
    for (;;) {
        size_t skipped = reset->to_skip < left ? reset->to_skip : left;
        reset->to_skip -= skipped;
        at += skipped;
        left -= skipped;
        if (left && reset->step > last_step(reset))
            return false;
        if (left < HEADER_SIZE)
            break;
        size_t size = 1 + (size_t)number_at(at + 1);
        bool is_wanted = *at != 'A' && *at != 'N' && *at != 'S';
        if (size < HEADER_SIZE ||
            (is_wanted && (*at != expected_type(reset) || size > BUFFER_SIZE)))
            return false;
        if (is_wanted && size > left)
            break;
        if (is_wanted && !take_message(reset, *at, at + HEADER_SIZE, size - HEADER_SIZE))
            return false;
        reset->to_skip = size;
    }
    memmove(reset->received.data, at, left);
    reset->received.length = left;
    return true;
}

static int fail(struct slotbag *pool, int code, const char *cause)
{
    return sb_fail(&sb_last_error, code, "pool '%s': cannot clear the last holder's session: %s",
                   sb_handle_of(pool)->join.name, cause);
}

static int await_reply(struct slotbag *pool, int fd, struct sb_postgres_reset *reset,
                       int timeout_ms)
{
    int64_t deadline_ns = sb_now_ns() + timeout_ms * SB_MS;
    while (!reset->has_failed && reset->step <= last_step(reset)) {
        int ready = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1,
                         timeout_ms < 0 ? -1 : sb_ms_until(deadline_ns));
        if (ready == 0)
            return fail(pool, timeout_ms ? -ETIMEDOUT : -EAGAIN, "the server has not answered");
        if (ready < 0 && errno == EINTR && sb_handle_of(pool)->flags & SLOTBAG_INTERRUPTIBLE)
            return fail(pool, -EINTR, "interrupted by a signal");
        struct bytes *received = &reset->received;
        ssize_t got = recv(fd, received->data + received->length,
                           sizeof(received->data) - received->length, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno != EAGAIN))
            return fail(pool, -ECONNRESET, "the connection was closed");
        received->length += got > 0 ? (size_t)got : 0;
        reset->has_failed = !take_received(reset);
    }
    return reset->has_failed ? fail(pool, -EPROTO, "it left something unfinished") : 0;
}

SB_EXPORT int slotbag_postgres_reset(struct slotbag *pool, const struct slotbag_lease *lease,
                                     int timeout_ms, const char **parameters)
{
    if (!parameters || timeout_ms < -1)
        return sb_fail(&sb_last_error, -EINVAL,
                       "slotbag_postgres_reset: parameters is NULL, or the timeout is below -1");
    struct sb_session *session = NULL;
    int rc = sb_connection_session(pool, lease, &session);
    if (rc < 0)
        return rc;
    if (session->is_ours) {
        *parameters = NULL;
        return 0;
    }
    if (!session->reset && !(session->reset = calloc(1, sizeof(*session->reset))))
        return fail(pool, -ENOMEM, "out of memory");
    if (!session->is_out_of_step) {
        session->is_out_of_step = true;
        session->reset->has_failed = !send_request(lease->fd, session->reset);
        if (session->reset->has_failed)
            return fail(pool, -ECONNRESET, "the connection was closed");
    }
    rc = await_reply(pool, lease->fd, session->reset, timeout_ms);
    if (rc < 0)
        return rc;
    session->is_out_of_step = false;
    session->is_ours = true;
    *parameters = session->reset->parameters.data;
    return 0;
}

SB_EXPORT int slotbag_postgres_tell(int driver_fd, const char *parameters)
{
    struct bytes reports = {0};
    for (const char *name = parameters; name && *name;) {
        const char *value = name + strlen(name) + 1;
        const char *next = value + strlen(value) + 1;
        if (!append_message(&reports, 'S', name, (size_t)(next - name)))
            return sb_fail(&sb_last_error, -E2BIG, "the server's parameters are too long");
        name = next;
    }
    SB_NO_CANCEL;
    int pair[2] = {-1, -1};
    int rc = socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) == 0 &&
                     send_all(pair[1], &reports) && dup3(pair[0], driver_fd, O_CLOEXEC) >= 0
                 ? 0
                 : sb_fail_errno(&sb_last_error, "cannot replace a driver's descriptor");
    sb_close(&pair[0]);
    sb_close(&pair[1]);
    return rc;
}
