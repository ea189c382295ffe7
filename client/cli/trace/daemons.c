#include "client/cli/trace/daemons.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "client/cli/cli.h"
#include "client/cli/report.h"
#include "client/cli/trace/files.h"
#include "common/cleanup.h"
#include "common/clock.h"
#include "common/pidfd.h"
#include "common/text.h"

#define EVERYONE 0
#define RELOCK_GATE_NS SB_SECOND

struct daemon {
    struct sb_call status;
    int pidfd; /* -1 while there is none */
    int gate;  /* its directory; see daemon/api/tracing.h */
    struct pid_ns pid_ns;
    int64_t next_relock_ns;
};

struct table pools = TABLE_OF(struct pool);
static struct daemon daemons[2];
static size_t daemon_count;
static struct wait_probe *probe;
static const char *only_pool;

static void set_gate(const struct daemon *daemon, uint32_t pid, short lock)
{
    struct flock range = {
        .l_type = lock, .l_whence = SEEK_SET, .l_start = pid, .l_len = pid != EVERYONE};
    fcntl(daemon->gate, F_OFD_SETLK, &range);
}

static struct pool *remember_pool(struct daemon *daemon, uint64_t id, const char *name)
{
    struct pool *pool = table_get(&pools, &id);
    snprintf(pool->name, sizeof(pool->name), "%.*s", SB_NAME_SIZE - 1, name);
    pool->daemon = daemon;
    pool->pid_ns = &daemon->pid_ns;
    return pool;
}

static bool next_traced_pool(const struct report *report, struct pool_report *part)
{
    while (report_next_pool(report, part))
        if (!only_pool || !strcmp(only_pool, part->pool->name))
            return true;
    return false;
}

/* Quick, since what the report says is going stale. */
static void tell_probes(struct daemon *daemon, const struct pool_report *part)
{
    uint64_t id = remember_pool(daemon, part->pool->id, part->pool->name)->key;
    for (const struct sb_report_member *member = NULL;
         (member = report_next(part, SB_ENTRY_MEMBER, member));) {
        wait_probe_add_member(probe, (struct wait_key){id, member->member}, member->pid);
        process_set_name(&daemon->pid_ns, member->pid, member->comm);
    }
    int64_t now = sb_now_ns();
    for (const struct sb_report_holder *holder = NULL;
         (holder = report_next(part, SB_ENTRY_HOLDER, holder));)
        wait_probe_add_lease(probe, (struct wait_key){id, holder->index}, holder->member,
                             now - holder->held_ns);
}

static void examine_member(const struct daemon *daemon, const struct sb_report_member *member)
{
    process_set_owner(&daemon->pid_ns, member->pid, member->uid, member->label);
    process_examine(&daemon->pid_ns, member->pid);
    if (member->keeper) /* which has the probes, as a job's command need not */
        process_examine(&daemon->pid_ns, member->keeper);
}

static size_t examine_members(const struct daemon *daemon, const struct pool_report *part)
{
    size_t count = 0;
    for (const struct sb_report_member *member = NULL;
         (member = report_next(part, SB_ENTRY_MEMBER, member)); count++)
        if (!member->pid)
            cli_say("a member of '%s' is outside the daemon's PID namespace, and may be missed",
                    part->pool->name);
        else
            examine_member(daemon, member);
    return count;
}

/* A daemon in a container gives PIDs that only its own /proc has. */
static int open_proc_of(pid_t pid)
{
    uint64_t namespace = sb_proc_namespace(pid, "pid");
    char path[48] = "/proc";
    if (namespace != sb_proc_namespace(getpid(), "pid"))
        snprintf(path, sizeof(path), "/proc/%d/root/proc", pid);
    SB_AUTO_CLOSE int proc = open(path, O_DIRECTORY | O_CLOEXEC);
    struct stat first;
    if (strcmp(path, "/proc") == 0 ||
        (fstatat(proc, "1/ns/pid", &first, 0) == 0 && first.st_ino == namespace))
        return sb_take_fd(&proc);
    return -1;
}

/* False if it has gone meanwhile. */
static bool attach_to_daemon(const struct daemon *daemon, pid_t pid)
{
    const char *run_dir = daemon->status.run_dir.path;
    if (!pid)
        cli_die("the daemon in %s is outside this PID namespace; trace from the host", run_dir);
    SB_AUTO_CLOSE int proc = open("/proc", O_DIRECTORY | O_CLOEXEC);
    SB_AUTO_FREE struct mappings *mappings = files_scan(proc, (uint32_t)pid);
    if (!mappings && (errno == EPERM || errno == EACCES))
        cli_die(PRIVILEGE_ADVICE);
    if (mappings && !files_have_probes(mappings) && !sb_proc_is_dying(pid))
        cli_die("cannot attach to the probes of the daemon in %s", run_dir);
    return mappings;
}

static void forget(struct daemon *daemon)
{
    sb_close(&daemon->pidfd);
    sb_close(&daemon->gate);
}

/* The probes first and the report second, so that each member is in one or the other. */
static bool follow(struct daemon *daemon)
{
    const struct sb_run_dir *run_dir = &daemon->status.run_dir;
    struct sb_error error;
    struct ucred peer;
    if (sb_identify_daemon(run_dir, &peer) < 0 || !attach_to_daemon(daemon, peer.pid))
        return false;
    daemon->pidfd = pidfd_open(peer.pid, 0);
    daemon->gate = open(run_dir->path, O_DIRECTORY | O_CLOEXEC);
    sb_close(&daemon->pid_ns.proc);
    daemon->pid_ns.proc = open_proc_of(peer.pid);
    struct report report;
    if (wait_probe_watch_daemon(probe, daemon->pidfd, (uint32_t)(daemon - daemons)) < 0) {
        forget(daemon);
        return false;
    }
    set_gate(daemon, EVERYONE, F_RDLCK);
    int rc = report_fetch(&daemon->status, &report, &error);
    if (rc < 0) {
        if (rc != -ECONNREFUSED && rc != -ENOENT)
            cli_say("%s", error.text);
        forget(daemon);
        return false;
    }
    if (daemon->pid_ns.proc < 0)
        cli_say("the daemon in %s has no /proc of its own, so its members may be missed",
                run_dir->path);
    for (struct pool_report part = {0}; next_traced_pool(&report, &part);)
        tell_probes(daemon, &part);
    size_t members = 0;
    for (struct pool_report part = {0}; next_traced_pool(&report, &part);)
        members += examine_members(daemon, &part);
    report_free(&report);
    cli_say("tracing %zu member%s of the daemon in %s, and those that join", members,
            sb_plural(members), run_dir->path);
    return true;
}

static void add_daemon(const struct sb_run_dir *run_dir)
{
    daemons[daemon_count++] =
        (struct daemon){.status = {.run_dir = *run_dir,
                                   .request = {.protocol = SB_PROTOCOL, .op = SB_OP_STATUS},
                                   .never_start = true},
                        .pidfd = -1,
                        .gate = -1,
                        .pid_ns.proc = -1};
}

void daemons_start(struct wait_probe *loaded, const char *pool)
{
    probe = loaded;
    only_pool = pool;
    struct sb_call call;
    struct sb_error error;
    if ((pool ? sb_call_existing(&call, SB_OP_STATUS, pool, &error)
              : sb_run_dir_own(&call.run_dir, &error)) < 0)
        cli_die("%s", error.text);
    add_daemon(&call.run_dir);
    if (!pool && call.run_dir.kind == SB_USER_RUN_DIR) {
        sb_run_dir_system(&call.run_dir);
        add_daemon(&call.run_dir);
    }
    bool any = false;
    for (size_t i = 0; i < daemon_count; i++)
        any |= follow(&daemons[i]);
    if (!any)
        cli_say("waiting for a daemon in %s; another user's is in " SB_DIR_VARIABLE
                "=/tmp/slotbag-UID",
                daemons[0].status.run_dir.path);
}

void daemons_check(void)
{
    for (struct daemon *daemon = daemons; daemon < daemons + daemon_count; daemon++) {
        if (poll(&(struct pollfd){.fd = daemon->pidfd, .events = POLLIN}, 1, 0) > 0) {
            cli_say("the daemon in %s has gone; deaths go unseen until there is another",
                    daemon->status.run_dir.path);
            sb_close(&daemon->pidfd); /* but the gate stays, to hold the next one's members */
        }
        if (daemon->pidfd < 0) {
            SB_AUTO_CLOSE int old_gate = sb_take_fd(&daemon->gate);
            if (!follow(daemon))
                daemon->gate = sb_take_fd(&old_gate);
        }
        /* Some that were let through never became members. */
        if (sb_now_ns() >= daemon->next_relock_ns) {
            set_gate(daemon, EVERYONE, F_RDLCK);
            daemon->next_relock_ns = sb_now_ns() + RELOCK_GATE_NS;
        }
    }
}

void daemons_stop(void)
{
    for (size_t i = 0; i < daemon_count; i++)
        forget(&daemons[i]);
}

/* Whichever pool it asks for: it may join the traced one before the gate is locked again. */
void daemons_on_joining(const struct wait_event *event)
{
    const struct daemon *daemon = &daemons[event->member.daemon];
    if (!event->pid)
        return;
    process_examine(&daemon->pid_ns, event->pid);
    set_gate(daemon, event->pid, F_UNLCK);
    static uint32_t warned_of;
    if (sb_now_ns() - (int64_t)event->time_ns < SB_LONGEST_HOLD_NS || event->pid == warned_of)
        return;
    warned_of = event->pid;
    cli_say("pid %u joined before the trace could attach to it; its first waits may be missing",
            event->pid);
}

void daemons_on_member(const struct wait_event *event)
{
    struct daemon *daemon = &daemons[event->member.daemon];
    remember_pool(daemon, event->pool_id, event->member.pool);
    if (!event->pid)
        return;
    process_set_name(&daemon->pid_ns, event->pid, event->member.facts.comm);
    process_set_owner(&daemon->pid_ns, event->pid, event->member.facts.uid,
                      event->member.facts.label);
    set_gate(daemon, event->pid, F_RDLCK); /* it may exec, and join again */
}

static void learn_queues(struct pool *pool)
{
    struct report report;
    struct sb_error error;
    if (!pool->daemon || pool->daemon->pidfd < 0 ||
        report_fetch(&pool->daemon->status, &report, &error) < 0)
        return;
    for (struct pool_report part = {0}; report_next_pool(&report, &part);) {
        const struct sb_report_queue *queue = NULL;
        for (size_t i = 0; part.pool->id == pool->key && i < SB_MAX_QUEUES &&
                           (queue = report_next(&part, SB_ENTRY_QUEUE, queue));
             i++)
            if (!pool->queues[i])
                pool->queues[i] = or_die(strdup(queue->name));
    }
    report_free(&report);
}

const char *pool_queue_name(struct pool *pool, uint32_t queue)
{
    char **name = &pool->queues[queue % SB_MAX_QUEUES];
    if (!*name)
        learn_queues(pool);
    if (!*name && asprintf(name, "#%u", queue) < 0)
        or_die(NULL);
    if (queue < SB_MAX_QUEUES)
        return *name;
    static char line[SB_QUEUE_NAME_SIZE + 16]; /* a receiver's record is not kept */
    snprintf(line, sizeof(line), "%s%s", *name,
             queue < 2 * SB_MAX_QUEUES ? SB_DEAD_SUFFIX : ROOM_SUFFIX);
    return line;
}
