#include "daemon/pool/member.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/text.h"
#include "daemon/os/array.h"
#include "daemon/pool/observer.h"

void member_make_pending(struct member *member)
{
    if (!member->is_pending)
        LIST_INSERT_HEAD(&member->all->pending, member, pending_link);
    member->is_pending = true;
    timer_start(&member->all->on_pending, 0);
}

static void on_process_end(struct process_watch *watch)
{
    member_make_pending(CONTAINER_OF(watch, struct member, process));
}

static void on_command_end(struct process_watch *watch)
{
    member_make_pending(CONTAINER_OF(watch, struct member, command));
}

static void on_recheck(struct timer *timer)
{
    member_make_pending(CONTAINER_OF(timer, struct member, recheck));
}

static struct member *add_member(struct members *all, uint32_t index, struct sb_error *error)
{
    struct member *member =
        ARRAY_GROW(all->by_index, all->room, index + 1) ? malloc(sizeof(*member)) : NULL;
    if (!member) {
        sb_fail(error, -ENOMEM, "the daemon is out of memory");
        return NULL;
    }
    *member =
        (struct member){.all = all,
                        .index = index,
                        .process = {.on_end = on_process_end, .on_thread_end = all->on_thread_end},
                        .command.on_end = on_command_end,
                        .recheck.on_time = on_recheck};
    all->by_index[index] = member;
    all->count++;
    return member;
}

static void forget(struct member *member)
{
    pool_observer.member_forgotten(member);
    if (member->is_pending)
        LIST_REMOVE(member, pending_link);
    timer_stop(&member->recheck);
    process_unwatch(&member->process);
    process_unwatch(&member->command);
    leftovers_free(member->leftovers);
    member->all->by_index[member->index] = NULL;
    member->all->count--;
    free(member);
}

void member_remove(struct member *member)
{
    /* If this fails, a later daemon finds the lock free and nothing held, and removes it again. */
    struct sb_error ignored;
    member_table_write(member->all->table, member->index, &(struct member_entry){0}, &ignored);
    forget(member);
}

void members_forget(struct members *all)
{
    for (uint32_t index = 0; index < all->room; index++)
        if (all->by_index[index])
            forget(all->by_index[index]);
    free(all->by_index);
    all->by_index = NULL;
    all->room = 0;
}

struct member *member_next(const struct members *all, uint32_t index)
{
    while (index < all->room && !all->by_index[index])
        index++;
    return member_at(all, index);
}

struct member *member_find(const struct members *all, uint32_t index, uint32_t incarnation)
{
    struct member *member = member_at(all, index);
    return member && member->entry.incarnation == incarnation ? member : NULL;
}

static int write_entry(struct member *member, struct sb_error *error)
{
    struct member_entry *entry = &member->entry;
    entry->pid_namespace = own_namespaces().pid;
    entry->time_namespace = own_namespaces().time;
    entry->process = member->process.process->identity;
    entry->has_command = member->command.process != NULL;
    if (entry->has_command)
        entry->command = member->command.process->identity;
    return member_table_write(member->all->table, member->index, entry, error);
}

static void name_after(const char *word, size_t length, char comm[SB_COMM_SIZE])
{
    const char *slash = memrchr(word, '/', length);
    const char *name = slash ? slash + 1 : word;
    snprintf(comm, SB_COMM_SIZE, "%.*s", (int)(word + length - name), name);
}

/* A job that was given no label has the start of its command for one. */
static void label_job(struct member_entry *entry, const char *command, size_t length)
{
    name_after(command, strnlen(command, length), entry->program);
    if (*entry->label) {
        entry->flags |= MEMBER_HAS_OWN_LABEL;
        return;
    }
    char line[2 * SB_NAME_SIZE] = "";
    for (size_t i = 0; i + 1 < length && i + 1 < sizeof(line); i++)
        line[i] = (char)(command[i] ? command[i] : ' ');
    sb_valid_utf8(entry->label, sizeof(entry->label), line);
}

int member_admit(struct members *all, const struct peer *peer,
                 const struct sb_control_request *request, const char *command,
                 struct member **admitted, struct sb_error *error)
{
    uint32_t vacant = 0;
    while (member_at(all, vacant))
        vacant++;
    struct member *member = add_member(all, vacant, error);
    if (!member)
        return -ENOMEM;
    member->entry.incarnation = sb_next_serial();
    member->entry.flags = request->flags & SB_REQUEST_JOB ? MEMBER_IS_JOB : 0;
    member->entry.job_mark = member_is_job(member) ? request->job_mark : 0;
    member->entry.uid = peer->uid;
    memcpy(member->entry.label, request->label, sizeof(member->entry.label));
    if (member_is_job(member) && command)
        label_job(&member->entry, command, request->command_length);
    atomic_store(&all->segment->bag.segment->member_flags[member->index], 0);
    if (all->count == 1)
        atomic_store(&sb_header(&all->segment->bag)->bias_is_off, false);

    int rc = process_watch_peer(&member->process, peer->socket, peer->pid, error);
    if (rc == 0)
        rc = write_entry(member, error); /* before it can hold anything */
    if (rc == 0)
        rc = member_table_take_lock(all->table, all->pool_name, member->index, error);
    if (rc < 0)
        member_remove(member);
    else
        *admitted = member;
    return rc;
}

int member_attach_command(struct member *member, const struct peer *peer, struct sb_error *error)
{

    int rc = process_watch_peer(&member->command, peer->socket, peer->pid, error);
    return rc < 0 ? rc : write_entry(member, error);
}

struct identity member_shown_as(const struct member *member)
{
    if (!member_is_job(member))
        return member->process.process->identity;
    bool running = member->command.process && !process_refresh(member->command.process);
    struct identity shown = member_main_process(member)->identity;
    if (!member->command.process && shown.parent)
        shown.pid = shown.parent;
    if (running && strcmp(shown.comm, SB_KEEPER_NAME) != 0 && strcmp(shown.comm, "slotbag") != 0)
        return shown;
    const char *word = *member->entry.program ? member->entry.program : member->entry.label;
    name_after(word, strcspn(word, *member->entry.program ? "" : " "), shown.comm);
    return shown;
}

struct member_name member_name(const struct member *member)
{
    struct identity shown = member_shown_as(member);
    const char *label = member->entry.label;
    struct member_name name;
    snprintf(name.text, sizeof(name.text), "%.*s (pid %d%s%.*s)", SB_COMM_SIZE, shown.comm,
             shown.pid, *label ? ", " : "", SB_NAME_SIZE, label);
    return name;
}

int members_adopt(struct members *all, struct sb_error *error)
{
    struct member_entry entry;
    for (uint32_t index = 0; index < SB_MAX_MEMBERS && member_table_read(all->table, index, &entry);
         index++) {
        if (!entry.incarnation)
            continue;
        struct member *member = add_member(all, index, error);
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
        pool_observer.member_adopted(member);
    }
    return 0;
}

bool member_is_unlocked(struct member *member)
{
    if (member->unlocked_ns)
        return true;
    if (member->entry.flags & MEMBER_LOCK_LOST
            ? member_has_left(member) || member->process.process->state == PROCESS_EXITED
            : !member_table_lock_is_held(member->all->table, member->index))
        member->unlocked_ns = sb_now_ns();
    return member->unlocked_ns;
}

bool member_has_left(const struct member *member)
{
    const struct sb_segment *segment = member->all->segment->bag.segment;
    return member->has_closed ||
           (segment && atomic_load(&segment->member_flags[member->index]) & SB_MEMBER_LEFT);
}
