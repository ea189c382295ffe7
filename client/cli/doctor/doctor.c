/* slotbag doctor: the checks of the host, and of what each daemon reports. */
#include <inttypes.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/utsname.h>

#include "client/cli/commands.h"
#include "client/cli/doctor/clusters.h"
#include "client/cli/doctor/deadlocks.h"
#include "client/cli/doctor/findings.h"
#include "client/cli/doctor/pipelines.h"
#include "common/clock.h"
#include "common/text.h"

#define FEW_DESCRIPTORS 1024u
#define LEASES_LISTED 4u
#define SLOTS_LISTED 8u
#define LONG_SEND_NS (10 * SB_SECOND)
#define NO_ROOM (UINT64_C(1) << 20)
#define LITTLE_ROOM (UINT64_C(64) << 20) /* all that a Docker container has by default */

static void check_kernel(void)
{
    struct utsname system = {0};
    uname(&system);
    bool too_old = strverscmp(system.release, SB_OLDEST_KERNEL) < 0;
    doctor_find(too_old ? GRADE_FAIL : GRADE_OK, "kernel", "Linux %s", system.release);
    if (too_old)
        doctor_add("-> Upgrade to " SB_OLDEST_KERNEL " or later.");
    struct sb_proc self;
    if (sb_proc_read(getpid(), &self))
        return;
    doctor_find(GRADE_WARN, "kernel", "/proc is missing, or is of another PID namespace");
    doctor_add("-> Mount this namespace's /proc, which gives names and finds a job's processes.");
}

/* False if no daemon could serve from there. */
static bool check_directory(const struct sb_run_dir *run_dir)
{
    struct sb_error error;
    SB_AUTO_CLOSE int directory = sb_run_dir_open(run_dir, &error);
    if (directory >= 0 || directory == -ENOENT) {
        doctor_find(GRADE_OK, "directory", "%s%s", run_dir->path,
                    directory < 0 ? ", which the daemon has yet to make" : "");
        return true;
    }
    doctor_find(GRADE_FAIL, "directory", "%s", error.text);
    doctor_add("-> Fix it, or set " SB_DIR_VARIABLE " to a directory of your own on tmpfs.");
    return false;
}

static void check_room(const struct sb_run_dir *run_dir)
{
    const char *path = run_dir->kind == SB_USER_RUN_DIR ? "/dev/shm" : run_dir->path;
    struct statfs system;
    if (statfs(path, &system) < 0) {
        doctor_find(GRADE_FAIL, "room", "cannot examine %s, where the pools live: %m", path);
        doctor_add("-> Mount a tmpfs there, or set " SB_DIR_VARIABLE " to a directory on one.");
        return;
    }
    if (system.f_type != TMPFS_MAGIC && system.f_type != RAMFS_MAGIC) {
        doctor_find(GRADE_WARN, "room", "%s is not on tmpfs, so pools are written to disk", path);
        doctor_add("-> Set " SB_DIR_VARIABLE " to a directory under /dev/shm or /run.");
        return;
    }
    if (!system.f_blocks) {
        doctor_find(GRADE_OK, "room", "%s has no limit but the host's memory", path);
        return;
    }
    uint64_t room = system.f_bavail * (uint64_t)system.f_bsize;
    bool little = room <= LITTLE_ROOM || system.f_bavail < system.f_blocks / 10;
    doctor_find(room < NO_ROOM ? GRADE_FAIL
                : little       ? GRADE_WARN
                               : GRADE_OK,
                "room", "%s has %s free of %s", path, sb_size_text(room).text,
                sb_size_text(system.f_blocks * (uint64_t)system.f_bsize).text);
    if (little)
        doctor_add("-> New pools must fit: remount it with a larger size= (Docker: --shm-size).");
}

static void check_probes(const struct sb_report_daemon *daemon)
{
    if (daemon->bpf) {
        bool late = strstr(daemon->detail, "late");
        doctor_find(late ? GRADE_WARN : GRADE_OK, "probes", "eBPF sees deaths, at %s",
                    daemon->detail);
        if (late)
            doctor_add(
                "-> To reclaim sooner from large processes, use Linux 6.16 or allow fentry.");
    } else {
        doctor_find(GRADE_WARN, "probes", "pidfd sees deaths, without eBPF: %s", daemon->detail);
        doctor_add("Nothing is lost, but slots come back later from large processes.");
        if (strstr(daemon->detail, "SLOTBAG_BPF"))
            doctor_add("-> Start the daemon without SLOTBAG_BPF in its environment.");
        else if (strstr(daemon->detail, "CAP_BPF"))
            doctor_add("-> Use the system's daemon, or start this one with those capabilities.");
        else
            doctor_add(
                "-> Start the daemon with LIBBPF_LOG_LEVEL=debug to see the kernel's reason.");
    }
    if (!daemon->dropped_events)
        return;
    doctor_find(GRADE_WARN, "probes", "%" PRIu64 " events were dropped", daemon->dropped_events);
    doctor_add("-> Those deaths were seen later. See that the daemon is not stopped or starved.");
}

static void check_loop(const struct sb_report_daemon *daemon)
{
    if (!strcmp(daemon->loop, "io_uring")) {
        doctor_find(GRADE_OK, "io_uring", "the daemon's loop runs on it");
        return;
    }
    doctor_find(GRADE_WARN, "io_uring", "refused, so the daemon runs on %s; all works the same",
                daemon->loop);
    doctor_add(
        "-> It takes Linux 6.1, kernel.io_uring_disabled=0, and no seccomp filter against it.");
}

static void check_descriptors(const struct sb_report_daemon *daemon)
{
    bool few = daemon->descriptor_limit < FEW_DESCRIPTORS ||
               daemon->descriptors > daemon->descriptor_limit / 2;
    doctor_find(few ? GRADE_WARN : GRADE_OK, "limits",
                "the daemon uses about %u of its %u descriptors", daemon->descriptors,
                daemon->descriptor_limit);
    if (few)
        doctor_add("-> Each process and connection takes one: raise `ulimit -Hn` or LimitNOFILE=, "
                   "and restart it.");
}

static void check_topics(const struct sb_run_dir *run_dir)
{
    static const struct {
        const char *name;
        const char *finding;
        const char *advice;
    } topics[] = {
        [SB_TOPIC_INHERITED] =
            {"starter", "the daemon and its commands still have their starter's",
             "-> Run `slotbag shutdown`, then `slotbagd --detach` from a plain shell."},
        [SB_TOPIC_BACKUP] =
            {"backup", "pools will not last through a reboot:",
             "-> Let the daemon write to that directory, or give it a " SB_DIR_VARIABLE
             " with a " SB_BACKUP_VARIABLE ", and restart it."},
        [SB_TOPIC_GUARDS] = {"guards", "a pool whose files are removed could be lent twice:",
                             "-> Load the unix_diag module, and allow AF_NETLINK sockets."},
        [SB_TOPIC_CONFIG] = {"config", "the daemon refused its configuration file:",
                             "-> Mend the file, and run `slotbag reload`."},
    };
    for (uint32_t topic = 0; topic < SB_LENGTH(topics); topic++) {
        struct sb_error trouble = topics[topic].name ? cli_diagnose(run_dir, (enum sb_topic)topic)
                                                     : (struct sb_error){""};
        if (!*trouble.text)
            continue;
        doctor_find(GRADE_WARN, topics[topic].name, "%s %s", topics[topic].finding, trouble.text);
        doctor_add("%s", topics[topic].advice);
    }
}

static bool is_near(uint32_t count, uint32_t limit)
{
    return count >= limit - limit / 10;
}

static bool check_pool(const struct sb_report_pool *pool)
{
    bool crowded = is_near(pool->members, SB_MAX_MEMBERS) || is_near(pool->waiting, SB_MAX_WAITERS);
    if (crowded) {
        doctor_find(GRADE_WARN, "limits", "'%s' has %u of %u members, and %u of %u waiters",
                    pool->name, pool->members, SB_MAX_MEMBERS, pool->waiting, SB_MAX_WAITERS);
        doctor_add("-> These limits are fixed: start fewer at a time, or split the pool.");
    }
    if (pool->paused) {
        doctor_find(GRADE_WARN, "pools", "'%s' is paused, with %u waiting", pool->name,
                    pool->waiting);
        doctor_add("-> `slotbag resume %s` lends again.", pool->name);
    }
    if (*pool->trouble) {
        doctor_find(GRADE_FAIL, "pools", "'%s' %s: %s", pool->name,
                    pool->shut ? "is shut (out of service)" : "cannot make slots", pool->trouble);
        doctor_add(pool->shut
                       ? "-> End the processes that have '%s' open, or finish destroying it."
                       : "-> Fix that, or `slotbag set` or `slotbag destroy %s`; it keeps trying.",
                   pool->name);
    }
    return !crowded && !pool->paused && !*pool->trouble;
}

static bool check_leases(const struct pool_report *part)
{
    const struct sb_report_pool *pool = part->pool;
    if (!pool->overdue)
        return true;
    bool is_stuck = pool->overdue + pool->cluster.out_of_reach >= pool->slots && pool->waiting;
    doctor_find(is_stuck ? GRADE_FAIL : GRADE_WARN, "leases",
                "'%s' has had %u of its %u slots held for over %s, with %u waiting", pool->name,
                pool->overdue, pool->slots, sb_time_text(pool->leak_after_ns).text, pool->waiting);
    const struct sb_report_holder *holder = NULL;
    for (unsigned listed = 0;
         listed < LEASES_LISTED && (holder = report_next(part, SB_ENTRY_HOLDER, holder));) {
        if (holder->held_ns < pool->leak_after_ns)
            continue;
        const struct sb_report_member *member = report_member(part, holder->member);
        doctor_add("%s (pid %u) has held slot %u for %s; user %s.", member->comm, member->pid,
                   holder->index, sb_time_text(holder->held_ns).text, member->user);
        listed++;
    }
    doctor_add("-> Give long users, such as subscribers, a pool of their own, or add slots.");
    return false;
}

static bool check_slots(const struct pool_report *part)
{
    const char *name = part->pool->name;
    unsigned listed = 0;
    for (const struct sb_report_unavailable *slot = NULL;
         listed < SLOTS_LISTED && (slot = report_next(part, SB_ENTRY_UNAVAILABLE, slot));) {
        if (slot->why != SB_HAS_FAILED)
            continue;
        doctor_find(GRADE_WARN, "slots", "'%s' of '%s' has failed its check", slot->value, name);
        doctor_add("-> It is checked again and again until it passes; `slotbag drain` stops that.");
        listed++;
    }
    for (const struct sb_report_drain *drain = NULL;
         listed < SLOTS_LISTED && (drain = report_next(part, SB_ENTRY_DRAIN, drain)); listed++) {
        doctor_find(GRADE_WARN, "slots", "'%s' of '%s' was drained by %s %s ago%s%s", drain->value,
                    name, drain->user, sb_time_text(drain->ago_ns).text, *drain->reason ? ": " : "",
                    drain->reason);
        doctor_add("-> `slotbag undrain` lends it again.");
    }
    return !listed;
}

static bool check_queues(const struct pool_report *part)
{
    const struct sb_report_pool *pool = part->pool;
    bool healthy = true;
    for (const struct sb_report_queue *queue = NULL;
         (queue = report_next(part, SB_ENTRY_QUEUE, queue));) {
        if (queue->dead_letters) {
            doctor_find(queue->dead_letters >= pool->slots ? GRADE_FAIL : GRADE_WARN, "queues",
                        "'%s' of '%s' has %" PRIu64 " dead letter%s, in a pool of %u", queue->name,
                        pool->name, queue->dead_letters, sb_plural(queue->dead_letters),
                        pool->slots);
            doctor_add("-> Each keeps a slot: `slotbag resend %s %s`, or `slotbag purge %s "
                       "%s" SB_DEAD_SUFFIX "`.",
                       pool->name, queue->name, pool->name, queue->name);
        }
        bool is_left_finished = queue->finished && !pool->members;
        if (is_left_finished) {
            doctor_find(GRADE_WARN, "queues",
                        "'%s' of '%s' is finished, with %" PRIu64
                        " queued, and nobody has the pool open",
                        queue->name, pool->name, queue->depth);
            doctor_add("-> Nothing can be sent to it until `slotbag reopen %s %s`.", pool->name,
                       queue->name);
        }
        healthy &= !queue->dead_letters && !is_left_finished;
    }
    for (const struct sb_report_waiter *waiter = NULL;
         (waiter = report_next(part, SB_ENTRY_WAITER, waiter));) {
        if (!waiter->is_sender || waiter->waited_ns < LONG_SEND_NS)
            continue;
        doctor_find(GRADE_WARN, "queues",
                    "'%s' of '%s' is at its max_depth, and a sender has waited for %s",
                    waiter->queue, pool->name, sb_time_text(waiter->waited_ns).text);
        doctor_add("-> See that its receivers are running, or use keep_latest.");
        return false;
    }
    return healthy;
}

static void check_pools(const struct report *report)
{
    uint32_t count = 0;
    bool healthy = true;
    for (struct pool_report part = {0}; report_next_pool(report, &part); count++) {
        healthy &= check_pool(part.pool);
        healthy &= doctor_check_cluster(&part);
        healthy &= check_leases(&part);
        healthy &= check_slots(&part);
        healthy &= check_queues(&part);
        healthy &= doctor_check_pipeline(&part);
    }
    if (healthy)
        doctor_find(GRADE_OK, "pools", "%u pool%s, none in trouble", count, sb_plural(count));
    if (!is_near(count, SB_MAX_POOLS))
        return;
    doctor_find(GRADE_WARN, "limits", "the daemon has %u of at most %u pools", count, SB_MAX_POOLS);
    doctor_add("-> `slotbag destroy` those that are no longer used.");
}

static void check_daemon(const struct report *report)
{
    const struct sb_report_daemon *daemon = report->daemon;
    bool same = !strcmp(daemon->version, SB_VERSION);
    doctor_find(same ? GRADE_OK : GRADE_WARN, "daemon", "slotbagd %s (pid %u) in %s",
                daemon->version, daemon->pid, report->run_dir.path);
    if (!same)
        doctor_add("-> This is slotbag " SB_VERSION ": restart the daemon. Pools and leases stay.");
    check_probes(daemon);
    check_loop(daemon);
    check_room(&report->run_dir);
    check_descriptors(daemon);
    check_topics(&report->run_dir);
    if (*daemon->history_trouble.text) {
        doctor_find(GRADE_WARN, "history", "%s", daemon->history_trouble.text);
        doctor_add("-> Make room, or fix its directory; monitoring.md says where that is.");
    }
    check_pools(report);
}

static int command_doctor(char **argv)
{
    cli_parse(&doctor_command, argv, &(struct cli_syntax){.takes_no_pool = true});
    check_kernel();
    struct sb_run_dir run_dir;
    struct sb_error error;
    if (sb_run_dir_own(&run_dir, &error) < 0)
        cli_die("%s", error.text);
    bool has_run_dir = check_directory(&run_dir);

    struct reports reports;
    if (reports_fetch(&(struct query){.op = SB_OP_STATUS}, &reports, &error) < 0 && has_run_dir) {
        doctor_find(GRADE_FAIL, "daemon", "%s", error.text);
        doctor_add("-> See %s/" SB_LOG_FILE ", or run slotbagd by hand.", run_dir.path);
        check_room(&run_dir);
    }
    if (*reports.system_outage.text) {
        doctor_find(GRADE_FAIL, "daemon", "%s", reports.system_outage.text);
        doctor_add("-> Until it answers, no process can open its pools, and dead holders keep "
                   "their slots.");
    }
    for (size_t i = 0; i < reports.count; i++)
        check_daemon(&reports.each[i]);
    if (reports.count)
        doctor_check_deadlocks(&reports);
    return doctor_found_failure() ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct cli_command doctor_command = {
    "doctor", command_doctor, "", "check this host, and look for deadlocks", NULL, false};
