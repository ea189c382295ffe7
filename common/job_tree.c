#include "common/job_tree.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "common/cleanup.h"
#include "common/job_mark.h"
#include "common/pidfd.h"

#define PID_LIMIT (1 << 22)
#define MAX_PASSES 16
#define TRIES 2 /* a process seems to have gone for a moment when a later thread of it execs */

static struct sb_descendant describe(pid_t pid, const struct sb_proc *proc)
{
    struct sb_descendant process = {.pid = pid, .start_ticks = proc->start_ticks};
    memcpy(process.comm, proc->comm, SB_COMM_SIZE);
    return process;
}

static bool read_mark(int process, uint64_t *mark)
{
    struct rlimit limit;
    if (!sb_proc_read_lock_limit(process, &limit))
        return false;
    *mark = sb_job_mark_from_limit(limit);
    return true;
}

struct listing {
    struct sb_job_tree tree;
    struct sb_descendant *found;
    size_t count;
    size_t most;
    size_t children; /* all that were met, listed or not */
    size_t outsiders;
};

static bool is_outsider(const struct sb_job_tree *tree, pid_t parent, int process)
{
    uint64_t mark = 0;
    if (!read_mark(process, &mark))
        return false;
    return tree->marked_only && parent == tree->root ? !sb_job_mark_covers(tree->mark, mark)
                                                     : sb_job_mark_has_left(tree->mark, mark);
}

static void list_child(pid_t parent, pid_t child, struct listing *listing)
{
    SB_AUTO_CLOSE int process = sb_proc_open(child);
    struct sb_proc proc;
    listing->children++;
    /* With any other parent, it may be a stranger that has been given the child's PID. */
    if (!sb_proc_read_stat(process, &proc) ||
        (proc.parent != parent && proc.parent != listing->tree.root))
        return;
    if (is_outsider(&listing->tree, parent, process))
        listing->outsiders++;
    else if (!proc.zombie)
        listing->found[listing->count++] = describe(child, &proc);
}

static void list_children_of_thread(pid_t pid, const char *thread, struct listing *listing)
{
    char path[320];
    snprintf(path, sizeof(path), "/proc/%d/task/%s/children", pid, thread);
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    for (char word[16]; listing->count < listing->most && fscanf(file, "%15s", word) == 1;)
        list_child(pid, (pid_t)strtol(word, NULL, 10), listing);
    fclose(file);
}

static void list_children(pid_t pid, struct listing *listing)
{
    DIR *threads = sb_proc_open_threads(pid);
    if (!threads)
        return;
    for (const struct dirent *thread = NULL; (thread = readdir(threads));)
        if (thread->d_name[0] != '.')
            list_children_of_thread(pid, thread->d_name, listing);
    closedir(threads);
}

static struct listing list_top(const struct sb_job_tree *tree, struct sb_descendant found[],
                               size_t most)
{
    struct listing listing = {.tree = *tree, .found = found, .most = most};
    if (!tree->root)
        listing.tree.root = sb_proc_self();
    list_children(listing.tree.root, &listing);
    return listing;
}

int sb_descendant_open(const struct sb_descendant *descendant)
{
    SB_AUTO_CLOSE int process = sb_proc_open(descendant->pid);
    struct sb_proc proc;
    bool same = sb_proc_read_stat(process, &proc) && proc.start_ticks == descendant->start_ticks;
    return same ? sb_take_fd(&process) : -1;
}

size_t sb_job_tree_list(const struct sb_job_tree *tree, struct sb_descendant found[], size_t most)
{
    struct listing listing = list_top(tree, found, most);
    for (size_t next = 0; next < listing.count && listing.count < most; next++) {
        size_t before = listing.count;
        list_children(found[next].pid, &listing);
        SB_AUTO_CLOSE int parent = sb_descendant_open(&found[next]);
        if (parent < 0) /* then those may have been a stranger's children */
            listing.count = before;
    }
    return listing.count;
}

bool sb_job_tree_is_empty(const struct sb_job_tree *tree)
{
    struct sb_descendant any;
    struct listing listing = list_top(tree, &any, 1);
    return listing.children && listing.children == listing.outsiders;
}

void sb_descendant_signal(const struct sb_descendant *descendant, int signal)
{
    SB_AUTO_CLOSE int process = sb_descendant_open(descendant);
    if (process >= 0)
        pidfd_send_signal(process, signal, NULL, 0);
}

enum finding {
    FOUND_OTHER,
    FOUND_LIVING,
    FOUND_ZOMBIE, /* of the job */
    FOUND_GONE,
    FOUND_UNREADABLE,
};

static enum finding explain_failure(void)
{
    if (errno == EPERM || errno == EACCES) /* hidepid keeps other users' from us */
        return FOUND_OTHER;
    return errno == ENOENT || errno == ESRCH ? FOUND_GONE : FOUND_UNREADABLE;
}

static enum finding examine(const struct sb_job_search *search, struct sb_descendant *found)
{
    SB_AUTO_CLOSE int process = sb_proc_open(found->pid);
    uint64_t mark = 0;
    if (process < 0 || !read_mark(process, &mark))
        return explain_failure();
    if (!sb_job_mark_covers(search->mark, mark))
        return FOUND_OTHER;
    struct sb_proc proc;
    int owned = search->uid ? sb_proc_is_of_user(process, search->uid) : true;
    if (owned < 0 || !sb_proc_read_stat(process, &proc))
        return explain_failure();
    if (!owned || proc.start_ticks < search->since_ticks)
        return FOUND_OTHER;
    *found = describe(found->pid, &proc);
    return proc.zombie ? FOUND_ZOMBIE : FOUND_LIVING;
}

bool sb_job_search_one(const struct sb_job_search *search, struct sb_descendant *process)
{
    return examine(search, process) == FOUND_LIVING;
}

/* Examines the processes that no earlier pass has. Gives what sb_job_search_all() does. */
static int search_once(const struct sb_job_search *search, DIR *all, uint8_t tries[],
                       struct sb_descendant found[], int most)
{
    int count = 0;
    bool certain = true;
    rewinddir(all);
    for (const struct dirent *entry = NULL; count < most && (entry = readdir(all));) {
        long pid = strtol(entry->d_name, NULL, 10);
        if (pid <= 0 || pid >= PID_LIMIT || tries[pid] == TRIES)
            continue;
        found[count].pid = (pid_t)pid;
        enum finding finding = examine(search, &found[count]);
        count += finding == FOUND_LIVING;
        certain &= finding == FOUND_OTHER;
        if (finding != FOUND_UNREADABLE)
            tries[pid] = finding == FOUND_GONE ? tries[pid] + 1 : TRIES;
    }
    return count || certain ? count : -EAGAIN;
}

/*
 * A process may fork and exit between being listed and being read, so a pass that finds one gone
 * proves nothing. Nor does one clean pass, during which the PIDs may have wrapped round.
 */
int sb_job_search_all(const struct sb_job_search *search, struct sb_descendant found[], int most)
{
    DIR *all = opendir("/proc");
    if (!all)
        return errno == ENOENT || errno == EACCES ? 0 : -EAGAIN;
    uint8_t *tries =
        mmap(NULL, PID_LIMIT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int count = 0;
    int clean = 0;
    for (int pass = 0; tries != MAP_FAILED && pass < MAX_PASSES && count <= 0 && clean < 2;
         pass++) {
        count = search_once(search, all, tries, found, most);
        clean = count == 0 ? clean + 1 : 0;
    }
    if (tries != MAP_FAILED)
        munmap(tries, PID_LIMIT);
    closedir(all);
    return count > 0 || clean == 2 ? count : -EAGAIN;
}
