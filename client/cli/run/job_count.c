#include "client/cli/run/job_count.h"

#include <string.h>
#include <sys/stat.h>

#include "client/cli/run/job.h"

static struct sb_descendant listed[JOB_LISTED];
static struct process {
    size_t parent; /* its index, or JOB_LISTED */
    size_t children;
    size_t jobs;
    ino_t input; /* a pipe, or 0 */
    ino_t output;
} processes[JOB_LISTED];

static ino_t pipe_at(pid_t pid, const char *descriptor)
{
    SB_AUTO_CLOSE int process = sb_proc_open(pid);
    struct stat status;
    bool is_pipe = fstatat(process, descriptor, &status, 0) == 0 && S_ISFIFO(status.st_mode);
    return is_pipe ? status.st_ino : 0;
}

/* The list has each process after its parent. */
static size_t find_parent(size_t index)
{
    SB_AUTO_CLOSE int process = sb_proc_open(listed[index].pid);
    struct sb_proc proc;
    if (sb_proc_read_stat(process, &proc))
        while (index-- > 0)
            if (listed[index].pid == proc.parent)
                return index;
    return JOB_LISTED;
}

static bool is_fed_by_sibling(const struct process *process, size_t count)
{
    for (size_t i = 0; process->input && i < count; i++)
        if (processes[i].output == process->input && processes[i].parent == process->parent)
            return true;
    return false;
}

static size_t add_up_jobs(size_t count)
{
    size_t total = 0;
    for (size_t i = count; i-- > 0;) {
        struct process *process = &processes[i];
        /* An inner `slotbag run` has processes of its own, and its own pool limits its command. */
        bool is_one = !process->jobs || !strcmp(listed[i].comm, "slotbag");
        size_t jobs = (is_one ? 1 : process->jobs) - is_fed_by_sibling(process, count);
        *(process->parent == JOB_LISTED ? &total : &processes[process->parent].jobs) += jobs;
        process->jobs = 0;
    }
    return total;
}

struct job_count count_jobs(const struct sb_job_tree *tree, size_t expected)
{
    struct job_count count = {.processes = sb_job_tree_list(tree, listed, JOB_LISTED)};
    size_t most_children = 0;
    for (size_t i = 0; i < count.processes; i++) {
        size_t parent = find_parent(i);
        processes[i] = (struct process){.parent = parent};
        if (parent != JOB_LISTED && ++processes[parent].children > most_children) {
            most_children = processes[parent].children;
            memcpy(count.busiest, listed[parent].comm, SB_COMM_SIZE);
        }
    }
    count.jobs = add_up_jobs(count.processes);
    if (count.jobs <= expected)
        return count;
    for (size_t i = 0; i < count.processes; i++) {
        processes[i].input = pipe_at(listed[i].pid, "fd/0");
        processes[i].output = pipe_at(listed[i].pid, "fd/1");
    }
    count.jobs = add_up_jobs(count.processes);
    return count;
}
