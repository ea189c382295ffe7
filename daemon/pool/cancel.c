#include "daemon/pool/cancel.h"

#include <sys/param.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"
#include "daemon/os/user_names.h"

#define MAX_ANCESTORS 1024
#define FORCE_AGAIN_NS (250 * SB_MS)
#define FORCE_PASS_NS                                                                              \
    (10 * SB_MS) /* each job costs a search of /proc, so many are done in parts                    \
                  */

static uid_t recent_askers[16];

static struct sb_descendant known_as(const struct process *process)
{
    return process ? (struct sb_descendant){.pid = process->identity.pid,
                                            .start_ticks = process->identity.start_ticks}
                   : (struct sb_descendant){0};
}

/* The keeper named its parent as it joined. What has that PID and is the older is still that. */
static struct sb_descendant wrapper_of(const struct member *job)
{
    const struct identity *keeper = &job->process.process->identity;
    struct sb_proc proc;
    if (keeper->parent <= 0 || !sb_proc_read(keeper->parent, &proc) ||
        proc.start_ticks > keeper->start_ticks)
        return (struct sb_descendant){0};
    return (struct sb_descendant){.pid = keeper->parent, .start_ticks = proc.start_ticks};
}

struct sb_job_processes cancel_processes_of(const struct member *job)
{
    if (!sb_proc_is_ours())
        return (struct sb_job_processes){0};
    struct sb_descendant keeper = known_as(job->process.process);
    return (struct sb_job_processes){
        .keeper = keeper,
        .wrapper = wrapper_of(job),
        .command = known_as(job->command.process),
        .search = {job->entry.job_mark, job->entry.uid, keeper.start_ticks}};
}

/* How well a member fits a PID. An outer job's command may be an inner job's wrapper. */
enum fit {
    FITS_NOT,
    FITS_AS_DEAD, /* a process that has gone, but that status or a shell may still show */
    FITS_BY_MARK,
    FITS_AS_OWN,
    FITS_AS_COMMAND,
};

static bool is_living(const struct process *process, pid_t pid)
{
    return process && process->identity.pid == pid && process->state == PROCESS_RUNNING;
}

static enum fit fit_of(const struct member *member, pid_t pid, bool exists)
{
    const struct process *own = member->process.process;
    const struct process *command = member->command.process;
    if (is_living(command, pid))
        return FITS_AS_COMMAND;
    if (is_living(own, pid))
        return FITS_AS_OWN;
    if (!member_is_job(member))
        return FITS_NOT;
    if (own->identity.parent == pid && wrapper_of(member).pid)
        return FITS_AS_OWN;
    if (own->identity.pid == pid || own->identity.parent == pid ||
        (command && command->identity.pid == pid))
        return FITS_AS_DEAD;
    struct sb_job_search search = {member->entry.job_mark, member->entry.uid,
                                   own->identity.start_ticks};
    return exists && search.mark && own->state != PROCESS_RUNNING &&
                   sb_job_search_one(&search, &(struct sb_descendant){.pid = pid})
               ? FITS_BY_MARK
               : FITS_NOT;
}

static struct member *innermost_job_above(const struct pool *pool, pid_t pid)
{
    struct sb_proc proc;
    for (int depth = 0; depth < MAX_ANCESTORS && pid > 1 && sb_proc_read(pid, &proc); depth++) {
        pid = proc.parent;
        for (struct member *member = member_next(&pool->members, 0); member;
             member = member_next(member->all, member->index + 1))
            if (member_is_job(member) && is_living(member->process.process, pid))
                return member;
    }
    return NULL;
}

struct member *cancel_find_member(const struct pool *pool, pid_t pid)
{
    bool exists = sb_proc_read(pid, &(struct sb_proc){0});
    struct member *best = NULL;
    enum fit best_fit = FITS_NOT;
    for (struct member *member = member_next(&pool->members, 0); member;
         member = member_next(member->all, member->index + 1)) {
        enum fit fit = fit_of(member, pid, exists);
        if (fit > best_fit) {
            best = member;
            best_fit = fit;
        }
    }
    if (best_fit >= FITS_AS_OWN && member_is_job(best))
        return best;
    struct member *above = innermost_job_above(pool, pid);
    return above ? above : best;
}

/* Gives when the job must be seen to again. */
static int64_t force_if_due(struct member *job, int64_t now)
{
    struct sb_cancellation *order = &job->entry.cancellation;
    /* An earlier daemon may have had the clock of another time namespace. */
    if (order->force_ns > now + order->grace_ms * SB_MS)
        order->force_ns = now + order->grace_ms * SB_MS;
    if (now < order->force_ns)
        return order->force_ns;
    if (now < job->force_again_ns)
        return job->force_again_ns;
    if (sb_now_ns() - now > FORCE_PASS_NS)
        return now;
    struct sb_job_processes processes = cancel_processes_of(job);
    sb_job_cancel(&processes, true, false);
    /* What has outlasted SIGKILL for long is tried less often. */
    return job->force_again_ns = now + FORCE_AGAIN_NS + (now - order->force_ns) / 4;
}

static void force_overdue(struct timer *timer)
{
    int64_t now = sb_now_ns();
    int64_t next_ns = INT64_MAX;
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        for (struct member *member = member_next(&pool->members, 0); member;
             member = member_next(member->all, member->index + 1)) {
            int64_t due_ns =
                member->entry.cancellation.is_cancelled ? force_if_due(member, now) : INT64_MAX;
            next_ns = due_ns < next_ns ? due_ns : next_ns;
        }
    }
    if (next_ns != INT64_MAX)
        timer_start(timer, MAX(next_ns - now, FORCE_PASS_NS));
}

void cancellations_resume(void)
{
    static struct timer forcing = {.on_time = force_overdue};
    timer_start(&forcing, 0);
}

bool cancel_was_asked_by(uid_t uid)
{
    for (size_t i = 0; i < SB_LENGTH(recent_askers); i++)
        if (recent_askers[i] == uid)
            return true;
    return false;
}

int cancel_job(struct member *job, uid_t asker, uint32_t grace_ms, struct sb_error *error)
{
    struct member_entry entry = job->entry;
    struct sb_cancellation order = {.is_cancelled = true,
                                    .uid = asker,
                                    .grace_ms = grace_ms,
                                    .force_ns = sb_now_ns() + grace_ms * SB_MS};
    if (!entry.cancellation.is_cancelled || order.force_ns < entry.cancellation.force_ns)
        entry.cancellation = order;
    int rc = member_table_write(job->all->table, job->index, &entry, error);
    if (rc < 0)
        return rc;
    job->entry = entry;
    static size_t next;
    if (!cancel_was_asked_by(asker))
        recent_askers[next++ % SB_LENGTH(recent_askers)] = asker;
    log_line("pool %s: %s of user %s was cancelled by user %s", job->all->pool_name,
             member_name(job).text, user_text(job->entry.uid).text, user_text(asker).text);
    cancellations_resume();
    struct sb_job_processes processes = cancel_processes_of(job);
    return sb_job_cancel(&processes, false, false);
}
