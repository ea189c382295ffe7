#include "bpf/exit_probe.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include "exit.skel.h"

/* From this release the tracepoint fires before the memory is freed; until then, after. */
#define FIRST_EARLY_TRACEPOINT "6.16"
#define FIRST_PID_NAMESPACE 0xeffffffcu /* PROC_PID_INIT_INO */

struct exit_probe {
    struct exit_bpf *skeleton;
    struct ring_buffer *ring;
    void (*on_event)(const struct exit_event *event);
    bool by_fentry;
};

static bool tracepoint_is_early(void)
{
    struct utsname system;
    return uname(&system) == 0 && strverscmp(system.release, FIRST_EARLY_TRACEPOINT) >= 0;
}

/*
 * Attaching or detaching fentry waits for exiting tasks. The dying init of a PID namespace is one,
 * and waits in turn for us if we are inside; on 6.1 that can hang the kernel's RCU thread for good.
 */
static bool may_use_fentry(void)
{
    struct stat namespace;
    return stat("/proc/self/ns/pid", &namespace) == 0 && namespace.st_ino == FIRST_PID_NAMESPACE;
}

static int deliver(void *context, void *data, size_t size)
{
    const struct exit_probe *probe = context;
    if (size >= sizeof(struct exit_event))
        probe->on_event(data);
    return 0;
}

static struct exit_bpf *attach(bool by_fentry)
{
    refusal_listen();
    struct exit_bpf *skeleton = exit_bpf__open();
    if (!skeleton)
        return NULL;
    bpf_program__set_autoload(skeleton->progs.on_taskstats, by_fentry);
    bpf_program__set_autoload(skeleton->progs.on_tracepoint, !by_fentry);
    int rc = exit_bpf__load(skeleton);
    if (rc == 0)
        rc = exit_bpf__attach(skeleton);
    if (rc == 0)
        return skeleton;
    exit_bpf__destroy(skeleton);
    errno = -rc;
    return NULL;
}

struct exit_probe *exit_probe_open(void (*on_event)(const struct exit_event *event),
                                   struct refusal *why)
{
    struct exit_probe *probe = calloc(1, sizeof(*probe));
    if (!probe) {
        *why = (struct refusal){.text = "there is no memory for the probes"};
        return NULL;
    }
    probe->on_event = on_event;
    probe->skeleton = tracepoint_is_early() || !may_use_fentry() ? NULL : attach(true);
    probe->by_fentry = probe->skeleton;
    if (!probe->skeleton)
        probe->skeleton = attach(false);
    if (probe->skeleton)
        probe->ring = ring_buffer__new(exit_probe_fd(probe), deliver, probe, NULL);
    if (probe->ring)
        return probe;
    *why = refusal_of_load(errno);
    exit_probe_close(probe);
    return NULL;
}

void exit_probe_close(struct exit_probe *probe)
{
    if (!probe)
        return;
    ring_buffer__free(probe->ring);
    exit_bpf__destroy(probe->skeleton);
    free(probe);
}

const char *exit_probe_hook(const struct exit_probe *probe)
{
    return probe->by_fentry ? "fentry/taskstats_exit" : "raw_tp/sched_process_exit";
}

bool exit_probe_is_early(const struct exit_probe *probe)
{
    return probe->by_fentry || tracepoint_is_early();
}

int exit_probe_watch(const struct exit_probe *probe, int pidfd, uint64_t cookie)
{
    int map = bpf_map__fd(probe->skeleton->maps.watched);
    struct exit_watch watch = {.cookie = cookie};
    int rc = bpf_map_update_elem(map, &pidfd, &watch, BPF_NOEXIST);
    return rc == -EEXIST ? 0 : rc;
}

void exit_probe_unwatch(const struct exit_probe *probe, int pidfd)
{
    bpf_map_delete_elem(bpf_map__fd(probe->skeleton->maps.watched), &pidfd);
}

int exit_probe_fd(const struct exit_probe *probe)
{
    return bpf_map__fd(probe->skeleton->maps.events);
}

void exit_probe_drain(struct exit_probe *probe)
{
    ring_buffer__consume(probe->ring);
}

uint64_t exit_probe_dropped(const struct exit_probe *probe)
{
    return probe->skeleton->bss->dropped;
}
