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
#include "contest.h"
#include "daemon.h"
#include "os.h"

#define POOL_NAME "bench"

enum {
    OPENS = 200,
    FORKS = 50,
};

struct scene {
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
    const struct scene *scene = argument;
    struct slotbag *pool = daemon_open_pool(scene->daemon, POOL_NAME);
    struct slotbag_lease lease;

    for (unsigned i = 0; i < scene->each; i++)
        must(slotbag_borrow(pool, -1, &lease));
    child_ready();
    pause();
}

static void borrow_after_fork(void *argument)
{
    const struct scene *scene = argument;
    struct slotbag_lease lease;
    int64_t began_ns = sb_now_ns();

    must(slotbag_borrow(scene->pool, -1, &lease));
    scene->figures[1] += since(began_ns, SB_US) / FORKS;
    slotbag_close(scene->pool);
}

static void come_and_go(void *argument)
{
    struct scene *scene = argument;
    int64_t began_ns = sb_now_ns();

    for (int i = 0; i < OPENS; i++)
        slotbag_close(daemon_open_pool(scene->daemon, POOL_NAME));
    scene->figures[0] = since(began_ns, SB_US) / OPENS;

    scene->pool = daemon_open_pool(scene->daemon, POOL_NAME);
    for (int i = 0; i < FORKS; i++)
        child_finish(child_start(borrow_after_fork, scene));

    began_ns = sb_now_ns();
    for (unsigned i = 0; i < scene->holder_count; i++)
        kill(scene->holders[i], SIGKILL);
    borrow_all(scene->pool, scene->slots);
    scene->figures[2] = since(began_ns, SB_MS);
}

static struct scene set_scene(unsigned slots, unsigned holder_count, unsigned each)
{
    struct scene scene = {.daemon = daemon_start(PROBES_IF_POSSIBLE),
                          .slots = slots,
                          .each = each,
                          .holders = allocate(holder_count, sizeof(pid_t)),
                          .holder_count = holder_count,
                          .figures = shared_alloc(MAX_FIGURES * sizeof(double))};

    daemon_create_pool(scene.daemon, POOL_NAME, slots);
    for (unsigned i = 0; i < holder_count; i++)
        scene.holders[i] = child_start(hold, &scene);
    return scene;
}

static void strike_scene(struct scene *scene, double figures[])
{
    for (unsigned i = 0; i < scene->holder_count; i++)
        child_kill(scene->holders[i]);
    for (int i = 0; i < MAX_FIGURES; i++)
        figures[i] = scene->figures[i];
    shared_free(scene->figures);
    free(scene->holders);
    daemon_stop(scene->daemon);
}

static void measure_members(void *subject, const void *conditions, double figures[])
{
    unsigned members = *(const unsigned *)subject;
    struct scene scene = set_scene(members + 1, members, 1);

    (void)conditions;
    child_finish(child_start(come_and_go, &scene));
    strike_scene(&scene, figures);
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
    const struct scene *scene = argument;
    int64_t began_ns = sb_now_ns();

    kill(scene->daemon->pid, SIGKILL);
    daemon_open_pool(scene->daemon, POOL_NAME);
    scene->figures[4] = since(began_ns, SB_MS);
}

static void measure_slots(void *subject, const void *conditions, double figures[])
{
    unsigned slots = *(const unsigned *)subject;
    struct scene scene = set_scene(slots, 1, slots);

    (void)conditions;
    scene.figures[0] = time_command("status", NULL);
    scene.figures[1] = time_command("status", "--json");
    scene.figures[2] = time_command("metrics", NULL);
    scene.figures[3] = time_top();
    child_finish(child_start(restart, &scene));
    strike_scene(&scene, figures);
}

void bench_scale(void)
{
    static const struct contest by_members = {
        .title = "Beside many members",
        .figures = {"open + close, us", "after fork, us", "all killed, ms"},
        .rounds = 3,
        .measure = measure_members,
    };
    struct contender members[] = {
        {.name = "1 member", .subject = &(unsigned){1}},
        {.name = "50 members", .subject = &(unsigned){50}},
        {.name = "500 members", .subject = &(unsigned){500}},
        {.name = "2,000 members", .subject = &(unsigned){2000}},
    };
    static const struct contest by_slots = {
        .title = "With every slot held",
        .figures = {"status, ms", "--json, ms", "metrics, ms", "top, ms", "restart, ms"},
        .rounds = 3,
        .measure = measure_slots,
    };
    struct contender slots[] = {
        {.name = "100 slots", .subject = &(unsigned){100}},
        {.name = "100,000 slots", .subject = &(unsigned){100000}},
        {.name = "1,000,000 slots", .subject = &(unsigned){1000000}},
    };

    contest_run(&by_members, members, SB_LENGTH(members));
    contest_run(&by_slots, slots, SB_LENGTH(slots));
}
