#include "daemon/pool/member.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/job_mark.h"
#include "daemon/os/array.h"
#include "daemon/pool/leftovers.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/sweep.h"
#include "daemon/pool/tracing.h"

/* With no pidfd, this long after the address space has gone stands in for the exit. */
#define UNSEEN_EXIT_NS SB_SECOND
#define MAX_ANCESTORS 64

static void on_process_end(struct process_watch *watch)
{
    settle_soon(CONTAINER_OF(watch, struct member, process));
}

static void on_command_end(struct process_watch *watch)
{
    settle_soon(CONTAINER_OF(watch, struct member, command));
}

static void on_thread_end(struct process_watch *watch, uint32_t tid, int64_t valid_ns)
{
    settle_thread(CONTAINER_OF(watch, struct member, process), tid, valid_ns);
}

static void on_second_look(struct timer *timer)
{
    settle_soon(CONTAINER_OF(timer, struct member, second_look));
}

static struct member *add_member(struct pool *pool, uint32_t index, struct sb_error *error)
{
    struct member *member =
        ARRAY_GROW(pool->members, pool->member_room, index + 1) ? malloc(sizeof(*member)) : NULL;
    if (!member) {
        sb_fail(error, -ENOMEM, "the daemon is out of memory");
        return NULL;
    }
    *member = (struct member){.pool = pool,
                              .index = index,
                              .process = {.on_end = on_process_end, .on_thread_end = on_thread_end},
                              .command.on_end = on_command_end,
                              .second_look.on_time = on_second_look};
    pool->members[index] = member;
    pool->member_count++;
    sweep_soon();
    return member;
}

static void forget(struct member *member)
{
    if (member->suspected)
        LIST_REMOVE(member, suspect_link);
    timer_stop(&member->second_look);
    process_unwatch(&member->process);
    process_unwatch(&member->command);
    leftovers_forget(member);
    member->pool->members[member->index] = NULL;
    member->pool->member_count--;
    free(member);
}

void member_remove(struct member *member)
{
    /* If this fails, a later daemon finds the lock free and nothing held, and removes it again. */
    struct sb_error ignored;
    member_table_write(member->pool->member_table, member->index, &(struct member_entry){0},
                       &ignored);
    forget(member);
}

void members_forget(struct pool *pool)
{
    for (uint32_t index = 0; index < pool->member_room; index++)
        if (pool->members[index])
            forget(pool->members[index]);
    free(pool->members);
    pool->members = NULL;
    pool->member_room = 0;
}

struct member *member_find(const struct pool *pool, uint32_t index, uint32_t incarnation)
{
    struct member *member = member_at(pool, index);
    return member && member->entry.incarnation == incarnation ? member : NULL;
}

static uint32_t vacant_index(const struct pool *pool)
{
    uint32_t index = 0;
    while (member_at(pool, index))
        index++;
    return index;
}

/* From the clock at first, so that a new daemon does not repeat the last one's numbers. */
static uint32_t next_incarnation(void)
{
    static uint32_t last;
    if (!last)
        last = (uint32_t)(sb_now_ns() / SB_US);
    return ++last ? last : ++last;
}

static int write_entry(struct member *member, struct sb_error *error)
{
    struct member_entry *entry = &member->entry;
    entry->pid_namespace = own_namespaces().pid;
    entry->time_namespace = own_namespaces().time;
    entry->process = *process_identity(member->process.process);
    entry->has_command = member->command.process != NULL;
    if (entry->has_command)
        entry->command = *process_identity(member->command.process);
    tracing_member(member);
    return member_table_write(member->pool->member_table, member->index, entry, error);
}

int member_admit(struct pool *pool, const struct peer *peer,
                 const struct sb_control_request *request, struct member **admitted,
                 struct sb_error *error)
{
    if (pool->member_count == SB_MAX_MEMBERS)
        settle(pool);
    if (pool->member_count == SB_MAX_MEMBERS || !pool_is_open(pool))
        return sb_fail(error, -EUSERS, "pool '%s' has %u members, which is the limit", pool->name,
                       SB_MAX_MEMBERS);
    struct member *member = add_member(pool, vacant_index(pool), error);
    if (!member)
        return -ENOMEM;
    member->entry.incarnation = next_incarnation();
    member->entry.flags = request->flags & SB_REQUEST_JOB ? MEMBER_IS_JOB : 0;
    member->entry.job_mark = member_is_job(member) ? request->job_mark : 0;
    member->entry.uid = peer->uid;
    memcpy(member->entry.label, request->label, sizeof(member->entry.label));
    atomic_store(&pool->segment.bag.segment->marks[member->index], 0);

    int rc = process_watch_peer(&member->process, peer->socket, peer->pid, error);
    if (rc == 0)
        rc = write_entry(member, error); /* before it can hold anything */
    if (rc == 0)
        rc = member_table_take_lock(pool->member_table, pool->name, member->index, error);
    if (rc < 0)
        member_remove(member);
    else
        *admitted = member;
    return rc;
}

int member_attach_job(struct member *member, const struct peer *peer, struct sb_error *error)
{
    if (member->command.process)
        return 0;
    int rc = process_watch_peer(&member->command, peer->socket, peer->pid, error);
    return rc < 0 ? rc : write_entry(member, error);
}

static void name_after_label(const char *label, char comm[SB_COMM_SIZE])
{
    size_t length = strcspn(label, " ");
    const char *slash = memrchr(label, '/', length);
    const char *name = slash ? slash + 1 : label;
    snprintf(comm, SB_COMM_SIZE, "%.*s", (int)(label + length - name), name);
}

struct identity member_shown_as(const struct member *member)
{
    if (!member_is_job(member))
        return *process_identity(member->process.process);
    bool running = member->command.process && !process_refresh(member->command.process);
    struct identity shown = *process_identity(member_main_process(member));
    if (!member->command.process && shown.parent)
        shown.pid = shown.parent;
    if (!running || !strcmp(shown.comm, SB_KEEPER_NAME) || !strcmp(shown.comm, "slotbag"))
        name_after_label(member->entry.label, shown.comm);
    return shown;
}

bool member_kill(struct member *member)
{
    const struct process *process = member->process.process;
    uid_t uid = member->entry.uid;
    if (!member_is_job(member))
        return process_signal(process, uid, SIGKILL);
    /* The keeper first, so that it knows why the command has ended. */
    bool told = process_state(process) == PROCESS_RUNNING &&
                process_signal(process, uid, SB_KILL_JOB_SIGNAL) &&
                process_signal(process, uid, SIGCONT);
    member->is_abandoned = true;
    if (process_state(process) != PROCESS_RUNNING && member->entry.job_mark) {
        leftovers_remain(member);
        told = true;
    }
    const struct process *command = member->command.process;
    return (command && process_state(command) == PROCESS_RUNNING &&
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

/* By whatever would keep the outer job's slots held: its keeper's descendants, or else its mark. */
static bool encloses(const struct member *outer, const struct member *inner,
                     struct ancestors *ancestors)
{
    uint64_t outer_mark = outer->entry.job_mark;
    uint64_t inner_mark = inner->entry.job_mark;
    pid_t keeper = process_identity(outer->process.process)->pid;
    if (!keeper || process_state(outer->process.process) != PROCESS_RUNNING)
        return outer_mark != inner_mark && sb_job_mark_covers(outer_mark, inner_mark);
    return !sb_job_mark_has_left(outer_mark, inner_mark) &&
           descends_from(inner->entry.process.pid, keeper, ancestors);
}

uint32_t member_enclosing_slots(const struct member *member)
{
    struct pool *pool = member->pool;
    const struct sb_bag *bag = pool_bag(pool);
    struct ancestors ancestors = {0};
    uint32_t slots = 0;
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        uint64_t word = atomic_load(sb_word_at(bag, index));
        const struct member *holder = member_at(pool, sb_word_owner(word));
        slots += sb_word_has_holder(word) && holder && member_is_job(holder) &&
                 encloses(holder, member, &ancestors);
    }
    return slots;
}

int members_adopt(struct pool *pool, struct sb_error *error)
{
    struct member_entry entry;
    for (uint32_t index = 0;
         index < SB_MAX_MEMBERS && member_table_read(pool->member_table, index, &entry); index++) {
        if (!entry.incarnation)
            continue;
        struct member *member = add_member(pool, index, error);
        if (!member)
            return -ENOMEM;
        member->entry = entry;
        int rc = process_watch_again(&member->process, &entry.process, entry.pid_namespace,
                                     entry.time_namespace, error);
        if (rc == 0 && entry.has_command)
            rc = process_watch_again(&member->command, &entry.command, entry.pid_namespace,
                                     entry.time_namespace, error);
        if (rc < 0)
            return rc;
    }
    return 0;
}

bool member_is_unlocked(struct member *member)
{
    if (member->unlocked_ns)
        return true;
    if (member->entry.flags & MEMBER_LOCK_LOST
            ? member_has_left(member) || process_state(member->process.process) == PROCESS_EXITED
            : !member_table_lock_is_held(member->pool->member_table, member->index))
        member->unlocked_ns = sb_now_ns();
    return member->unlocked_ns;
}

bool member_has_left(const struct member *member)
{
    const struct sb_segment *segment = member->pool->segment.bag.segment;
    return member->said_goodbye ||
           (segment && atomic_load(&segment->marks[member->index]) & SB_MARK_LEFT);
}

static bool has_had_time_to_exit(const struct member *member)
{
    return sb_now_ns() - member->unlocked_ns >= UNSEEN_EXIT_NS;
}

static bool has_exited(const struct member *member, struct process *process)
{
    if (!process)
        return true;
    if (process_state(process) == PROCESS_UNSEEN)
        return has_had_time_to_exit(member);
    return process_state(process) == PROCESS_EXITED;
}

void member_poll(struct member *member)
{
    if (process_is_quiet(member->process.process) && !member_is_job(member))
        return; /* the probe's word is enough for now, and a waiter is waiting */
    process_poll(member->process.process);
    if (member->command.process)
        process_poll(member->command.process);
}

static bool may_hold_slots(const struct member *member)
{
    if (!pool_is_open(member->pool))
        return true;
    const struct sb_bag *bag = pool_bag(member->pool);
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        uint64_t word = atomic_load(sb_word_at(bag, index));
        if (sb_word_has_holder(word) && sb_word_owner(word) == member->index)
            return true;
    }
    return false;
}

static bool all_have_exited(struct member *member)
{
    if (!has_exited(member, member->process.process) ||
        !has_exited(member, member->command.process))
        return false;
    if (!member->entry.job_mark || !may_hold_slots(member))
        return true;
    /* If we could not see the keeper, we may not see its leftovers either. */
    if (!process_identity(member->process.process)->pid && !has_had_time_to_exit(member))
        return false;
    return !leftovers_remain(member);
}

enum verdict member_judge(struct member *member)
{
    enum process_state life = process_state(member->process.process);
    bool until_stopped =
        !member_is_job(member) &&
        sb_kind_traits(member->pool->settings.kind)->held_until == SB_UNTIL_STOPPED;
    if (until_stopped && segment_can_reclaim_early(&member->pool->segment) &&
        process_is_quiet(member->process.process)) {
        if (life == PROCESS_EXITED)
            member_is_unlocked(member); /* not for the verdict, but so that it can be removed */
        return VERDICT_SLOTS;
    }
    if (!member_is_unlocked(member))
        return life == PROCESS_RUNNING || life == PROCESS_UNSEEN ? VERDICT_NONE : VERDICT_CELLS;
    return until_stopped || member_has_left(member) || all_have_exited(member) ? VERDICT_SLOTS
                                                                               : VERDICT_CELLS;
}
