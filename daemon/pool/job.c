#include "daemon/pool/job.h"

#include <signal.h>

#include "common/job_mark.h"

#define MAX_ANCESTORS 64

/* NULL if there is no memory. */
static struct leftovers *leftovers_of(struct member *member)
{
    struct sb_job_search search = {.mark = member->entry.job_mark,
                                   .uid = member->entry.uid,
                                   .since_ticks = member->process.process->identity.start_ticks};
    if (!member->leftovers)
        member->leftovers = leftovers_new(search, &member->recheck);
    return member->leftovers;
}

bool job_has_leftovers(struct member *member)
{
    return !leftovers_of(member) || leftovers_remain(member->leftovers, member->is_abandoned);
}

size_t job_list_leftovers(struct member *member, struct sb_descendant found[LEFTOVERS_LISTED])
{
    const struct process *keeper = member->process.process;
    if (!member_is_job(member) || member_main_process(member)->state < PROCESS_EXITED ||
        member_has_left(member))
        return 0;
    if (keeper->state == PROCESS_RUNNING) {
        struct sb_job_tree tree = {keeper->identity.pid, member->entry.job_mark, false};
        return tree.root && sb_proc_is_ours() ? sb_job_tree_list(&tree, found, LEFTOVERS_LISTED)
                                              : 0;
    }
    return member->entry.job_mark && leftovers_of(member) ? leftovers_list(member->leftovers, found)
                                                          : 0;
}

bool job_kill(struct member *member)
{
    const struct process *process = member->process.process;
    uid_t uid = member->entry.uid;

    /* If this cannot be stored, only a later daemon's account of the job's end suffers. */
    member->entry.flags |= MEMBER_WAS_KILLED;
    member_table_write(member->all->table, member->index, &member->entry, &(struct sb_error){""});
    /* The keeper first, so that it knows why the command has ended. */
    bool told = process->state == PROCESS_RUNNING &&
                process_signal(process, uid, SB_KILL_JOB_SIGNAL) &&
                process_signal(process, uid, SIGCONT);
    member->is_abandoned = true;
    if (process->state != PROCESS_RUNNING && member->entry.job_mark) {
        job_has_leftovers(member);
        told = true;
    }
    const struct process *command = member->command.process;
    return (command && command->state == PROCESS_RUNNING &&
            process_signal(command, uid, SIGKILL)) ||
           told;
}

struct ancestors {
    bool listed;
    size_t count;
    pid_t pids[MAX_ANCESTORS];
};

static bool descends_from(pid_t pid, pid_t ancestor, struct ancestors *known)
{
    for (struct sb_proc proc;
         !known->listed && known->count < MAX_ANCESTORS && pid > 1 && sb_proc_read(pid, &proc);)
        pid = known->pids[known->count++] = proc.parent;
    known->listed = true;
    for (size_t i = 0; i < known->count; i++)
        if (known->pids[i] == ancestor)
            return true;
    return false;
}

/* Decides by what keeps the outer job's slots held: descent from its keeper, or else its mark. */
static bool encloses(const struct member *outer, const struct member *inner,
                     struct ancestors *ancestors)
{
    uint64_t outer_mark = outer->entry.job_mark;
    uint64_t inner_mark = inner->entry.job_mark;
    pid_t keeper = outer->process.process->identity.pid;
    if (!keeper || outer->process.process->state != PROCESS_RUNNING)
        return outer_mark != inner_mark && sb_job_mark_covers(outer_mark, inner_mark);
    return !sb_job_mark_has_left(outer_mark, inner_mark) &&
           descends_from(inner->entry.process.pid, keeper, ancestors);
}

uint32_t job_enclosing_slots(const struct member *member)
{
    const struct sb_bag *bag = &member->all->segment->bag;
    struct ancestors ancestors = {0};
    uint32_t slots = 0;
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        const struct member *holder = member_at(member->all, word.owner);
        slots += word.has_holder && holder && member_is_job(holder) &&
                 encloses(holder, member, &ancestors);
    }
    return slots;
}
