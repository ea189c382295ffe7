#include "bpf/wait_probe.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/settings.h"
#include "wait.skel.h"

#define RING_SIZE_WITH_STACKS (32u << 20)
#define LONGEST_DRAIN_NS (100 * SB_MS)
#define UPROBES "/sys/bus/event_source/devices/uprobe"
#define PROGRAM_PREFIX "on_" /* the rest of a program's name is its probe's */

_Static_assert(WAIT_NAME_SIZE == SB_NAME_SIZE, "a pool's name");
_Static_assert(WAIT_SLOT_SIZE == sizeof(struct sb_slot) && offsetof(struct sb_slot, word) == 0,
               "where the words are");

struct wait_probe {
    struct wait_bpf *skeleton;
    struct ring_buffer *ring;
    wait_listener *on_event;
    int64_t drain_until_ns;
    struct bpf_link **links;
    size_t link_count;
};

static int deliver(void *context, void *data, size_t size)
{
    const struct wait_probe *probe = context;
    const struct wait_event *event = data;
    bool has_snapshot = size >= sizeof(*event) + sizeof(struct wait_snapshot);
    probe->on_event(event, has_snapshot ? (const void *)(event + 1) : NULL);
    return sb_now_ns() < probe->drain_until_ns ? 0 : -EINTR;
}

static bool load(struct wait_probe *probe, const struct wait_settings *settings)
{
    refusal_listen();
    struct wait_bpf *skeleton = probe->skeleton = wait_bpf__open();
    if (!skeleton)
        return false;
    skeleton->rodata->settings = *settings;
    if (settings->stacks)
        bpf_map__set_max_entries(skeleton->maps.events, RING_SIZE_WITH_STACKS);
    if (wait_bpf__load(skeleton) == 0)
        probe->ring = ring_buffer__new(wait_probe_fd(probe), deliver, probe, NULL);
    return probe->ring;
}

struct wait_probe *wait_probe_open(const struct wait_settings *settings, wait_listener *on_event,
                                   struct refusal *why)
{
    struct wait_probe *probe = calloc(1, sizeof(*probe));
    if (!probe) {
        *why = (struct refusal){.text = "there is no memory for the probes"};
        return NULL;
    }
    probe->on_event = on_event;
    if (!load(probe, settings))
        *why = refusal_of_load(errno);
    else if (access(UPROBES, F_OK) < 0) /* attaching would fail as if no file had probes */
        *why = (struct refusal){.text = "the kernel shows no uprobes at " UPROBES};
    else
        return probe;
    wait_probe_close(probe);
    return NULL;
}

void wait_probe_close(struct wait_probe *probe)
{
    if (!probe)
        return;
    while (probe->link_count) /* one by one: libbpf has no lock on what they share */
        bpf_link__destroy(probe->links[--probe->link_count]);
    free(probe->links);
    ring_buffer__free(probe->ring);
    wait_bpf__destroy(probe->skeleton);
    free(probe);
}

static int attach(struct wait_probe *probe, const struct bpf_program *program, const char *path)
{
    struct bpf_link **links =
        reallocarray(probe->links, probe->link_count + 1, sizeof(struct bpf_link *));
    if (!links)
        return -ENOMEM;
    probe->links = links;
    const char *name = bpf_program__name(program) + strlen(PROGRAM_PREFIX);
    refusal_listen();
    links[probe->link_count] = bpf_program__attach_usdt(program, -1, path, "slotbag", name, NULL);
    if (!links[probe->link_count])
        return -errno;
    probe->link_count++;
    return 0;
}

/* Hand-offs are in every file that has probes, and must be heard of before the waits they end. */
int wait_probe_attach(struct wait_probe *probe, const char *path)
{
    const struct wait_bpf *all = probe->skeleton;
    int rc = attach(probe, all->progs.on_hand_off, path);
    if (rc < 0)
        return rc;
    /* The daemon's file has the waiters' probes too, but never waits. */
    const struct bpf_program *const of_daemon[] = {all->progs.on_wait_died, all->progs.on_reclaim,
                                                   all->progs.on_death, all->progs.on_joining,
                                                   NULL};
    const struct bpf_program *const of_member[] = {all->progs.on_wait_end,
                                                   all->progs.on_wait_recheck, NULL};
    rc = attach(probe, all->progs.on_member, path);
    const struct bpf_program *const *next = rc == -ENOENT ? of_member : of_daemon;
    for (rc = rc == -ENOENT ? 0 : rc; rc == 0 && *next; next++)
        rc = attach(probe, *next, path);
    return rc;
}

int wait_probe_watch_daemon(const struct wait_probe *probe, int pidfd, uint32_t daemon)
{
    return bpf_map_update_elem(bpf_map__fd(probe->skeleton->maps.daemons), &pidfd, &daemon, 0);
}

void wait_probe_add_member(const struct wait_probe *probe, struct wait_key member, uint32_t pid)
{
    bpf_map_update_elem(bpf_map__fd(probe->skeleton->maps.members), &member, &pid, BPF_ANY);
}

void wait_probe_add_lease(const struct wait_probe *probe, struct wait_key slot, uint32_t member,
                          int64_t since_ns)
{
    struct wait_slot known = {.first_holder = member + 1, .lease_since_ns = (uint64_t)since_ns};
    if (slot.index < WAIT_SLOTS_SCANNED)
        bpf_map_update_elem(bpf_map__fd(probe->skeleton->maps.slots), &slot, &known, BPF_NOEXIST);
}

int wait_probe_fd(const struct wait_probe *probe)
{
    return bpf_map__fd(probe->skeleton->maps.events);
}

void wait_probe_drain(struct wait_probe *probe)
{
    probe->drain_until_ns = sb_now_ns() + LONGEST_DRAIN_NS;
    ring_buffer__consume(probe->ring);
}

void wait_probe_stop(struct wait_probe *probe)
{
    probe->skeleton->bss->stopped = true;
    probe->drain_until_ns = INT64_MAX;
    ring_buffer__consume(probe->ring);
}

bool wait_probe_state(const struct wait_probe *probe, struct wait_key cell,
                      struct wait_state *state)
{
    return bpf_map_lookup_elem(bpf_map__fd(probe->skeleton->maps.waits), &cell, state) == 0;
}

uint64_t wait_probe_bucket(const struct wait_probe *probe, struct wait_key bucket)
{
    uint64_t count = 0;
    bpf_map_lookup_elem(bpf_map__fd(probe->skeleton->maps.buckets), &bucket, &count);
    return count;
}

uint64_t wait_probe_lost(const struct wait_probe *probe)
{
    return probe->skeleton->bss->lost;
}
