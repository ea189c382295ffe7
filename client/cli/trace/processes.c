#include "client/cli/trace/processes.h"

#include <fcntl.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>

#include "client/cli/trace/unwind.h"
#include "common/cleanup.h"
#include "common/clock.h"
#include "common/job_tree.h"

#define REREAD_NS SB_SECOND /* its name, or its mappings for a library that it has loaded since */

struct process {
    struct {
        const struct pid_ns *pid_ns;
        uint64_t pid;
    } key;
    struct process_id id;
    int64_t next_naming_ns;
    int64_t next_scan_ns;
    struct mappings *mappings;
    struct unwinder *unwinder;
    bool was_gone;
};

static struct table processes = TABLE_OF(struct process);

static struct process *process_of(const struct pid_ns *pid_ns, uint32_t pid)
{
    return table_get(&processes, &(struct process){.key = {pid_ns, pid}}.key);
}

static void set_mappings(struct process *process, struct mappings *mappings)
{
    unwinder_close(process->unwinder);
    free(process->mappings);
    process->unwinder = NULL;
    process->mappings = mappings;
    process->was_gone = false;
}

void process_examine(const struct pid_ns *pid_ns, uint32_t pid)
{
    struct mappings *mappings = files_scan(pid_ns->proc, pid);
    if (mappings)
        set_mappings(process_of(pid_ns, pid), mappings);
}

/* A process_id is compared as bytes. */
static void set_text(char *field, size_t size, const char *text)
{
    memcpy(memset(field, 0, size), text, strnlen(text, size - 1));
}

void process_set_name(const struct pid_ns *pid_ns, uint32_t pid, const char *comm)
{
    struct process *process = process_of(pid_ns, pid);
    set_text(process->id.comm, sizeof(process->id.comm), comm);
    process->next_naming_ns = 0;
}

struct user {
    uint32_t key; /* the uid */
    char name[SB_USER_NAME_SIZE];
};

static const char *name_of_user(uint32_t uid)
{
    static struct table users = TABLE_OF(struct user);
    struct user *user = table_get(&users, &uid);
    const struct passwd *entry = *user->name ? NULL : getpwuid(uid);
    if (entry)
        snprintf(user->name, sizeof(user->name), "%s", entry->pw_name);
    else if (!*user->name)
        snprintf(user->name, sizeof(user->name), "%u", uid);
    return user->name;
}

void process_set_owner(const struct pid_ns *pid_ns, uint32_t pid, uint32_t uid, const char *label)
{
    struct process_id *id = &process_of(pid_ns, pid)->id;
    id->uid = uid;
    set_text(id->user, sizeof(id->user), name_of_user(uid));
    set_text(id->label, sizeof(id->label), label);
}

/* Gives its length, or -1 if the process has gone. */
static ssize_t read_name(const struct process *process, char comm[SB_COMM_SIZE + 1])
{
    char path[32];
    snprintf(path, sizeof(path), "%u/comm", (unsigned)process->key.pid);
    SB_AUTO_CLOSE int fd = openat(process->key.pid_ns->proc, path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, comm, SB_COMM_SIZE);
    comm[length > 0 ? length - 1 : 0] = '\0';
    return length;
}

struct process_id process_identity(const struct pid_ns *pid_ns, uint32_t pid)
{
    if (!pid)
        return (struct process_id){0};
    struct process *process = process_of(pid_ns, pid);
    int64_t now = sb_now_ns();
    char comm[SB_COMM_SIZE + 1];
    if (now >= process->next_naming_ns) {
        /* A job that has yet to start keeps the name that the daemon gave it: its command's. */
        if (read_name(process, comm) > 0 && strcmp(comm, "slotbag") != 0 &&
            strcmp(comm, SB_KEEPER_NAME) != 0)
            process_set_name(pid_ns, pid, comm);
        process->next_naming_ns = now + REREAD_NS;
    }
    process->id.pid = pid;
    return process->id;
}

static bool try_unwinding(struct process *process, const struct wait_snapshot *snapshot,
                          struct stack *stack)
{
    if (!process->unwinder && process->mappings)
        process->unwinder = unwinder_open(process->mappings);
    return process->unwinder && unwind(process->unwinder, snapshot, stack);
}

void process_unwind(const struct pid_ns *pid_ns, uint32_t pid, const struct wait_snapshot *snapshot,
                    struct stack *stack)
{
    struct process *process = process_of(pid_ns, pid);
    stack->depth = 0;
    if (try_unwinding(process, snapshot, stack) || sb_now_ns() < process->next_scan_ns)
        return;
    process->next_scan_ns = sb_now_ns() + REREAD_NS;
    process_examine(pid_ns, pid);
    try_unwinding(process, snapshot, stack);
}

static void prune(void *entry, void *unused)
{
    (void)unused;
    struct process *process = entry;
    char comm[SB_COMM_SIZE + 1];
    if (process->was_gone)
        set_mappings(process, NULL);
    else if (process->mappings)
        process->was_gone = read_name(process, comm) < 0;
}

void processes_prune(void)
{
    table_each(&processes, prune, NULL);
}
