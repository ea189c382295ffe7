/* SPDX-License-Identifier: MIT */
/*
 * What goes through the daemon, at sizes ten times apart.
 *
 * Members: that many processes each hold one slot. One more opens and closes the pool, and forks a
 * child that borrows; then all are killed, and the time runs until it has every slot.
 *
 * Slots: one process holds every slot of a new pool, which is the most that there can be to
 * report. Each command is timed from its start to its exit, but `top` until it has drawn the
 * pool; the restart from kill -9 until a new daemon has admitted a member.
 */
#include <err.h>
#include <pty.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "os.h"

#define POOL_NAME "bench"

enum {
    OPENS = 200,
    FORKS = 50,
};

struct fixture {
    struct daemon *daemon;
    unsigned slots;
    unsigned each; /* slots that a holder takes */
    pid_t *holders;
    unsigned holder_count;
    double *figures; /* shared with the harness */
    struct slotbag *pool;
};

static double since(int64_t began_ns, int64_t unit_ns)
{
    return (double)(sb_now_ns() - began_ns) / (double)unit_ns;
}

static void hold(void *argument)
{
    const struct fixture *fixture = argument;
    struct slotbag *pool = daemon_open_pool(fixture->daemon, POOL_NAME);
    struct slotbag_lease lease;

    for (unsigned i = 0; i < fixture->each; i++)
        must(slotbag_borrow(pool, -1, &lease));
    child_ready();
    pause();
}

static void borrow_after_fork(void *argument)
{
    const struct fixture *fixture = argument;
    struct slotbag_lease lease;
    int64_t began_ns = sb_now_ns();

    must(slotbag_borrow(fixture->pool, -1, &lease));
    fixture->figures[1] += since(began_ns, SB_US) / FORKS;
    slotbag_close(fixture->pool);
}

static void come_and_go(void *argument)
{
    struct fixture *fixture = argument;
    int64_t began_ns = sb_now_ns();

    for (int i = 0; i < OPENS; i++)
        slotbag_close(daemon_open_pool(fixture->daemon, POOL_NAME));
    fixture->figures[0] = since(began_ns, SB_US) / OPENS;

    fixture->pool = daemon_open_pool(fixture->daemon, POOL_NAME);
    for (int i = 0; i < FORKS; i++)
        child_finish(child_start(borrow_after_fork, fixture));

    began_ns = sb_now_ns();
    for (unsigned i = 0; i < fixture->holder_count; i++)
        kill(fixture->holders[i], SIGKILL);
    borrow_all(fixture->pool, fixture->slots);
    fixture->figures[2] = since(began_ns, SB_MS);
}

static struct fixture set_up(unsigned slots, unsigned holder_count, unsigned each)
{
    struct fixture fixture = {.daemon = daemon_start(PROBES_IF_POSSIBLE),
                              .slots = slots,
                              .each = each,
                              .holders = allocate(holder_count, sizeof(pid_t)),
                              .holder_count = holder_count,
                              .figures = shared_alloc(MAX_FIGURES * sizeof(double))};

    daemon_create_pool(fixture.daemon, POOL_NAME, slots);
    for (unsigned i = 0; i < holder_count; i++)
        fixture.holders[i] = child_start(hold, &fixture);
    return fixture;
}

static void tear_down(struct fixture *fixture, double figures[])
{
    for (unsigned i = 0; i < fixture->holder_count; i++)
        child_kill(fixture->holders[i]);
    for (int i = 0; i < MAX_FIGURES; i++)
        figures[i] = fixture->figures[i];
    shared_free(fixture->figures);
    free(fixture->holders);
    daemon_stop(fixture->daemon);
}

static void measure_members(void *subject, const void *conditions, double figures[])
{
    unsigned members = *(const unsigned *)subject;
    struct fixture fixture = set_up(members + 1, members, 1);

    (void)conditions;
    child_finish(child_start(come_and_go, &fixture));
    tear_down(&fixture, figures);
}

static double time_command(const char *name, const char *option)
{
    static char output[1 << 16];
    int64_t began_ns = sb_now_ns();
    struct command command = command_start((const char *[]){"slotbag", name, option, NULL});

    while (fread(output, 1, sizeof(output), command.output) > 0) {
    }
    command_finish(&command);
    return since(began_ns, SB_MS);
}

static void launch_top(void *terminal)
{
    if (dup2(*(int *)terminal, STDIN_FILENO) >= 0 && dup2(*(int *)terminal, STDOUT_FILENO) >= 0 &&
        setenv("TERM", "xterm", 1) == 0)
        execlp("slotbag", "slotbag", "top", NULL);
    err(EXIT_FAILURE, "slotbag top");
}

static double time_top(void)
{
    static char drawn[1 << 16];
    int screen = -1;
    int terminal = -1;

    if (openpty(&screen, &terminal, NULL, NULL, &(struct winsize){.ws_row = 40, .ws_col = 120}) !=
        0)
        err(EXIT_FAILURE, "openpty");

    int64_t began_ns = sb_now_ns();
    pid_t top = child_start(launch_top, &terminal);
    close(terminal);
    for (size_t length = 0; !memmem(drawn, length, POOL_NAME, strlen(POOL_NAME));) {
        ssize_t more = read(screen, drawn + length, sizeof(drawn) - length);

        if (more <= 0)
            errx(EXIT_FAILURE, "slotbag top did not draw the pool");
        length += (size_t)more;
    }

    double took_ms = since(began_ns, SB_MS);
    child_kill(top);
    close(screen);
    return took_ms;
}

static void restart(void *argument)
{
    const struct fixture *fixture = argument;
    int64_t began_ns = sb_now_ns();

    kill(fixture->daemon->pid, SIGKILL);
    daemon_open_pool(fixture->daemon, POOL_NAME);
    fixture->figures[4] = since(began_ns, SB_MS);
}

static void measure_slots(void *subject, const void *conditions, double figures[])
{
    unsigned slots = *(const unsigned *)subject;
    struct fixture fixture = set_up(slots, 1, slots);

    (void)conditions;
    fixture.figures[0] = time_command("status", NULL);
    fixture.figures[1] = time_command("status", "--json");
    fixture.figures[2] = time_command("metrics", NULL);
    fixture.figures[3] = time_top();
    child_finish(child_start(restart, &fixture));
    tear_down(&fixture, figures);
}

void bench_scale(void)
{
    static const struct comparison by_members = {
        .title = "Beside many members",
        .figures = {"open + close, us", "after fork, us", "all killed, ms"},
        .rounds = 3,
        .measure = measure_members,
    };
    struct candidate members[] = {
        {.name = "1 member", .subject = &(unsigned){1}},
        {.name = "50 members", .subject = &(unsigned){50}},
        {.name = "500 members", .subject = &(unsigned){500}},
        {.name = "2,000 members", .subject = &(unsigned){2000}},
    };
    static const struct comparison by_slots = {
        .title = "With every slot held",
        .figures = {"status, ms", "--json, ms", "metrics, ms", "top, ms", "restart, ms"},
        .rounds = 3,
        .measure = measure_slots,
    };
    struct candidate slots[] = {
        {.name = "100 slots", .subject = &(unsigned){100}},
        {.name = "100,000 slots", .subject = &(unsigned){100000}},
        {.name = "1,000,000 slots", .subject = &(unsigned){1000000}},
    };

    comparison_run(&by_members, members, SB_LENGTH(members));
    comparison_run(&by_slots, slots, SB_LENGTH(slots));
}
