#include "daemon/api/events.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "common/report.h"
#include "common/text.h"
#include "daemon/api/job_history.h"
#include "daemon/api/tracing.h"
#include "daemon/kind/value.h"
#include "daemon/os/log.h"
#include "daemon/os/user_names.h"
#include "daemon/pool/observer.h"

struct phrase {
    char text[400];
};

/* A pool's observer_data. */
struct history {
    uint64_t count;
    struct death ring[SB_DEATHS_KEPT];
};

static void add_to_history(const struct member *member, uint32_t reclaimed, const char *description)
{
    struct pool *pool = pool_of(member);
    if (!pool->observer_data && !(pool->observer_data = calloc(1, sizeof(struct history))))
        return;
    struct history *history = pool->observer_data;
    struct identity shown = member_shown_as(member);
    struct death *death = &history->ring[history->count++ % SB_DEATHS_KEPT];
    *death = (struct death){.at_ns = sb_now_ns(),
                            .pid = (uint32_t)shown.pid,
                            .reclaimed = reclaimed,
                            .uid = member->entry.uid};
    memcpy(death->label, member->entry.label, sizeof(death->label) - 1);
    memcpy(death->comm, shown.comm, SB_COMM_SIZE - 1);
    snprintf(death->description, sizeof(death->description), "%.223s", description);
}

const struct death *death_history_get(const struct pool *pool, uint32_t back)
{
    const struct history *history = pool->observer_data;
    if (!history || back >= SB_DEATHS_KEPT || back >= history->count)
        return NULL;
    return &history->ring[(history->count - 1 - back) % SB_DEATHS_KEPT];
}

static uint64_t reclaims_without_cause(struct pool *pool)
{
    if (!pool_is_open(pool))
        return 0;
    const struct sb_header *header = sb_header(&pool->segment.bag);
    uint64_t with_cause = 0;
    for (int cause = 0; cause < SB_RECLAIM_CAUSES; cause++)
        for (int detector = 0; detector < SB_DETECTORS; detector++)
            with_cause += header->daemon_counters.reclaims[cause][detector];
    uint64_t all = header->counters.reclaimed;
    return all > with_cause ? all - with_cause : 0;
}

static void count_reclaims(struct pool *pool, enum sb_reclaim_cause cause,
                           enum sb_detector detector, uint64_t slots)
{
    uint64_t most = slots ? reclaims_without_cause(pool) : 0;
    if (most)
        sb_header(&pool->segment.bag)->daemon_counters.reclaims[cause][detector] +=
            slots < most ? slots : most;
}

void reclaims_account_for_rest(struct pool *pool)
{
    uint64_t rest = reclaims_without_cause(pool);
    /* Those of a keeper that has yet to exit will get their cause. */
    for (struct member *member = member_next(&pool->members, 0); member && rest;
         member = member_next(member->all, member->index + 1)) {
        uint32_t coming =
            member->reclaim.done == RECLAIM_SLOTS ? 0 : job_slots_returned_dead(member);
        rest -= coming < rest ? coming : rest;
    }
    count_reclaims(pool, SB_BY_UNKNOWN, SB_SEEN_BY_SWEEP, rest);
}

static void log_about(const struct member *member, const char *before, const char *after)
{
    log_line("pool %s: %s%s %s; user %s", pool_of(member)->name, before, member_name(member).text,
             after, user_text(member->entry.uid).text);
}

static struct phrase describe_exit(int status, bool ended)
{
    struct phrase manner;
    const char *signal = WIFSIGNALED(status) ? sigabbrev_np(WTERMSIG(status)) : NULL;
    if (!ended)
        strcpy(manner.text, "called exec");
    else if (status == SB_STATUS_UNKNOWN)
        strcpy(manner.text, "died of an unknown cause");
    else if (signal)
        snprintf(manner.text, sizeof(manner.text), "was killed by SIG%s", signal);
    else if (WIFSIGNALED(status))
        snprintf(manner.text, sizeof(manner.text), "was killed by signal %d", WTERMSIG(status));
    else
        snprintf(manner.text, sizeof(manner.text), "exited with status %d", WEXITSTATUS(status));
    return manner;
}

static struct phrase describe_held(const struct pool *pool, const struct held_slots *held)
{
    struct phrase phrase = {""};
    FILE *out = fmemopen(phrase.text, sizeof(phrase.text) - 1, "w");
    if (!out)
        return phrase;
    fprintf(out, "%sholding ", held->waiting ? "while waiting, " : "");
    if (held->count)
        fprintf(out, "%u slot%s (", held->count, sb_plural(held->count));
    for (uint32_t i = 0; i < sb_min(held->count, HELD_LISTED); i++) {
        char value[SB_VALUE_SIZE];
        value_read(&pool->segment, held->indexes[i], value);
        fprintf(out, "%s%u%s%.24s", i ? ", " : "index ", held->indexes[i], *value ? " = " : "",
                value);
    }
    fputs(held->count > HELD_LISTED ? ", ...)" : held->count ? ")" : "nothing", out);
    fclose(out);
    return phrase;
}

static enum sb_reclaim_cause cause_of(int status, bool ended)
{
    if (!ended)
        return SB_BY_EXEC;
    if (status == SB_STATUS_UNKNOWN)
        return SB_BY_UNKNOWN;
    if (!WIFSIGNALED(status))
        return SB_BY_EXIT;
    /* Ctrl-C, or a reader such as head(1) that has had enough. */
    return WTERMSIG(status) == SIGINT || WTERMSIG(status) == SIGPIPE ? SB_BY_INTERRUPT
                                                                     : SB_BY_SIGNAL;
}

static struct phrase describe_values(const struct sb_job_record *job, uint32_t slots)
{
    struct phrase phrase;
    int used = snprintf(phrase.text, sizeof(phrase.text), "%u slot%s", slots, sb_plural(slots));
    const char *value = sb_job_values(job);
    const char *end = value + job->values_length;
    uint32_t listed = 0;
    for (; value < end && listed < sb_min(slots, HELD_LISTED); value += strlen(value) + 1)
        used += snprintf(phrase.text + used, sizeof(phrase.text) - (size_t)used, "%s%.24s",
                         listed++ ? ", " : " (", value);
    if (listed)
        snprintf(phrase.text + used, sizeof(phrase.text) - (size_t)used, "%s)",
                 listed < slots ? ", ..." : "");
    return phrase;
}

/* An end that somebody asked for is no trouble, and the history of jobs has it. */
static void log_killed_job(struct member *member, const struct sb_job_record *job)
{
    if (!(job->flags & SB_JOB_HAS_STATUS) || !WIFSIGNALED(job->status))
        return;
    enum sb_reclaim_cause cause =
        job->state == SB_JOB_WAS_CANCELLED ? SB_BY_CANCEL : cause_of(job->status, true);
    uint32_t slots = job_slots_returned_dead(member);
    count_reclaims(pool_of(member), cause, SB_SEEN_BY_KEEPER, slots);
    struct phrase manner = describe_exit(job->status, true);
    tracing_death(member, 0, manner.text, slots);
    if (cause != SB_BY_SIGNAL)
        return;
    struct phrase description;
    snprintf(description.text, sizeof(description.text), "%.40s; the job returned %.320s",
             manner.text, describe_values(job, slots).text);
    log_about(member, "", description.text);
    add_to_history(member, slots, description.text);
}

/* Says nothing of a member that closed the pool. */
static void log_ended_member(struct member *member)
{
    static const char *const detectors[] = {
        [SB_SEEN_BY_EBPF] = "eBPF", [SB_SEEN_BY_PIDFD] = "pidfd", [SB_SEEN_BY_LOCK] = "its lock"};
    struct process *process = member_main_process(member);
    const struct sb_job_record *job = job_history_end(member);
    if (member_has_left(member)) {
        if (job)
            log_killed_job(member, job);
        return;
    }
    const struct held_slots *held = &member->reclaim.held;
    bool ended = process_refresh(process) || process->state == PROCESS_UNSEEN;
    if (!ended && !held->count && !held->waiting)
        return; /* an exec with nothing held, or a join that it gave up on */
    int status = process->status;
    enum sb_reclaim_cause cause =
        member->entry.cancellation.is_cancelled ? SB_BY_CANCEL : cause_of(status, ended);
    enum sb_detector detector = process->probed                    ? SB_SEEN_BY_EBPF
                                : process->state == PROCESS_EXITED ? SB_SEEN_BY_PIDFD
                                                                   : SB_SEEN_BY_LOCK;
    struct phrase manner = describe_exit(status, ended);
    bool left_the_line = member_is_job(member) && !member->command.process && !held->count;
    if (left_the_line)
        strcpy(manner.text, "was killed"); /* whatever ends `run` then, its keeper gets SIGKILL */
    tracing_death(member, 0, manner.text, held->count);
    if (left_the_line || (cause == SB_BY_INTERRUPT && !held->count))
        return;
    struct phrase description;
    snprintf(description.text, sizeof(description.text), "%.40s, %.320s; %sseen by %s", manner.text,
             pool_is_open(pool_of(member)) ? describe_held(pool_of(member), held).text
                                           : "while the pool was shut",
             held->count ? "reclaimed, " : "", detectors[detector]);
    log_about(member, "", description.text);
    count_reclaims(pool_of(member), cause, detector, held->count);
    if (held->count || held->waiting || cause == SB_BY_SIGNAL) /* many exit without closing */
        add_to_history(member, held->count, description.text);
}

static void log_dead_thread(struct member *member, uint32_t tid, const struct held_slots *held,
                            enum sb_detector detector)
{
    tracing_death(member, tid, "died", held->count);
    struct phrase left = describe_held(pool_of(member), held);
    char thread[32];
    snprintf(thread, sizeof(thread), "thread %u of ", tid);
    struct phrase description;
    snprintf(description.text, sizeof(description.text), "died %.324s%s", left.text,
             held->count ? "; reclaimed" : "");
    log_about(member, thread, description.text);
    snprintf(description.text, sizeof(description.text), "lost thread %u, %.324s", tid, left.text);
    count_reclaims(pool_of(member), SB_BY_THREAD, detector, held->count);
    add_to_history(member, held->count, description.text);
}

static void log_overlong_lease(struct member *holder, uint32_t index, int64_t held_ns,
                               enum overlong_action action)
{
    static const char *const actions[] = {
        [OVERLONG_REPORTED] = "that is past leak_after",
        [OVERLONG_REVOKED] = "that is past abandon_after, so the slot is destroyed and replaced",
        [OVERLONG_HOLDER_KILLED] = "that is past abandon_after, so it is killed",
        [OVERLONG_KILL_FAILED] = "that is past abandon_after, but it cannot be killed"};
    process_refresh(holder->process.process);
    struct phrase description;
    snprintf(description.text, sizeof(description.text), "has held slot %u for %s; %s", index,
             sb_time_text(held_ns).text, actions[action]);
    log_about(holder, "", description.text);
}

/* Each has its user's name looked up, ahead of the first line that needs it. */
static void on_joined(struct member *member)
{
    user_name(member->entry.uid);
    job_history_start(member);
    tracing_member(member);
}

static void on_adopted(struct member *member)
{
    user_name(member->entry.uid);
    job_history_adopt(member);
}

void events_listen(void)
{
    pool_observer = (struct pool_observer){.member_joined = on_joined,
                                           .member_adopted = on_adopted,
                                           .member_forgotten = job_history_forget,
                                           .member_ended = log_ended_member,
                                           .thread_died = log_dead_thread,
                                           .waiter_died = tracing_dead_waiter,
                                           .reclaiming_slot = tracing_reclaim,
                                           .lease_is_overlong = log_overlong_lease};
}
