#include "daemon/os/probes.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "bpf/exit_probe.h"
#include "daemon/os/log.h"
#include "daemon/os/task.h"

static struct {
    struct task task;
    void (*on_event)(const struct exit_event *event);
    void (*on_loaded)(void);
    struct exit_probe *probe;
    struct refusal refusal;
} loading;

static struct exit_probe *probe;
static struct watcher events = {.fd = -1};
struct probes probes;

static void load(struct task *task)
{
    (void)task;
    loading.probe = exit_probe_open(loading.on_event, &loading.refusal);
    malloc_trim(0); /* libbpf read the kernel's type information, some megabytes of it */
}

static void on_events(struct watcher *watcher)
{
    (void)watcher;
    probes_drain();
}

static void announce(void)
{
    log_line("deaths are seen by %s: %s", probe ? "eBPF" : "pidfd", probes.detail);
}

static void finish_loading(struct task *task)
{
    (void)task;
    probes.are_loading = false;
    probe = loading.probe;
    probes.are_on = probe;
    if (probe) {
        events = (struct watcher){.fd = exit_probe_fd(probe), .on_ready = on_events};
        loop_watch(&events); /* failing that, pidfds still tell of every death */
        snprintf(probes.detail, sizeof(probes.detail), "%s%s", exit_probe_hook(probe),
                 exit_probe_is_early(probe) ? "" : ", which on this kernel runs late");
        loading.on_loaded();
    } else {
        snprintf(probes.detail, sizeof(probes.detail), "%s",
                 loading.refusal.lacks_privilege ? "probes need root, or CAP_BPF and CAP_PERFMON"
                                                 : loading.refusal.text);
    }
    announce();
}

void probes_start(void (*on_event)(const struct exit_event *event), void (*on_loaded)(void))
{
    const char *wish = getenv("SLOTBAG_BPF");
    if (wish && (!strcasecmp(wish, "off") || !strcmp(wish, "0"))) {
        snprintf(probes.detail, sizeof(probes.detail), "SLOTBAG_BPF=off");
        announce();
        return;
    }
    loading.task = (struct task){.work = load, .on_done = finish_loading};
    loading.on_event = on_event;
    loading.on_loaded = on_loaded;
    probes.are_loading = true;
    if (!task_try_start(&loading.task))
        task_run_here(&loading.task);
}

void probes_stop(void)
{
    loop_unwatch(&events);
    exit_probe_close(probe);
    probe = NULL;
    probes.are_on = false;
}

uint64_t probes_dropped(void)
{
    return probe ? exit_probe_dropped(probe) : 0;
}

void probes_watch(int pidfd, uint64_t cookie)
{
    if (probe)
        exit_probe_watch(probe, pidfd, cookie); /* failing that, the pidfd still tells */
}

void probes_unwatch(int pidfd)
{
    if (probe)
        exit_probe_unwatch(probe, pidfd);
}

void probes_drain(void)
{
    if (probe)
        exit_probe_drain(probe);
}
