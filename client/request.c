#include "client/request.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "client/autostart.h"
#include "client/fork_guard.h"
#include "shm/cleanup.h"
#include "shm/clock.h"

#define FIRST_PAUSE_NS (100 * SB_US)
#define LONGEST_PAUSE_NS (20 * SB_MS)
#define MAX_STARTS 8 /* a daemon that dies this often in one call is not going to answer */

/* By its record, so that it works while the daemon is down: 0, -ENOENT, or another failure. */
static int place_has_pool(const struct sb_place *place, const char *name, struct sb_error *error)
{
    SB_AUTO_CLOSE int directory = sb_place_open(place, error);
    if (directory < 0)
        return directory;
    char record[PATH_MAX];
    snprintf(record, sizeof(record), SB_POOLS_DIR "/%s" SB_RECORD_SUFFIX, name);
    if (faccessat(directory, record, F_OK, AT_EACCESS) < 0)
        return sb_fail_errno(error, "cannot look for pool '%s' in %s", name, place->path);
    return 0;
}

/* Leaves the place at the user's own if no daemon has the pool. */
static int locate(struct sb_call *call, enum sb_op op, const char *name, struct sb_error *error)
{
    int rc = sb_check_name(name, error);
    if (rc < 0)
        return rc;
    *call = (struct sb_call){.request = {.protocol = SB_PROTOCOL, .op = (uint16_t)op}};
    snprintf(call->request.name, sizeof(call->request.name), "%s", name);
    rc = sb_place_own(&call->place, error);
    if (rc == 0)
        rc = place_has_pool(&call->place, name, error);
    if (rc != -ENOENT || call->place.kind != SB_USER_PLACE)
        return rc;
    struct sb_place system;
    sb_place_system(&system);
    if (place_has_pool(&system, name, error) < 0)
        return -ENOENT;
    call->place = system;
    return 0;
}

/* The same words whether there is none, or a daemon will not say that there is. */
static int no_such_pool(const char *name, struct sb_error *error)
{
    struct sb_place own;
    if (sb_place_own(&own, error) == 0)
        sb_fail(error, 0, "there is no pool '%s' in %s%s", name, own.path,
                own.kind == SB_USER_PLACE ? " or " SB_SYSTEM_DIR : "");
    return -ENOENT;
}

int sb_call_existing(struct sb_call *call, enum sb_op op, const char *name, struct sb_error *error)
{
    struct sb_error cause;
    int rc = locate(call, op, name, &cause);
    if (rc == -ENOENT)
        return no_such_pool(name, error);
    return rc < 0 ? sb_fail(error, rc, "%s", cause.text) : 0;
}

int sb_call_creating(struct sb_call *call, enum sb_op op, const char *name,
                     const struct sb_settings *settings, struct sb_error *error)
{
    struct sb_error cause;
    int rc = locate(call, op, name, &cause);
    if (rc < 0 && rc != -ENOENT)
        return sb_fail(error, rc, "%s", cause.text);
    if (call->place.kind == SB_SYSTEM_PLACE)
        return sb_fail(error, -EEXIST,
                       "the system's daemon has a pool '%s', which a pool of your own would hide; "
                       "use it without settings, or choose another name",
                       name);
    call->settings = settings;
    return 0;
}

int sb_connect(const struct sb_place *place, struct sb_error *error)
{
    SB_AUTO_CLOSE int directory = sb_place_open(place, error);
    if (directory < 0)
        return directory;
    struct sockaddr_un address = sb_place_socket(place, directory);
    SB_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof(address)) < 0)
        return sb_fail_errno(error, "cannot reach the daemon in %s", place->path);
    return sb_take_fd(&fd);
}

static int send_request(int socket, const struct sb_request *request, char *packed, size_t length)
{
    struct iovec parts[] = {{(void *)request, sizeof(*request)}, {packed, length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = SB_LENGTH(parts)};
    return sendmsg(socket, &message, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

/*
 * Ties the member's lock to this address space: no child inherits the mapping, and no closing of
 * descriptors ends it. The fork guard keeps the descriptor from children in the meantime.
 */
static int pin_lock(struct sb_answer *answer, bool keep_descriptor)
{
    void *page = mmap(NULL, 1, PROT_NONE, MAP_SHARED, answer->fds[SB_FD_LOCK], 0);
    int rc = page == MAP_FAILED || madvise(page, 1, MADV_DONTFORK) < 0 ? -errno : 0;
    if (rc == 0)
        answer->lock_page = page;
    else if (page != MAP_FAILED)
        munmap(page, 1);
    if (rc < 0 || !keep_descriptor)
        sb_close(&answer->fds[SB_FD_LOCK]);
    return rc;
}

static int receive_answer(int socket, const struct sb_request *request, struct sb_answer *answer,
                          struct sb_error *error)
{
    struct sb_reply *reply = &answer->reply;
    sb_fork_guard_lock();
    ssize_t length = sb_receive_reply(socket, reply, answer->fds);
    bool understood = length == sizeof(*reply) && reply->protocol == SB_PROTOCOL;
    int rc = length < 0 ? (int)length : 0;
    if (understood && reply->status == 0 && request->op == SB_OP_JOIN)
        rc = pin_lock(answer, request->flags & SB_REQUEST_JOB);
    sb_fork_guard_unlock();

    if (length == 0 || rc == -ECONNRESET || rc == -EAGAIN)
        return sb_fail(error, SB_TRY_AGAIN, "the daemon hung up");
    if (rc < 0)
        return sb_fail(error, rc, "cannot take the daemon's answer: %s", strerrordesc_np(-rc));
    if (!understood && request->op == SB_OP_SHUTDOWN && length >= 8 && reply->status == 0)
        return 0;
    if (!understood)
        return sb_fail(error, -EPROTO,
                       "the daemon has layout version %u, and this client %u; after an upgrade, "
                       "run `slotbag shutdown`",
                       reply->protocol & 0xffff, SB_LAYOUT_VERSION);
    if (reply->status == -ENOENT && !*reply->message.text)
        return no_such_pool(request->name, error);
    reply->message.text[sizeof(reply->message.text) - 1] = '\0';
    return reply->status < 0 ? sb_fail(error, reply->status, "%s", reply->message.text) : 0;
}

struct attempt {
    const struct sb_call *call;
    char *packed;
    size_t length;
    int64_t deadline_ns;
    int starts;
};

/* SB_TRY_AGAIN if nobody listens yet, but somebody should soon. */
static int reach_daemon(struct attempt *attempt, struct sb_error *error)
{
    const struct sb_place *place = &attempt->call->place;
    int fd = sb_connect(place, error);
    if (fd != -ENOENT && fd != -ECONNREFUSED)
        return fd == -EAGAIN ? SB_TRY_AGAIN : fd;
    if (sb_daemon_is_running(place))
        return SB_TRY_AGAIN;
    if (attempt->call->never_start)
        return fd;
    if (!sb_may_start_daemon(place))
        return SB_TRY_AGAIN;
    if (attempt->starts++ == MAX_STARTS)
        return sb_fail(error, -ECONNREFUSED, "the daemon keeps dying; see %s/" SB_LOG_FILE,
                       place->path);
    int rc = sb_start_daemon(place, sb_ms_until(attempt->deadline_ns), error);
    if (rc < 0)
        return rc;
    fd = sb_connect(place, error);
    return fd == -ENOENT || fd == -ECONNREFUSED || fd == -EAGAIN ? SB_TRY_AGAIN : fd;
}

static int ask_once(struct attempt *attempt, struct sb_answer *answer, struct sb_error *error)
{
    const struct sb_call *call = attempt->call;
    SB_AUTO_CLOSE int socket = reach_daemon(attempt, error);
    if (socket < 0)
        return socket;
    int rc = send_request(socket, &call->request, attempt->packed, attempt->length);
    if (rc < 0)
        return sb_fail(error, rc == -EPIPE || rc == -ECONNRESET ? SB_TRY_AGAIN : rc,
                       "cannot send to the daemon: %s", strerrordesc_np(-rc));
    struct pollfd readable = {.fd = socket, .events = POLLIN};
    if (TEMP_FAILURE_RETRY(poll(&readable, 1, sb_ms_until(attempt->deadline_ns))) <= 0)
        return sb_fail(error, -ETIMEDOUT, "the daemon in %s does not answer", call->place.path);
    rc = receive_answer(socket, &call->request, answer, error);
    if (rc < 0)
        sb_close_fds(answer->fds);
    return rc;
}

static int ask(struct attempt *attempt, struct sb_answer *answer, struct sb_error *error)
{
    for (int64_t pause_ns = FIRST_PAUSE_NS;;
         pause_ns += pause_ns < LONGEST_PAUSE_NS ? pause_ns : 0) {
        int rc = ask_once(attempt, answer, error);
        if (rc != SB_TRY_AGAIN)
            return rc;
        if (!sb_ms_until(attempt->deadline_ns))
            return -ETIMEDOUT;
        struct timespec pause = sb_timespec(pause_ns);
        nanosleep(&pause, NULL);
    }
}

/* Reserving memory is the slow part of making a pool: allow it 50 MB a second. */
static int64_t time_allowed_ns(const struct sb_call *call)
{
    int64_t allowed_ns = (call->timeout_ms ? call->timeout_ms : SB_CALL_TIMEOUT_MS) * SB_MS;
    if (call->settings)
        allowed_ns += (int64_t)(call->settings->number[SB_SET_SIZE] *
                                call->settings->number[SB_SET_SLOTS] * 20);
    return allowed_ns;
}

int sb_call(const struct sb_call *call, struct sb_answer *answer, struct sb_error *error)
{
    *answer = (struct sb_answer){.fds = {-1, -1, -1}};
    SB_AUTO_FREE char *packed = NULL;
    int length = call->settings ? sb_settings_pack(call->settings, &packed, error) : 0;
    if (length < 0)
        return length;
    struct attempt attempt = {.call = call,
                              .packed = packed,
                              .length = (size_t)length,
                              .deadline_ns = sb_now_ns() + time_allowed_ns(call)};
    struct sb_error cause = {""};
    int cancel_state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    int rc = ask(&attempt, answer, &cause);
    pthread_setcancelstate(cancel_state, NULL);
    if (rc < 0)
        *error = cause;
    return rc;
}

void sb_notify(const struct sb_place *place, const struct sb_request *about)
{
    struct sb_request request = *about;
    request.op = SB_OP_NOTIFY;
    struct sb_error ignored;
    int cancel_state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    int socket = sb_connect(place, &ignored);
    if (socket >= 0)
        send_request(socket, &request, NULL, 0);
    sb_close(&socket);
    pthread_setcancelstate(cancel_state, NULL);
}
