#include "daemon/os/process.h"

#include <dirent.h>
#include <inttypes.h>
#include <poll.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "common/pidfd.h"
#include "daemon/os/descriptors.h"
#include "daemon/os/probes.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77 /* Linux 6.5 */
#endif

/* struct pidfd_info of Linux 6.15, which has the status of a process that has been reaped. */
struct pidfd_report {
    uint64_t mask;
    uint32_t unused[13];
    int32_t status;
};
#define REPORT_EXIT 0x8u
#define PIDFD_REPORT _IOWR(0xFF, 11, struct pidfd_report)

static void *running_by_pid;

struct namespaces own_namespaces(void)
{
    static struct namespaces own;
    if (!own.pid)
        own = (struct namespaces){sb_proc_namespace(getpid(), "pid"),
                                  sb_proc_namespace(getpid(), "time")};
    return own;
}

static int compare_pids(const void *a, const void *b)
{
    return ((const struct process *)a)->identity.pid - ((const struct process *)b)->identity.pid;
}

static struct process *find_running(pid_t pid)
{
    struct process key = {.identity.pid = pid};
    struct process **found = tfind(&key, &running_by_pid, compare_pids);
    return found ? *found : NULL;
}

static void unindex(struct process *process)
{
    if (process->indexed)
        tdelete(process, &running_by_pid, compare_pids);
    process->indexed = false;
}

static void advance(struct process *process, enum process_state state)
{
    if (state < process->state)
        return;
    process->state = state;
    if (state == PROCESS_EXITED) {
        loop_unwatch(&process->pidfd);
        unindex(process);
    }
    struct process_watch *watch = NULL;
    LIST_FOREACH (watch, &process->watches, link)
        watch->on_end(watch);
}

static bool has_exited(int pidfd)
{
    struct pollfd exited = {.fd = pidfd, .events = POLLIN};
    return poll(&exited, 1, 0) > 0;
}

void process_poll(struct process *process)
{
    if (process->state < PROCESS_EXITED && has_exited(process->pidfd.fd))
        advance(process, PROCESS_EXITED);
}

/* It asks again: some kernels wake a pidfd when only the first thread has exited. */
static void on_pidfd(struct watcher *watcher)
{
    struct process *process = CONTAINER_OF(watcher, struct process, pidfd);
    probes_drain(); /* if both are ready, the probe knows more */
    process_poll(process);
}

static void on_probe_event(const struct exit_event *event)
{
    struct process *process = find_running((pid_t)(uint32_t)event->cookie);
    if (!process || process->cookie != event->cookie)
        return;
    if (event->kind != EXIT_THREAD) {
        process->probed = true;
        process->quiet |= event->kind == EXIT_QUIET;
        process->status = event->status;
        memcpy(process->identity.comm, event->comm, SB_COMM_SIZE);
        advance(process, PROCESS_EXITING);
        return;
    }
    if ((int64_t)event->time_ns > sb_now_ns())
        return; /* our time namespace hides the event's age; the sweep will find the thread */
    struct process_watch *watch = NULL;
    LIST_FOREACH (watch, &process->watches, link)
        if (watch->on_thread_end)
            watch->on_thread_end(watch, event->tid,
                                 (int64_t)event->time_ns + THREAD_NUMBER_LIFE_NS);
}

static void put_under_probe(const void *node, VISIT visit, int depth)
{
    (void)depth;
    const struct process *process = *(struct process *const *)node;
    if (visit == postorder || visit == leaf)
        probes_watch(process->pidfd.fd, process->cookie);
}

static void on_probes_loaded(void)
{
    twalk(running_by_pid, put_under_probe);
}

void processes_start(void)
{
    probes_start(on_probe_event, on_probes_loaded);
}

struct identity process_identify(pid_t pid, int pidfd)
{
    struct identity identity = {.pid = pid, .comm = "?"};
    struct stat status;
    if (pidfd >= 0 && fstat(pidfd, &status) == 0)
        identity.pidfd_inode = status.st_ino;
    struct sb_proc proc;
    if (pid > 0 && sb_proc_read(pid, &proc)) {
        identity.start_ticks = proc.start_ticks;
        identity.parent = proc.parent;
        memcpy(identity.comm, proc.comm, SB_COMM_SIZE);
    }
    return identity;
}

static void destroy(struct process *process)
{
    if (process->indexed)
        probes_unwatch(process->pidfd.fd);
    unindex(process);
    loop_close_watcher(&process->pidfd);
    free(process);
}

/* Takes the pidfd. Without one, `state` says whether that is because it is dead or unseen. */
static struct process *make(const struct identity *identity, int *pidfd, enum process_state state)
{
    static uint64_t serial;
    struct process *process = malloc(sizeof(*process));
    if (!process)
        return NULL;
    *process = (struct process){.identity = *identity,
                                .cookie = ++serial << 32 | (uint32_t)identity->pid,
                                .pidfd = {.fd = sb_take_fd(pidfd), .on_ready = on_pidfd},
                                .state = state,
                                .status = SB_STATUS_UNKNOWN};
    if (process->pidfd.fd < 0)
        return process;
    process->state = PROCESS_RUNNING;
    process->indexed = identity->pid > 0 && tsearch(process, &running_by_pid, compare_pids);
    if (loop_watch(&process->pidfd) == 0)
        return process;
    destroy(process);
    return NULL;
}

static int attach(struct process_watch *watch, const struct identity *identity, int *pidfd,
                  enum process_state otherwise, struct sb_error *error)
{
    /* An earlier thread's end must not be taken for that of one which joins now, after an exec. */
    probes_drain();
    struct process *process = *pidfd >= 0 && identity->pid > 0 ? find_running(identity->pid) : NULL;
    if (process)
        process_poll(process);
    if (!process || process->state == PROCESS_EXITED) {
        int rc = *pidfd < 0 ? 0 : descriptors_check(*pidfd, error);
        if (rc < 0)
            return rc;
        process = make(identity, pidfd, otherwise);
    }
    if (!process)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    if (process->indexed) /* each time: an exec by a later thread gives it a new leader */
        probes_watch(process->pidfd.fd, process->cookie);
    watch->process = process;
    LIST_INSERT_HEAD(&process->watches, watch, link);
    return 0;
}

/* Before Linux 6.5. The PID is the peer's, and no stranger's, for as long as it stays connected. */
static int open_peer_by_pid(int socket, pid_t pid)
{
    SB_AUTO_CLOSE int pidfd = pidfd_open(pid, 0);
    if (pidfd < 0 || poll(&(struct pollfd){.fd = socket}, 1, 0) == 0)
        return sb_take_fd(&pidfd);
    errno = ESRCH;
    return -1;
}

int process_open_peer(int socket, pid_t pid)
{
    int pidfd = -1;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERPIDFD, &pidfd, &(socklen_t){sizeof(pidfd)}) == 0)
        return pidfd;
    return errno == ENOPROTOOPT && pid > 0 ? open_peer_by_pid(socket, pid) : -1;
}

int process_watch_peer(struct process_watch *watch, int socket, pid_t pid, struct sb_error *error)
{
    SB_AUTO_CLOSE int pidfd = process_open_peer(socket, pid);
    if (pidfd < 0 && (pid > 0 || errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        return sb_fail_errno(error, "the daemon cannot watch process %d", pid);
    if (pidfd >= 0 && has_exited(pidfd))
        return sb_fail(error, -ESRCH, "process %d has exited", pid);
    struct identity identity = process_identify(pid, pidfd);
    return attach(watch, &identity, &pidfd, PROCESS_UNSEEN, error);
}

int process_reopen(const struct identity *identity, bool same_clock)
{
    SB_AUTO_CLOSE int pidfd = pidfd_open(identity->pid, 0);
    /* These two say that the number now belongs to some process's later thread. */
    if (pidfd < 0)
        return errno == EINVAL || errno == ENOENT ? -ESRCH : -errno;
    struct identity now = process_identify(identity->pid, pidfd);
    bool comparable = same_clock && now.start_ticks && identity->start_ticks;
    if (now.pidfd_inode != identity->pidfd_inode ||
        (comparable && now.start_ticks != identity->start_ticks))
        return -ESRCH;
    return sb_take_fd(&pidfd);
}

int process_watch_again(struct process_watch *watch, const struct identity *identity,
                        uint64_t pid_namespace, uint64_t time_namespace, struct sb_error *error)
{
    SB_AUTO_CLOSE int pidfd = -1;
    struct identity here = *identity;
    if (time_namespace != own_namespaces().time)
        here.start_ticks = 0;
    if (identity->pid <= 0 || pid_namespace != own_namespaces().pid) {
        here.pid = here.parent = 0;
        return attach(watch, &here, &pidfd, PROCESS_UNSEEN, error);
    }
    pidfd = process_reopen(identity, time_namespace == own_namespaces().time);
    if (pidfd < 0 && pidfd != -ESRCH)
        return sb_fail(error, pidfd, "cannot watch process %d: %s", identity->pid,
                       strerrordesc_np(-pidfd));
    return attach(watch, &here, &pidfd, PROCESS_EXITED, error);
}

void process_unwatch(struct process_watch *watch)
{
    if (!watch->process)
        return;
    LIST_REMOVE(watch, link);
    if (LIST_EMPTY(&watch->process->watches))
        destroy(watch->process);
    watch->process = NULL;
}

bool process_refresh(struct process *process)
{
    process->is_stopped = false;
    if (process->probed || process->pidfd.fd < 0)
        return process->state != PROCESS_UNSEEN;
    struct sb_proc proc = {0};
    if (process->identity.pid > 0 && sb_proc_read(process->identity.pid, &proc) &&
        proc.start_ticks == process->identity.start_ticks) {
        memcpy(process->identity.comm, proc.comm, SB_COMM_SIZE);
        process->status = proc.status;
        process->is_stopped = proc.stopped;
        return proc.exiting;
    }
    struct pidfd_report report = {.mask = REPORT_EXIT};
    if (ioctl(process->pidfd.fd, PIDFD_REPORT, &report) == 0 && report.mask & REPORT_EXIT)
        process->status = report.status;
    return has_exited(process->pidfd.fd);
}

bool process_thread_is_gone(struct process *process, uint32_t tid)
{
    pid_t pid = process->identity.pid;
    if (process->state != PROCESS_RUNNING || pid <= 0 || tid > INT32_MAX)
        return false;
    /* A first thread that has exited is listed until the last one has. */
    struct sb_proc first;
    bool gone = (pid_t)tid == pid ? sb_proc_read(pid, &first) && first.exiting
                                  : tgkill(pid, (pid_t)tid, 0) < 0 && errno == ESRCH;
    /* Another namespace's numbers mean nothing here. And a dying process's tokens must wait. */
    return gone && sb_proc_namespace(pid, "pid") == own_namespaces().pid && own_namespaces().pid &&
           !sb_proc_is_dying(pid);
}

/* If /proc has another process by this PID, then ours has been reaped and no signal is sent. */
static bool may_signal(const struct process *process, uid_t sender)
{
    if (sender == 0 || sender == geteuid())
        return true;
    SB_AUTO_CLOSE int directory = sb_proc_is_ours() ? sb_proc_open(process->identity.pid) : -1;
    return sb_proc_is_of_user(directory, sender) > 0;
}

bool process_signal(const struct process *process, uid_t sender, int signal)
{
    return may_signal(process, sender) &&
           pidfd_send_signal(process->pidfd.fd, signal, NULL, 0) == 0;
}

int process_copy_socket(const struct process *process, uint64_t inode)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/fd", process->identity.pid);
    DIR *files = process->state == PROCESS_RUNNING ? opendir(path) : NULL;
    char wanted[40];
    int length = snprintf(wanted, sizeof(wanted), "socket:[%" PRIu64 "]", inode);
    int copy = -1;
    for (const struct dirent *file = NULL; files && copy < 0 && (file = readdir(files));) {
        char link[sizeof(wanted)];
        if (readlinkat(dirfd(files), file->d_name, link, sizeof(link)) != length ||
            memcmp(link, wanted, (size_t)length) != 0)
            continue;
        copy = pidfd_getfd(process->pidfd.fd, (int)strtol(file->d_name, NULL, 10), 0);
        struct stat status;
        if (fstat(copy, &status) < 0 || !S_ISSOCK(status.st_mode) || status.st_ino != inode)
            sb_close(&copy);
    }
    if (files)
        closedir(files);
    return copy;
}
