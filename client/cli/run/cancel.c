#include "client/cli/run/cancel.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include "client/cli/cli.h"
#include "common/clock.h"

#define LOOK_MS 500 /* for an order, if the daemon may be unable to signal us */
#define NAME_MS 200

static struct {
    int lock_fd;
    off_t offset;
    int channel;
    bool is_announced;
    bool is_cancelled;
    int64_t force_ns;
} watch = {.lock_fd = -1, .channel = -1};

void cancel_watch(int lock_fd, uint32_t member, int channel)
{
    watch.lock_fd = lock_fd;
    watch.offset =
        ((off_t)member + 1) * SB_MEMBER_ENTRY_SIZE - (off_t)sizeof(struct sb_cancellation);
    watch.channel = channel;
}

void cancel_announce(const struct job *job, uid_t canceller)
{
    watch.is_announced = true;
    struct sb_call call = job_call(job, SB_OP_DIAGNOSE, NAME_MS);
    call.request.index = SB_TOPIC_USER;
    call.request.generation = canceller;
    struct sb_answer answer;
    if (sb_call(&call, &answer, &(struct sb_error){""}) == 0 && *answer.reply.message.text)
        cli_say("'%s' was cancelled by %s (uid %u)", job->command[0], answer.reply.message.text,
                canceller);
    else
        cli_say("'%s' was cancelled by uid %u", job->command[0], canceller);
}

/* True once, when it finds the order. */
static bool take_order(const struct job *job)
{
    struct sb_cancellation order;
    if (watch.is_cancelled ||
        pread(watch.lock_fd, &order, sizeof(order), watch.offset) != sizeof(order) ||
        !order.is_cancelled)
        return false;
    watch.is_cancelled = true;
    watch.force_ns = sb_now_ns() + order.grace_ms * SB_MS;
    if (watch.channel >= 0) {
        job_event_send(watch.channel,
                       &(struct job_event){.kind = JOB_CANCELLED, .number = (int)order.uid}, NULL);
        job_signal_wrapper(job, SIGCONT);
    } else if (!watch.is_announced) {
        cancel_announce(job, order.uid);
    }
    return true;
}

void cancel_check_before_start(const struct job *job)
{
    if (take_order(job))
        _exit(128 + SIGTERM);
}

int cancel_due_ms(void)
{
    if (watch.is_cancelled)
        return sb_now_ns() < watch.force_ns ? sb_ms_until(watch.force_ns) + 1 : LOOK_MS;
    static int due_ms;
    struct stat table; /* it is the daemon's */
    if (!due_ms)
        due_ms = fstat(watch.lock_fd, &table) == 0 && table.st_uid && table.st_uid != getuid()
                     ? LOOK_MS
                     : -1;
    return due_ms;
}

bool cancel_or_readable(const struct job *job, int fd, int timeout_ms)
{
    sigset_t waker = signal_set(SIGCHLD, SIGCHLD);
    SB_AUTO_CLOSE int signals = signalfd(-1, &waker, SFD_CLOEXEC | SFD_NONBLOCK);
    struct pollfd ready[] = {{.fd = fd, .events = POLLIN}, {.fd = signals, .events = POLLIN}};
    do {
        if (ready[1].revents)
            sigtimedwait(&waker, NULL, &(struct timespec){0});
        cancel_check_before_start(job);
        poll(ready, SB_LENGTH(ready), timeout_ms < 0 ? cancel_due_ms() : timeout_ms);
    } while (!ready[0].revents && timeout_ms < 0);
    return ready[0].revents;
}

bool cancel_check(struct job *job)
{
    bool had_sigterm = watch.is_announced; /* from the keeper, before that was killed */
    if (take_order(job) && !had_sigterm)
        job_signal_tree(job, SIGTERM);
    if (watch.is_cancelled && sb_now_ns() >= watch.force_ns) {
        job->abandoned = true;
        job_signal_tree(job, SIGKILL);
    }
    return watch.is_cancelled;
}
