#include "client/cli/trace/processes.h"

#include <fcntl.h>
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
    char comm[SB_COMM_SIZE];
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

void process_set_name(const struct pid_ns *pid_ns, uint32_t pid, const char *comm)
{
    struct process *process = process_of(pid_ns, pid);
    memset(process->comm, 0, sizeof(process->comm)); /* a process_id is compared as bytes */
    memcpy(process->comm, comm, strnlen(comm, sizeof(process->comm) - 1));
    process->next_naming_ns = 0;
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
    struct process_id id = {.pid = pid};
    if (!pid)
        return id;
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
    memcpy(id.comm, process->comm, sizeof(id.comm));
    return id;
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
