#include "daemon/os/inherited.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "common/cleanup.h"
#include "common/proc.h"

#define IOPRIO_WHO_PROCESS 1
#define USUAL_TIMER_SLACK_NS 50000
#define USUAL_STACK ((rlim_t)8 << 20)
#define NO_CGROUP_LIMIT (INT64_C(1) << 62) /* version 1 writes "none" as a huge number */
#define OOM_SCORE "/proc/self/oom_score_adj"

static const struct {
    __rlimit_resource_t resource;
    const char *name; /* NULL for one that is usually limited */
} limits[] = {{RLIMIT_AS, "ulimit -v"},    {RLIMIT_CPU, "ulimit -t"}, {RLIMIT_DATA, "ulimit -d"},
              {RLIMIT_FSIZE, "ulimit -f"}, {RLIMIT_NPROC, NULL},      {RLIMIT_MEMLOCK, NULL}};

void inherited_shed_limits(void)
{
    struct rlimit limit;
    for (size_t i = 0; i < SB_LENGTH(limits); i++)
        if ((!limits[i].name ||
             setrlimit(limits[i].resource, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}) < 0) &&
            getrlimit(limits[i].resource, &limit) == 0)
            setrlimit(limits[i].resource, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    if (getrlimit(RLIMIT_STACK, &limit) == 0 && limit.rlim_max >= USUAL_STACK)
        setrlimit(RLIMIT_STACK, &(struct rlimit){USUAL_STACK, limit.rlim_max});

    setpriority(PRIO_PROCESS, 0, 0);
    sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0});
    syscall(SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, 0);
    prctl(PR_SET_TIMERSLACK, USUAL_TIMER_SLACK_NS);
    cpu_set_t all;
    memset(&all, 0xff, sizeof(all));
    sched_setaffinity(0, sizeof(all), &all);
    SB_AUTO_CLOSE int score = open(OOM_SCORE, O_WRONLY | O_CLOEXEC);
    if (score >= 0)
        dprintf(score, "0");
}

void inherited_shed_environment(void)
{
    static const char *const kept[] = {
        "SLOTBAG_BPF=", "SLOTBAG_BIAS=", "SLOTBAG_HOST_NAME=", "LIBBPF_LOG_LEVEL="};
    char **next = environ;
    for (char **variable = environ; variable && *variable; variable++) {
        bool is_kept = false;
        for (size_t i = 0; i < SB_LENGTH(kept); i++)
            is_kept |= !strncmp(*variable, kept[i], strlen(kept[i]));
        if (is_kept)
            *next++ = *variable;
        else
            explicit_bzero(*variable, strlen(*variable)); /* or /proc would still show it */
    }
    if (next)
        *next = NULL;
}

/* The number that a file starts with; 0 if there is none. */
static long long read_number(const char *path)
{
    char text[32] = "";
    SB_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd >= 0 && read(fd, text, sizeof(text) - 1) > 0 ? strtoll(text, NULL, 10) : 0;
}

/* Cuts the path back to the nearest cgroup that has this limit. False if none has. */
static bool find_limit(const char *mount, char *cgroup, const char *file)
{
    for (char *slash = NULL; *cgroup; *slash = '\0') {
        char path[2 * PATH_MAX];
        snprintf(path, sizeof(path), "/sys/fs/cgroup/%s%s/%s", mount, cgroup, file);
        long long limit = read_number(path);
        if (limit > 0 && limit < NO_CGROUP_LIMIT)
            return strcmp(cgroup, "/") != 0; /* a container's own, which every client shares */
        if (!(slash = strrchr(cgroup, '/')))
            break;
    }
    return false;
}

static void describe_cgroups(FILE *out)
{
    static const struct {
        const char *controller; /* "" for version 2 */
        const char *file;
        const char *what;
    } kinds[] = {{"", "memory.max", "memory"},
                 {"", "cpu.max", "CPU"},
                 {"memory", "memory.limit_in_bytes", "memory"},
                 {"cpu", "cpu.cfs_quota_us", "CPU"},
                 {"cpu,cpuacct", "cpu.cfs_quota_us", "CPU"}};
    FILE *list = fopen("/proc/self/cgroup", "re");
    for (char line[PATH_MAX]; list && fgets(line, sizeof(line), list);) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controller = strsep(&rest, ":");
        for (size_t i = 0; rest && i < SB_LENGTH(kinds); i++) {
            char cgroup[PATH_MAX];
            snprintf(cgroup, sizeof(cgroup), "%.*s", (int)strcspn(rest, "\n"), rest);
            if (!strcmp(controller, kinds[i].controller) &&
                find_limit(controller, cgroup, kinds[i].file))
                fprintf(out, ", the %s limit of cgroup %s", kinds[i].what, cgroup);
        }
    }
    if (list)
        fclose(list);
}

/* What PID 1 has too, as in most containers, came from no client. */
static bool is_set_in_init(const char *field)
{
    bool is_set = false;
    FILE *status = fopen("/proc/1/status", "re");
    for (char line[128]; status && fgets(line, sizeof(line), status);)
        is_set |= !strncmp(line, field, strlen(field)) && strtol(line + strlen(field), NULL, 10);
    if (status)
        fclose(status);
    return is_set;
}

static void describe_namespaces(FILE *out, pid_t client)
{
    static const char *const kinds[] = {"mnt", "net", "pid", "user"};
    for (size_t i = 0; i < SB_LENGTH(kinds); i++) {
        uint64_t theirs = client > 0 ? sb_proc_namespace(client, kinds[i]) : 0;
        if (theirs ? theirs != sb_proc_namespace(getpid(), kinds[i])
                   : !client && !strcmp(kinds[i], "pid"))
            fprintf(out, ", %s namespace", kinds[i]);
    }
}

void inherited_describe(pid_t client, struct sb_error *description)
{
    char text[sizeof(description->text)] = "";
    FILE *out = fmemopen(text, sizeof(text) - 1, "w");
    if (!out)
        return;
    if (getpriority(PRIO_PROCESS, 0) > 0)
        fprintf(out, ", nice %d", getpriority(PRIO_PROCESS, 0));
    if (sched_getscheduler(0) == SCHED_IDLE)
        fputs(", idle scheduling", out);
    if (read_number(OOM_SCORE) > read_number("/proc/1/oom_score_adj") && read_number(OOM_SCORE) > 0)
        fprintf(out, ", oom_score_adj %lld", read_number(OOM_SCORE));
    struct rlimit limit;
    for (size_t i = 0; i < SB_LENGTH(limits); i++)
        if (limits[i].name && getrlimit(limits[i].resource, &limit) == 0 &&
            limit.rlim_cur != RLIM_INFINITY)
            fprintf(out, ", %s", limits[i].name);
    if (prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) > 0 && !is_set_in_init("NoNewPrivs:"))
        fputs(", no_new_privs", out);
    if (prctl(PR_GET_SECCOMP) > 0 && !is_set_in_init("Seccomp:"))
        fputs(", a seccomp filter", out);
    describe_namespaces(out, client);
    describe_cgroups(out);
    fclose(out);
    sb_fail(description, 0, "%s", *text ? text + strlen(", ") : "");
}
