#include "client/cli/doctor/deadlocks.h"

#include <stdio.h>
#include <sys/stat.h>

#include "client/cli/cli.h"
#include "client/cli/doctor/findings.h"
#include "common/clock.h"

#define STEADY_NS (300 * SB_MS)
#define MAX_ANCESTORS 32

struct line {
    const struct sb_report_pool *pool;
    uint32_t stuck_slots;
    bool blocked; /* by a stuck waiter, who goes before those behind it */
};

struct wait {
    struct line *line;
    const struct sb_report_member *who;
    uint32_t need;
    bool all_threads_wait; /* of its process */
    bool stuck;
    size_t walk; /* the search for cycles that visited this, or 0 */
    pid_t ancestors[MAX_ANCESTORS];
};

/* All of one member's slots. */
struct hold {
    struct line *line;
    const struct sb_report_member *who;
    uint32_t slots;
    struct wait *until; /* a stuck wait that keeps them held, or NULL */
};

struct graph {
    struct line *lines;
    struct wait *waits; /* each pool's in order */
    struct hold *holds;
    size_t line_count;
    size_t wait_count;
    size_t hold_count;
    bool certain; /* do not suppose that a process's other threads are stuck with one */
};

static void free_graph(struct graph *graph)
{
    free(graph->lines);
    free(graph->waits);
    free(graph->holds);
}

static void add_pool(struct graph *graph, const struct pool_report *part, int64_t least_age_ns)
{
    struct line *line = &graph->lines[graph->line_count++];
    line->pool = part->pool;
    const struct sb_report_waiter *waiter = NULL;
    while ((waiter = report_next(part, SB_ENTRY_WAITER, waiter))) {
        const struct sb_report_member *who = report_member(part, waiter->member);
        if (who->pid && !*waiter->queue && !waiter->stalled && !waiter->wants_more &&
            waiter->waited_ns >= least_age_ns)
            graph->waits[graph->wait_count++] =
                (struct wait){.line = line, .who = who, .need = waiter->need};
    }
    uint32_t slots[SB_MAX_MEMBERS] = {0};
    const struct sb_report_holder *holder = NULL;
    while ((holder = report_next(part, SB_ENTRY_HOLDER, holder)))
        slots[holder->member % SB_MAX_MEMBERS] += holder->held_ns >= least_age_ns;
    for (uint32_t member = 0; member < SB_MAX_MEMBERS; member++)
        if (slots[member] && part->members[member])
            graph->holds[graph->hold_count++] =
                (struct hold){.line = line, .who = part->members[member], .slots = slots[member]};
}

static void look_up_process(const struct graph *graph, struct wait *wait)
{
    pid_t pid = (pid_t)wait->who->pid;
    nlink_t waiting = 0;
    for (size_t i = 0; i < graph->wait_count; i++)
        waiting += graph->waits[i].who->pid == wait->who->pid;
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/task", pid);
    struct stat threads;
    wait->all_threads_wait =
        stat(path, &threads) == 0 && threads.st_nlink <= waiting + 2; /* . and .. */
    struct sb_proc proc;
    for (int i = 0; i < MAX_ANCESTORS && pid > 1 && sb_proc_read(pid, &proc); i++)
        pid = wait->ancestors[i] = proc.parent;
}

static struct graph build(const struct reports *reports, int64_t least_age_ns)
{
    size_t pools = 1;
    size_t waiters = 1;
    size_t members = 1;
    for (size_t i = 0; i < reports->count; i++) {
        for (struct pool_report part = {0}; report_next_pool(&reports->each[i], &part); pools++) {
            waiters += part.pool->waiting;
            members += part.pool->members;
        }
    }
    struct graph graph = {.lines = or_die(calloc(pools, sizeof(struct line))),
                          .waits = or_die(calloc(waiters, sizeof(struct wait))),
                          .holds = or_die(calloc(members, sizeof(struct hold)))};
    for (size_t i = 0; i < reports->count; i++)
        for (struct pool_report part = {0}; report_next_pool(&reports->each[i], &part);)
            if (part.pool->waiting || part.pool->held)
                add_pool(&graph, &part, least_age_ns);
    for (size_t i = 0; i < graph.wait_count; i++)
        look_up_process(&graph, &graph.waits[i]);
    return graph;
}

static bool keeps_held(const struct graph *graph, const struct wait *wait, const struct hold *hold)
{
    /* Only a build waits while it holds slots, and it is running on those. */
    if (hold->who->keeper && wait->who == hold->who)
        return false;
    /* A job's slots stay held until all its processes have ended. */
    for (int i = 0; hold->who->keeper && i < MAX_ANCESTORS && wait->ancestors[i]; i++)
        if ((uint32_t)wait->ancestors[i] == hold->who->keeper)
            return true;
    /* Some threads holding and others waiting, all in one pool, is only a busy server. */
    return wait->who->pid == hold->who->pid &&
           (wait->all_threads_wait || (!graph->certain && wait->line != hold->line));
}

static void count_stuck_slots(struct graph *graph)
{
    for (size_t i = 0; i < graph->line_count; i++)
        graph->lines[i] = (struct line){.pool = graph->lines[i].pool};
    struct wait *end = graph->waits + graph->wait_count;
    for (struct hold *hold = graph->holds; hold < graph->holds + graph->hold_count; hold++) {
        struct wait *wait = hold->until; /* those before it have been ruled out */
        while (wait && wait < end && !(wait->stuck && keeps_held(graph, wait, hold)))
            wait++;
        hold->until = wait == end ? NULL : wait;
        hold->line->stuck_slots += hold->until ? hold->slots : 0;
    }
}

static bool release_some(struct graph *graph)
{
    bool any = false;
    for (struct wait *wait = graph->waits; wait < graph->waits + graph->wait_count; wait++) {
        struct line *line = wait->line;
        if (!wait->stuck)
            continue;
        line->blocked |=
            line->stuck_slots && (uint64_t)wait->need + line->stuck_slots > line->pool->slots;
        wait->stuck = line->blocked;
        any |= !wait->stuck;
    }
    return any;
}

/* Gives how many waiters are stuck. */
static size_t reduce(struct graph *graph, bool certain)
{
    graph->certain = certain;
    for (size_t i = 0; i < graph->wait_count; i++)
        graph->waits[i].stuck = true;
    for (size_t i = 0; i < graph->hold_count; i++)
        graph->holds[i].until = graph->waits;
    do
        count_stuck_slots(graph);
    while (release_some(graph));
    size_t stuck = 0;
    for (size_t i = 0; i < graph->wait_count; i++)
        stuck += graph->waits[i].stuck;
    return stuck;
}

/* A stuck waiter's pool always has a stuck holder. */
static const struct hold *blocking_hold(const struct graph *graph, const struct wait *wait)
{
    const struct hold *hold = graph->holds;
    while (hold->line != wait->line || !hold->until)
        hold++;
    return hold;
}

static void print_cycle(const struct graph *graph, const struct wait *first)
{
    doctor_find(graph->certain ? GRADE_FAIL : GRADE_WARN, "deadlock", "these wait in a circle%s:",
                graph->certain ? "" : ", unless their other threads return a slot");
    const struct wait *wait = first;
    do {
        const struct hold *hold = blocking_hold(graph, wait);
        char inside[64] = "";
        if (hold->until->who->pid != hold->who->pid)
            snprintf(inside, sizeof(inside), ", a job that includes pid %u", hold->until->who->pid);
        doctor_add("  %s (pid %u) waits for '%s', held by %s (pid %u)%s", wait->who->comm,
                   wait->who->pid, wait->line->pool->name, hold->who->comm, hold->who->pid, inside);
        wait = hold->until;
    } while (wait != first);
}

static void print_cycles(struct graph *graph)
{
    for (size_t walk = 1; walk <= graph->wait_count; walk++) {
        struct wait *wait = &graph->waits[walk - 1];
        for (; wait->stuck && !wait->walk; wait = blocking_hold(graph, wait)->until)
            wait->walk = walk;
        if (wait->walk == walk)
            print_cycle(graph, wait);
    }
}

/* Pools are not read at one moment, so believe only the waits and leases that last a while. */
static bool confirm(void)
{
    struct timespec pause = sb_timespec(STEADY_NS);
    nanosleep(&pause, NULL);
    struct reports reports;
    struct sb_error ignored; /* it answered a moment ago */
    reports_fetch(&(struct query){.op = SB_OP_STATUS}, &reports, &ignored);
    struct graph graph __attribute__((cleanup(free_graph))) = build(&reports, STEADY_NS);
    size_t stuck = reduce(&graph, true);
    if (!stuck)
        stuck = reduce(&graph, false);
    if (!stuck)
        return false;
    print_cycles(&graph);
    doctor_add("-> %zu waiter%s stuck until one times out or is killed. Take pools in one order, "
               "and several slots in one call.",
               stuck, stuck == 1 ? " is" : "s are");
    return true;
}

void doctor_check_deadlocks(const struct reports *reports)
{
    struct graph graph __attribute__((cleanup(free_graph))) = build(reports, 0);
    if (!reduce(&graph, false) || !confirm())
        doctor_find(GRADE_OK, "deadlock", "nobody waits in a circle");
}
