/*
 * Clearing another process's session from a PostgreSQL connection, in one round trip.
 *
 *   sent                                expected
 *   Parse, Bind, Execute (DISCARD ALL)  ParseComplete, BindComplete, CommandComplete
 *   FunctionCall (setseed)              FunctionCallResponse, ReadyForQuery
 *   FunctionCall (pg_conf_load_time)    FunctionCallResponse, ReadyForQuery
 *
 * DISCARD ALL keeps the seed of random(), which the last holder may have chosen. With no Sync after
 * it, the server skips the calls if it fails. Any other reply means that the last holder left
 * something unfinished. The reply is read here because libpq would take it for the result of the
 * holder's first query.
 *
 * The server reports a parameter only when it changes, and to whoever holds the connection then, so
 * a driver that was away may believe anything. After DISCARD ALL the values are always the same,
 * until the server reloads its configuration. So they are asked for, in a second round trip, only
 * when the time of that is new to us. Asking every time would triple the server's work.
 */
#include <arpa/inet.h>
#include <endian.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/random.h>

#include "client/lib/connections.h"
#include "client/lib/fork_guard.h"
#include "common/clock.h"

#define DISCARD "DISCARD ALL"
#define HEADER_SIZE 5u /* a type, and a length that counts itself */
#define BUFFER_SIZE 4096u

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

/* The reset's replies; then, for each name, RowDescription, DataRow and CommandComplete. */
#define RESET_REPLIES "12CVZVZ"
#define LOAD_TIME_STEP 5u
#define SHOW_REPLIES "TDC"
#define FIRST_SHOW_STEP (sizeof(RESET_REPLIES) - 1)
#define STEPS_OF_A_SHOW (sizeof(SHOW_REPLIES) - 1)
#define LAST_SHOW_STEP (FIRST_SHOW_STEP + STEPS_OF_A_SHOW * SB_LENGTH(names))

struct bytes {
    size_t length;
    char data[BUFFER_SIZE];
};

struct sb_postgres_reset {
    size_t step;             /* how many of the expected messages have come */
    size_t steps;            /* how many have been asked for */
    size_t to_skip;          /* the rest of a message that we do not want */
    bool has_failed;         /* for good */
    char load_time[12];      /* as the server sent it, after its length */
    struct bytes parameters; /* as of then; empty until they have been asked for */
    struct bytes received;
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

static bool append_reseeding(struct bytes *request)
{
    /* The function's number, 1599; one binary argument, of 8 bytes; a binary result. */
    char call[] = "\0\0\x06\x3f"
                  "\0\1\0\1"
                  "\0\1\0\0\0\x08"
                  "ARGUMENT"
                  "\0\1";
    int64_t number = 0;
    if (getrandom(&number, sizeof(number), GRND_INSECURE) != sizeof(number))
        return false;
    union {
        double value; /* from -1 to 1 */
        uint64_t bits;
    } seed = {(double)number / 0x1p63};
    uint64_t sent = htobe64(seed.bits);
    memcpy(call + sizeof(call) - sizeof("ARGUMENT\0\1"), &sent, sizeof(sent));
    return append_message(request, 'F', call, sizeof(call) - 1);
}

static bool send_reset(int fd, struct sb_postgres_reset *reset)
{
    static const char parse[] = "\0" DISCARD "\0\0"; /* unnamed, with no parameters */
    static const char zeroes[8];                     /* unnamed, and with nothing else */
    /* The function's number, 2034, which is fixed; no arguments; a binary result. */
    static const char call[] = "\0\0\x07\xf2"
                               "\0\0\0\0"
                               "\0\1";
    struct bytes request;
    request.length = 0;
    append_message(&request, 'P', parse, sizeof(parse));
    append_message(&request, 'B', zeroes, 8);
    append_message(&request, 'E', zeroes, 5);
    if (!append_reseeding(&request))
        return false;
    append_message(&request, 'F', call, sizeof(call) - 1);
    reset->step = 0;
    reset->steps = FIRST_SHOW_STEP;
    return send_all(fd, &request);
}

static bool send_shows(int fd, struct sb_postgres_reset *reset)
{
    struct bytes query = {0};
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        append(&query, ";SHOW ", strlen(";SHOW "));
        append(&query, names[i], strlen(names[i]));
    }
    struct bytes request = {0};
    append_message(&request, 'Q', query.data, query.length + 1);
    reset->steps = LAST_SHOW_STEP + 1;
    return send_all(fd, &request);
}

static char expected_type(size_t step)
{
    if (step < FIRST_SHOW_STEP)
        return RESET_REPLIES[step];
    if (step < LAST_SHOW_STEP)
        return SHOW_REPLIES[(step - FIRST_SHOW_STEP) % STEPS_OF_A_SHOW];
    return 'Z';
}

static bool take_load_time(struct sb_postgres_reset *reset, const char *body, size_t length)
{
    if (length != sizeof(reset->load_time))
        return false;
    if (memcmp(reset->load_time, body, length) != 0)
        reset->parameters.length = 0;
    memcpy(reset->load_time, body, length);
    return true;
}

static bool take_row(struct bytes *list, const char *name, const char *body, size_t length)
{
    const size_t head = 6; /* the number of columns, and the length of the only one */
    return length >= head && number_at(body + 2) == length - head &&
           !memchr(body + head, '\0', length - head) && append(list, name, strlen(name) + 1) &&
           append(list, body + head, length - head) && append(list, "", 1);
}

static bool take_message(struct sb_postgres_reset *reset, char type, const char *body,
                         size_t length)
{
    size_t step = reset->step++;
    if (type == 'V')
        return step != LOAD_TIME_STEP || take_load_time(reset, body, length);
    if (type == 'D')
        return take_row(&reset->parameters, names[(step - FIRST_SHOW_STEP) / STEPS_OF_A_SHOW], body,
                        length);
    if (type == 'C' && step < FIRST_SHOW_STEP)
        return length == sizeof(DISCARD) && memcmp(body, DISCARD, length) == 0;
    return type != 'Z' || (length == 1 && *body == 'I');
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
        if (left && reset->step == reset->steps)
            return false;
        if (left < HEADER_SIZE)
            break;
        size_t size = 1 + (size_t)number_at(at + 1);
        bool is_wanted = *at != 'A' && *at != 'N' && *at != 'S';
        if (size < HEADER_SIZE ||
            (is_wanted && (*at != expected_type(reset->step) || size > BUFFER_SIZE)))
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
    while (!reset->has_failed && reset->step < reset->steps) {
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
        if (!reset->has_failed && reset->step == reset->steps && !reset->parameters.length)
            reset->has_failed = !send_shows(fd, reset);
    }
    return reset->has_failed
               ? fail(pool, -EPROTO, "that holder left a query or a transaction unfinished")
               : 0;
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
        session->reset->has_failed = !send_reset(lease->fd, session->reset);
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
