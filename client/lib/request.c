#include "client/lib/request.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "client/lib/autostart.h"
#include "client/lib/creations.h"
#include "client/lib/fork_guard.h"
#include "common/allocate.h"
#include "common/clock.h"
#include "common/environment.h"
#include "common/retry.h"
#include "common/strerror.h"
#include "common/text.h"

#define FIRST_PAUSE_NS (100 * SB_US)
#define LONGEST_PAUSE_NS (20 * SB_MS)
#define DELAY_NS (2 * SB_SECOND) /* longer than a restart of the daemon */
#define IN_USE_NS SB_SECOND      /* a guard outlasts its pool's last member by a moment */
#define MAX_STARTS 8 /* a daemon that dies this often in one call is not going to answer */

/* After a reboot only the backup has the record, until a daemon has started. */
static int has_pool(const struct sb_run_dir *run_dir, const char *name, struct sb_error *error)
{
    int rc = sb_run_dir_has_pool(run_dir, name, error);
    struct sb_run_dir backup;
    struct sb_error ignored;
    return rc == -ENOENT && sb_run_dir_backup(run_dir, &backup) &&
                   sb_run_dir_has_pool(&backup, name, &ignored) == 0
               ? 0
               : rc;
}

/* Two pools of one name would lend the same things, each as if it were the only one. */
static int check_not_in_both(const char *name, struct sb_error *error)
{
    struct sb_run_dir system;
    struct sb_run_dir user;
    struct sb_error ignored;
    sb_run_dir_system(&system);
    if (sb_run_dir_has_pool(&system, name, &ignored) < 0)
        return 0;
    sb_run_dir_user(&user);
    if (has_pool(&user, name, &ignored) < 0)
        return 0;
    return sb_fail(error, -EEXIST,
                   "you have a pool '%s' of your own, and so has the system's daemon; to use the "
                   "system's, run `slotbag destroy %s` and let the holders of yours finish",
                   name, name);
}

/* If no daemon has the pool, the call is left with the first run directory that was tried. */
static int locate(struct sb_call *call, enum sb_op op, const char *name, bool *is_systems,
                  struct sb_error *error)
{
    int rc = sb_check_name(name, error);
    if (rc < 0)
        return rc;
    *call = (struct sb_call){.request = {.protocol = SB_PROTOCOL, .op = (uint16_t)op}};
    snprintf(call->request.name, sizeof(call->request.name), "%s", name);
    rc = sb_run_dir_own(&call->run_dir, error);
    bool would_use =
        op == SB_OP_JOIN || (op == SB_OP_CREATE && call->run_dir.kind == SB_USER_RUN_DIR);
    if (rc == 0 && would_use && call->run_dir.kind != SB_NAMED_RUN_DIR)
        rc = check_not_in_both(name, error);
    if (rc == 0)
        rc = has_pool(&call->run_dir, name, error);
    if (rc != -ENOENT || call->run_dir.kind != SB_USER_RUN_DIR)
        return rc;
    struct sb_run_dir system;
    sb_run_dir_system(&system);
    if (has_pool(&system, name, error) < 0)
        return -ENOENT;
    call->run_dir = system;
    *is_systems = true;
    return 0;
}

/* The message is the same whether there is no such pool, or a daemon hides it from the caller. */
static int no_such_pool(const char *name, struct sb_error *error)
{
    struct sb_run_dir own;
    if (sb_run_dir_own(&own, error) == 0)
        sb_fail(error, 0, "there is no pool '%s' in %s%s", name, own.path,
                own.kind == SB_USER_RUN_DIR ? " or " SB_SYSTEM_DIR : "");
    return -ENOENT;
}

int sb_call_existing(struct sb_call *call, enum sb_op op, const char *name, struct sb_error *error)
{
    struct sb_error cause;
    int rc = locate(call, op, name, &(bool){false}, &cause);
    if (rc == -ENOENT)
        return op == SB_OP_JOIN && sb_creation_exists(call) ? 0 : no_such_pool(name, error);
    return rc < 0 ? sb_fail(error, rc, "%s", cause.text) : 0;
}

int sb_call_creating(struct sb_call *call, enum sb_op op, const char *name,
                     const struct sb_settings *settings, struct sb_error *error)
{
    struct sb_error cause;
    bool is_systems = false;
    int rc = locate(call, op, name, &is_systems, &cause);
    if (rc < 0 && rc != -ENOENT)
        return sb_fail(error, rc, "%s", cause.text);
    if (is_systems)
        return sb_fail(error, -EEXIST,
                       "the system's daemon has a pool '%s', which a pool of your own would hide; "
                       "leave the settings out to use that pool, or choose another name",
                       name);
    call->settings = settings;
    return 0;
}

/* A connected socket, or a negative errno. Starts nothing. */
int sb_identify_daemon(const struct sb_run_dir *run_dir, struct ucred *daemon)
{
    SB_AUTO_CLOSE int socket = sb_run_dir_connect(run_dir, &(struct sb_error){""});
    if (socket < 0)
        return socket;
    socklen_t size = sizeof(*daemon);
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, daemon, &size) < 0 ? -errno : 0;
}

/* What follows a request. */
struct payload {
    struct iovec command;
    struct sb_environment environment;
    char *settings;
    size_t settings_length;
};

static int send_request(int socket, struct sb_control_request request,
                        const struct payload *payload)
{
    request.environment_length = payload->environment.length;
    request.command_length = (uint32_t)payload->command.iov_len;
    struct iovec parts[] = {{&request, sizeof(request)},
                            payload->command,
                            {payload->environment.bytes, payload->environment.length},
                            {payload->settings, payload->settings_length}};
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

static int receive_answer(int socket, const struct sb_control_request *request,
                          struct sb_answer *answer, struct sb_error *error)
{
    struct sb_control_reply *reply = &answer->reply;
    sb_fork_guard_lock();
    ssize_t length = sb_receive_reply(socket, reply, answer->fds);
    bool understood = length == sizeof(*reply) && reply->protocol == SB_PROTOCOL;
    int rc = length < 0 ? (int)length : 0;
    if (understood && reply->status == 0 && request->op == SB_OP_JOIN)
        rc = pin_lock(answer, request->flags & SB_REQUEST_JOB);
    sb_fork_guard_unlock();

    if (length == 0 || rc == -ECONNRESET || rc == -EAGAIN)
        return sb_fail(error, SB_TRY_AGAIN, "the daemon closed the connection without answering");
    if (rc < 0)
        return sb_fail(error, rc, "cannot read the daemon's answer: %s", strerrordesc_np(-rc));
    if (!understood && request->op == SB_OP_SHUTDOWN && length >= 8 && reply->status == 0)
        return 0;
    if (!understood)
        return sb_fail(error, -EPROTO,
                       "the daemon and this program are from different releases (layout version %u "
                       "and %u); after an upgrade, "
                       "run `slotbag shutdown`",
                       reply->protocol & 0xffff, SB_LAYOUT_VERSION);
    if (reply->status == -ENOENT && !*reply->message.text)
        return no_such_pool(request->name, error);
    reply->message.text[sizeof(reply->message.text) - 1] = '\0';
    return reply->status < 0 ? sb_fail(error, reply->status, "%s", reply->message.text) : 0;
}

struct attempt {
    const struct sb_call *call;
    struct payload payload;
    int64_t began_ns;
    int64_t deadline_ns;
    int starts;
    bool has_reported_delay;
};

static bool has_lasted(const struct attempt *attempt, int64_t ns)
{
    return sb_now_ns() - attempt->began_ns >= ns;
}

static void report_delay(struct attempt *attempt, const struct sb_error *cause)
{
    if (!attempt->call->on_delay || attempt->has_reported_delay || !has_lasted(attempt, DELAY_NS))
        return;
    attempt->has_reported_delay = true;
    attempt->call->on_delay(cause->text);
}

int sb_explain_absence(const struct sb_run_dir *run_dir, int code, struct sb_error *error)
{
    if (run_dir->kind == SB_SYSTEM_RUN_DIR)
        return sb_fail(error, code,
                       "the system's daemon is not running; as root, `systemctl start slotbagd` "
                       "starts it");
    return sb_fail(error, code,
                   "the daemon in %s is not running, and does not start on demand; start it the "
                   "way it was started before",
                   run_dir->path);
}

/* SB_TRY_AGAIN if nobody listens yet, but somebody should soon. */
static int connect_or_start(struct attempt *attempt, struct sb_error *error)
{
    const struct sb_run_dir *run_dir = &attempt->call->run_dir;
    int fd = sb_run_dir_connect(run_dir, error);
    if (fd != -ENOENT && fd != -ECONNREFUSED)
        return fd == -EAGAIN ? SB_TRY_AGAIN : fd;
    if (sb_daemon_is_running(run_dir))
        return SB_TRY_AGAIN;
    if (attempt->call->never_start)
        return fd;
    if (!sb_may_start_daemon(run_dir))
        return sb_explain_absence(run_dir,
                                  attempt->call->interactive && has_lasted(attempt, DELAY_NS)
                                      ? -ECONNREFUSED
                                      : SB_TRY_AGAIN,
                                  error);
    if (attempt->starts++ == MAX_STARTS)
        return sb_fail(error, -ECONNREFUSED, "the daemon keeps dying; see %s/" SB_LOG_FILE,
                       run_dir->path);
    int rc = sb_start_daemon(run_dir, sb_ms_until(attempt->deadline_ns), error);
    if (rc < 0)
        return rc;
    fd = sb_run_dir_connect(run_dir, error);
    return fd == -ENOENT || fd == -ECONNREFUSED || fd == -EAGAIN ? SB_TRY_AGAIN : fd;
}

static bool is_readable_by(int socket, int64_t deadline_ns)
{
    struct pollfd readable = {.fd = socket, .events = POLLIN};
    return TEMP_FAILURE_RETRY(poll(&readable, 1, sb_ms_until(deadline_ns))) > 0;
}

static bool await_answer(struct attempt *attempt, int socket, struct sb_error *error)
{
    int64_t delayed_ns = attempt->began_ns + DELAY_NS;
    if (is_readable_by(socket,
                       delayed_ns < attempt->deadline_ns ? delayed_ns : attempt->deadline_ns))
        return true;
    sb_fail(error, 0, "the daemon in %s does not answer", attempt->call->run_dir.path);
    report_delay(attempt, error);
    return is_readable_by(socket, attempt->deadline_ns);
}

static int ask_once(struct attempt *attempt, struct sb_answer *answer, struct sb_error *error)
{
    const struct sb_call *call = attempt->call;
    SB_AUTO_CLOSE int socket = connect_or_start(attempt, error);
    if (socket < 0)
        return socket;
    int rc = send_request(socket, call->request, &attempt->payload);
    if (rc < 0)
        return sb_fail(error, rc == -EPIPE || rc == -ECONNRESET ? SB_TRY_AGAIN : rc,
                       "cannot send to the daemon: %s", strerrordesc_np(-rc));
    if (!await_answer(attempt, socket, error))
        return -ETIMEDOUT;
    rc = receive_answer(socket, &call->request, answer, error);
    if (rc < 0)
        sb_close_fds(answer->fds);
    return rc;
}

/* A temporary pool's last run may take as long to end as its tokens take to destroy. */
static void allow_for_last_run(struct attempt *attempt, struct sb_control_reply *reply)
{
    if (reply->status == SB_TRY_AGAIN && reply->membership.is_temporary &&
        !attempt->call->timeout_ms && !has_lasted(attempt, SB_DESTROY_TIMEOUT_MS * SB_MS))
        attempt->deadline_ns = sb_now_ns() + SB_CALL_TIMEOUT_MS * SB_MS;
    reply->status = 0;
}

static int ask(struct attempt *attempt, struct sb_answer *answer, struct sb_error *error)
{
    for (int64_t pause_ns = FIRST_PAUSE_NS;;
         pause_ns += pause_ns < LONGEST_PAUSE_NS ? pause_ns : 0) {
        int rc = ask_once(attempt, answer, error);
        if (rc != SB_TRY_AGAIN && (rc != -EADDRINUSE || has_lasted(attempt, IN_USE_NS)))
            return rc;
        allow_for_last_run(attempt, &answer->reply);
        if (!sb_ms_until(attempt->deadline_ns))
            return rc == SB_TRY_AGAIN ? -ETIMEDOUT : rc;
        report_delay(attempt, error);
        struct timespec pause = sb_timespec(pause_ns);
        nanosleep(&pause, NULL);
    }
}

static int pack(const struct sb_call *call, struct payload *payload, struct sb_error *error)
{
    int length = sb_settings_pack(call->settings, &payload->settings, error);
    if (length < 0)
        return length;
    payload->settings_length = (size_t)length;
    payload->environment = call->environment;
    return call->environment.bytes
               ? 0
               : sb_environment_capture_for(call->settings, &payload->environment, error);
}

static int exchange(const struct sb_call *call, struct sb_answer *answer, struct sb_error *error)
{
    *answer = (struct sb_answer){.fds = {SB_NO_FDS}};
    struct attempt attempt = {
        .call = call, .payload.command = call->command, .began_ns = sb_now_ns()};
    attempt.deadline_ns =
        attempt.began_ns + (call->timeout_ms ? call->timeout_ms : SB_CALL_TIMEOUT_MS) * SB_MS;
    int rc = call->settings ? pack(call, &attempt.payload, error) : 0;
    if (rc == 0)
        rc = ask(&attempt, answer, error);
    free(attempt.payload.settings);
    if (!call->environment.bytes)
        free(attempt.payload.environment.bytes);
    return rc;
}

/* If the daemon never hears of it, each buffer's first holder makes sure that it is reserved. */
static int reserve_buffers(const struct sb_call *call, struct sb_answer *answer,
                           struct sb_error *error)
{
    const struct sb_reservation *asked = &answer->reply.reservation;
    struct sb_call next = {.run_dir = call->run_dir, .request = call->request};
    next.request.op = SB_OP_RESERVED;
    next.request.pool_id = asked->pool_id;
    next.request.index = asked->slots;
    int rc = 0;
    if (!sb_allocate(answer->fds[SB_FD_DATA], asked->offset, asked->length)) {
        rc = sb_fail_errno(error, "pool '%s': it does not fit: cannot reserve %s",
                           call->request.name, sb_size_text(asked->length).text);
        next.request.op = SB_OP_DESTROY;
        next.request.flags = SB_REQUEST_FORCE;
    }
    if (rc < 0 && answer->lock_page)
        munmap(answer->lock_page, 1);
    if (rc < 0 || call->request.op != SB_OP_JOIN)
        sb_close_fds(answer->fds);
    if (rc == 0 || answer->reply.made_pool)
        exchange(&next, &(struct sb_answer){0}, &(struct sb_error){""});
    return rc;
}

int sb_call(const struct sb_call *call, struct sb_answer *answer, struct sb_error *error)
{
    struct sb_error cause = {""};
    SB_NO_CANCEL;
    int rc = exchange(call, answer, &cause);
    SB_AUTO_CLOSE int hold =
        call->request.op == SB_OP_CREATE ? sb_take_fd(&answer->fds[SB_FD_SEGMENT]) : -1;
    if (rc == 0 && answer->reply.protocol == SB_PROTOCOL && answer->reply.reservation.length)
        rc = reserve_buffers(call, answer, &cause);
    if (rc == 0 && hold >= 0)
        rc = sb_creation_add(call, hold, &cause);
    while (rc == 0 && call->request.op == SB_OP_DESTROY && sb_creation_exists(call))
        sb_forget_creation(call);
    if (rc < 0)
        *error = cause;
    return rc;
}

void sb_notify(const struct sb_run_dir *run_dir, const struct sb_control_request *about)
{
    struct sb_control_request request = *about;
    request.op = SB_OP_NOTIFY;
    SB_NO_CANCEL;
    SB_AUTO_CLOSE int socket = sb_run_dir_connect(run_dir, &(struct sb_error){""});
    if (socket >= 0)
        send_request(socket, request, &(struct payload){0});
}

void sb_ensure_daemon(const struct sb_call *call)
{
    struct sb_error ignored;
    SB_NO_CANCEL;
    if (sb_may_start_daemon(&call->run_dir) && !sb_daemon_is_running(&call->run_dir) &&
        sb_run_dir_has_pool(&call->run_dir, call->request.name, &ignored) == 0)
        sb_start_daemon(&call->run_dir, 0, &ignored);
}
