#include "daemon/obituary.h"

#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "daemon/log.h"
#include "daemon/supply.h"
#include "daemon/tracing.h"
#include "shm/text.h"

struct phrase obituary_name(const struct member *member)
{
    const struct identity *identity = process_identity(member->process.process);
    const char *label = member->entry.label;
    struct phrase name;
    snprintf(name.text, sizeof(name.text), "%.*s (pid %d%s%.*s)", SB_COMM_SIZE, identity->comm,
             identity->pid, *label ? ", " : "", SB_NAME_SIZE, label);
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

void obituary_for_member(struct member *member)
{
    struct process *process = member->process.process;
    if (member_has_left(member)) {
        if (member->entry.has_keeper && process_refresh(process) &&
            process_status(process) != SB_STATUS_UNKNOWN && WIFSIGNALED(process_status(process))) {
            struct phrase manner = manner_of(process_status(process), true);
            tracing_death(member, 0, manner.text, 0);
            log_line("pool %s: %s %s; its keeper returned what it held", member->pool->name,
                     obituary_name(member).text, manner.text);
        }
        return;
    }
    const struct estate *estate = &member->estate;
    bool ended = process_refresh(process) || process_life(process) == LIFE_UNSEEN;
    if (!ended && !estate->held && !estate->waiting)
        return; /* an exec with nothing held, or a join that it gave up on */
    const char *seen_by = process_was_probed(process)            ? "eBPF"
                          : process_life(process) == LIFE_EXITED ? "pidfd"
                                                                 : "its lock";
    struct phrase manner = manner_of(process_status(process), ended);
    tracing_death(member, 0, manner.text, estate->held);
    log_line("pool %s: %s %s, %s; %sseen by %s", member->pool->name, obituary_name(member).text,
             manner.text,
             pool_is_open(member->pool) ? estate_of(member->pool, estate).text
                                        : "the pool being shut",
             estate->held ? "reclaimed, " : "", seen_by);
}

void obituary_for_thread(struct member *member, uint32_t tid, const struct estate *estate)
{
    tracing_death(member, tid, "died", estate->held);
    log_line("pool %s: thread %u of %s died %s%s", member->pool->name, tid,
             obituary_name(member).text, estate_of(member->pool, estate).text,
             estate->held ? "; reclaimed" : "");
}
