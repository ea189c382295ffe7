#include "daemon/pool/death_log.h"

#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "common/text.h"
#include "daemon/os/log.h"
#include "daemon/pool/history.h"
#include "daemon/pool/supply.h"
#include "daemon/pool/tracing.h"

struct phrase obituary_name(const struct member *member)
{
    struct identity shown = member_shown_as(member);
    const char *label = member->entry.label;
    struct phrase name;
    snprintf(name.text, sizeof(name.text), "%.*s (pid %d%s%.*s)", SB_COMM_SIZE, shown.comm,
             shown.pid, *label ? ", " : "", SB_NAME_SIZE, label);
    return name;
}

static struct phrase manner_of(int status, bool ended)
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

static struct phrase estate_of(const struct pool *pool, const struct estate *estate)
{
    struct phrase phrase = {""};
    FILE *out = fmemopen(phrase.text, sizeof(phrase.text) - 1, "w");
    if (!out)
        return phrase;
    fprintf(out, "%sholding ", estate->waiting ? "while waiting, " : "");
    if (estate->held)
        fprintf(out, "%u slot%s (", estate->held, sb_plural(estate->held));
    for (uint32_t i = 0; i < sb_min(estate->held, HELD_LISTED); i++) {
        char value[SB_VALUE_SIZE];
        supply_value(pool, estate->indexes[i], value);
        fprintf(out, "%s%u%s%.24s", i ? ", " : "index ", estate->indexes[i], *value ? " = " : "",
                value);
    }
    fputs(estate->held > HELD_LISTED ? ", ...)" : estate->held ? ")" : "nothing", out);
    fclose(out);
    return phrase;
}

static enum sb_cause cause_of(int status, bool ended)
{
    if (!ended)
        return SB_BY_EXEC;
    if (status == SB_STATUS_UNKNOWN)
        return SB_BY_UNKNOWN;
    return WIFSIGNALED(status) ? SB_BY_SIGNAL : SB_BY_EXIT;
}

static void obituary_for_job(struct member *member)
{
    struct process *process = member->command.process;
    if (!process_refresh(process) || cause_of(process_status(process), true) != SB_BY_SIGNAL)
        return;
    struct phrase manner = manner_of(process_status(process), true);
    tracing_death(member, 0, manner.text, 0);
    struct phrase story;
    snprintf(story.text, sizeof(story.text), "%.40s; its keeper returned what it held",
             manner.text);
    log_line("pool %s: %s %s", member->pool->name, obituary_name(member).text, story.text);
    history_note_death(member, 0, story.text);
}

void obituary_for_member(struct member *member)
{
    static const char *const witnesses[] = {
        [SB_SEEN_BY_EBPF] = "eBPF", [SB_SEEN_BY_PIDFD] = "pidfd", [SB_SEEN_BY_LOCK] = "its lock"};
    struct process *process = member_main_process(member);
    if (member_has_left(member)) {
        if (member->command.process)
            obituary_for_job(member);
        return;
    }
    const struct estate *estate = &member->estate;
    bool ended = process_refresh(process) || process_state(process) == PROCESS_UNSEEN;
    if (!ended && !estate->held && !estate->waiting)
        return; /* an exec with nothing held, or a join that it gave up on */
    int status = process_status(process);
    enum sb_cause cause = cause_of(status, ended);
    enum sb_detector detector = process_was_probed(process)                ? SB_SEEN_BY_EBPF
                                : process_state(process) == PROCESS_EXITED ? SB_SEEN_BY_PIDFD
                                                                           : SB_SEEN_BY_LOCK;
    struct phrase manner = manner_of(status, ended);
    if (member_is_job(member) && !member->command.process && !estate->held)
        strcpy(manner.text, "was killed"); /* whatever ends `run` then, its keeper gets SIGKILL */
    tracing_death(member, 0, manner.text, estate->held);
    struct phrase story;
    snprintf(story.text, sizeof(story.text), "%.40s, %.320s; %sseen by %s", manner.text,
             pool_is_open(member->pool) ? estate_of(member->pool, estate).text
                                        : "the pool being shut",
             estate->held ? "reclaimed, " : "", witnesses[detector]);
    log_line("pool %s: %s %s", member->pool->name, obituary_name(member).text, story.text);
    history_count_reclaims(member->pool, cause, detector, estate->held);
    if (estate->held || estate->waiting || cause == SB_BY_SIGNAL) /* many exit without closing */
        history_note_death(member, estate->held, story.text);
}

void obituary_for_thread(struct member *member, uint32_t tid, const struct estate *estate,
                         enum sb_detector detector)
{
    tracing_death(member, tid, "died", estate->held);
    struct phrase left = estate_of(member->pool, estate);
    log_line("pool %s: thread %u of %s died %s%s", member->pool->name, tid,
             obituary_name(member).text, left.text, estate->held ? "; reclaimed" : "");
    struct phrase story;
    snprintf(story.text, sizeof(story.text), "lost thread %u, %.324s", tid, left.text);
    history_count_reclaims(member->pool, SB_BY_THREAD, detector, estate->held);
    history_note_death(member, estate->held, story.text);
}
