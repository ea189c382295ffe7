/* SPDX-License-Identifier: MIT */
/*
 * What 50 hosts with 1,000 slots cost etcd and each other. Each host has one member, which holds
 * its share and returns and borrows one slot ten times a second. In a shift, some hosts let go of
 * slots and as many others ask for them. Its writes are counted until demand has settled again.
 */
#include <err.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "bench.h"
#include "child.h"
#include "cluster.h"
#include "comparison.h"
#include "cost.h"
#include "os.h"
#include "target.h"

#define POOL_NAME "bench"
#define HOSTS CLUSTER_MOST_HOSTS
#define SHARE 20
#define SETTLE_NS (3 * SB_SECOND)
#define STEADY_NS (6 * SB_SECOND) /* two renewals */
#define PATIENCE_NS (60 * SB_SECOND)

enum {
    WRITES,
    DONE_MS,
    ETCD_MS,
    HELPER_MS,
    DAEMON_MS,
};

struct member {
    const struct daemon *host;
    atomic_uint wanted;
    atomic_uint held;
};

struct fleet {
    struct cluster *cluster;
    struct member *members;
    pid_t daemons[HOSTS];
};

/* Each of `pairs` hosts passes `slots` to another, one borrow at a time. */
struct shift {
    unsigned first_host;
    unsigned pairs;
    unsigned slots;
};

static void hold_share(void *argument)
{
    struct member *member = argument;
    struct slotbag *pool = daemon_open_pool(member->host, POOL_NAME);
    struct slotbag_lease leases[2 * SHARE];

    must(slotbag_borrow_many(pool, SHARE, -1, leases));
    child_ready();
    for (unsigned held = SHARE;; sleep_ns(100 * SB_MS)) {
        do
            must(slotbag_return(pool, &leases[--held]));
        while (held >= member->wanted);
        while (held < member->wanted)
            must(slotbag_borrow(pool, -1, &leases[held++]));
        member->held = held;
    }
}

static void read_totals(const struct fleet *fleet, double totals[])
{
    int64_t daemons_ns = 0;

    for (unsigned i = 0; i < HOSTS; i++)
        daemons_ns += own_cpu_ns(fleet->daemons[i]);
    totals[WRITES] = (double)cluster_revision(fleet->cluster);
    totals[ETCD_MS] = (double)own_cpu_ns(fleet->cluster->etcd_pid) / SB_MS;
    totals[HELPER_MS] = (double)(cpu_ns(fleet->daemons, HOSTS) - daemons_ns) / HOSTS / SB_MS;
    totals[DAEMON_MS] = (double)daemons_ns / HOSTS / SB_MS;
}

static void measure_shift(void *subject, const void *conditions, double figures[])
{
    const struct shift *shift = subject;
    const struct fleet *fleet = conditions;
    double before[MAX_FIGURES] = {0};
    int64_t start_ns = sb_now_ns();

    read_totals(fleet, before);
    for (unsigned i = 0; i < 2 * shift->pairs; i++) {
        struct member *member = &fleet->members[shift->first_host + i];

        /* A further round shifts them back. */
        member->wanted = member->wanted != SHARE ? SHARE
                         : i % 2                 ? SHARE + shift->slots
                                                 : SHARE - shift->slots;
    }
    for (unsigned i = 0; i < HOSTS; i++)
        for (; fleet->members[i].held != fleet->members[i].wanted; sleep_ns(5 * SB_MS))
            if (sb_now_ns() - start_ns > PATIENCE_NS)
                errx(EXIT_FAILURE, "host %u never got its slots", i);
    figures[DONE_MS] = (double)(sb_now_ns() - start_ns) / SB_MS;
    sleep_ns(shift->pairs ? SETTLE_NS : STEADY_NS);
    read_totals(fleet, figures);
    for (size_t i = 0; i < MAX_FIGURES; i++)
        figures[i] -= before[i];
}

/* Of the daemon's largest child, without the libraries that it shares. */
static double helper_kib(pid_t daemon)
{
    SB_AUTO_FREE char *path = format("/proc/%d/task/%d/children", daemon, daemon);
    FILE *children = fopen(path, "re");
    double most = 0;

    if (!children)
        err(EXIT_FAILURE, "%s", path);
    for (char text[16]; fscanf(children, "%15s", text) == 1;) {
        double kib = strtod(process_status((pid_t)strtol(text, NULL, 10), "RssAnon:"), NULL);

        most = kib > most ? kib : most;
    }
    fclose(children);
    return most;
}

static void state_targets(const struct candidate phases[])
{
    const double *steady = phases[0].median;
    const double *small = phases[1].median;
    const double *large = phases[2].median;
    double steady_ms = (double)STEADY_NS / SB_MS;
    double large_share = (large[DONE_MS] + (double)SETTLE_NS / SB_MS) / steady_ms;

    target_at_most("writes under steady demand", steady[WRITES], 0);
    target_at_most("writes a slot, of 100 moved / of 10", large[WRITES] / small[WRITES] / 10, 1.5);
    target_report("writes a slot, of 100 moved", large[WRITES] / 100);
    target_report("steady: etcd, % of a core", 100 * steady[ETCD_MS] / steady_ms);
    target_report("steady: a helper, % of a core", 100 * steady[HELPER_MS] / steady_ms);
    target_report("a move: etcd's CPU, ms", (large[ETCD_MS] - large_share * steady[ETCD_MS]) / 100);
    target_report("a move: each helper's CPU, ms",
                  (large[HELPER_MS] - large_share * steady[HELPER_MS]) / 100);
}

void bench_cluster_scale(void)
{
    struct fleet fleet = {.cluster = cluster_start(HOSTS)};
    pid_t pids[HOSTS];

    if (!fleet.cluster)
        return;
    /* With host_timeout, since then each renewal costs a read too. */
    cluster_create_pool(fleet.cluster, POOL_NAME, "slots=1000", "host_timeout=30s");
    fleet.members = shared_alloc(HOSTS * sizeof(*fleet.members));
    for (unsigned i = 0; i < HOSTS; i++) {
        fleet.members[i] = (struct member){fleet.cluster->hosts[i], SHARE, SHARE};
        fleet.daemons[i] = fleet.cluster->hosts[i]->pid;
        pids[i] = child_start(hold_share, &fleet.members[i]);
    }
    sleep_ns(SETTLE_NS);

    struct candidate phases[] = {
        {.name = "steady for 6 s", .subject = &(struct shift){0}},
        {.name = "10 slots move", .subject = &(struct shift){0, 1, 10}},
        {.name = "100 slots move", .subject = &(struct shift){2, 10, 10}},
    };
    comparison_run(&(struct comparison){.title = "50 hosts and 1,000 slots; CPU is in ms",
                                        .figures = {[WRITES] = "writes",
                                                    [DONE_MS] = "done in ms",
                                                    [ETCD_MS] = "etcd's CPU",
                                                    [HELPER_MS] = "a helper's",
                                                    [DAEMON_MS] = "a daemon's"},
                                        .rounds = 1,
                                        .measure = measure_shift,
                                        .conditions = &fleet},
                   phases, SB_LENGTH(phases));
    state_targets(phases);
    target_report("a helper's own memory, KiB", helper_kib(fleet.daemons[0]));
    for (unsigned i = 0; i < HOSTS; i++)
        child_kill(pids[i]);
    shared_free(fleet.members);
    cluster_stop(fleet.cluster);
}
