/* SPDX-License-Identifier: MIT */
/*
 * What `slotbag run` costs.
 *
 * A command's cost is the time from its spawn to its exit. A first use starts the daemon and makes
 * the pool too. In a queue, jobs line up one by one at a paused pool of one slot, and each writes
 * its number to a pipe when its turn comes. The CPU while they wait is theirs and the daemon's.
 */
#include <err.h>
#include <fcntl.h>
#include <stdlib.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "cost.h"
#include "daemon.h"
#include "os.h"
#include "target.h"

#define POOL_NAME "bench"
#define REPEATS 100
#define TIMED_JOBS 100
/* Every job wakes in this time, however far back it is. */
#define WAITING_NS (12 * SB_SECOND)

struct invocation {
    const char *const *argv;
    bool first_use;
};

static void measure_cost(void *subject, const void *daemon, double figures[])
{
    const struct invocation *invocation = subject;
    struct daemon *fresh = invocation->first_use ? daemon_prepare(PROBES_IF_POSSIBLE) : NULL;
    int repeats = fresh ? 1 : REPEATS;
    int64_t total_ns = 0;

    daemon_select(fresh ? fresh : daemon);
    for (int i = 0; i < repeats; i++)
        total_ns += time_command(invocation->argv);
    figures[0] = (double)total_ns / repeats / SB_US;
    if (fresh)
        daemon_stop(fresh);
}

static void require_history_of(unsigned jobs)
{
    struct command command =
        command_start((const char *[]){"slotbag", "history", "--json", POOL_NAME, NULL});
    json_t *history = json_loadf(command.output, 0, NULL);

    command_finish(&command);
    if (json_array_size(json_object_get(history, "jobs")) < jobs)
        errx(EXIT_FAILURE, "the history lacks some of the jobs that were timed");
    json_decref(history);
}

void bench_run(void)
{
    /* The history goes where a user's daemon keeps it, and not to the run directory's tmpfs. */
    char backup[] = "/var/tmp/slotbag-bench.XXXXXX";

    if (!mkdtemp(backup))
        err(EXIT_FAILURE, "%s", backup);
    setenv("SLOTBAG_BACKUP_DIR", backup, true);
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    unsetenv("SLOTBAG_BACKUP_DIR");

    char *file = format("%s/flock", daemon->directory);
    const char *flock[] = {"flock", file, "true", NULL};
    const char *run[] = {"slotbag", "run", POOL_NAME, "--", "true", NULL};
    const char *create[] = {"slotbag", "run", POOL_NAME, "--values", "0-3", "--", "true", NULL};
    const struct comparison comparison = {
        .title = "Running true(1)",
        .figures = {"us"},
        .rounds = 11,
        .measure = measure_cost,
        .conditions = daemon,
    };
    struct candidate ways[] = {
        {.name = "flock", .subject = &(struct invocation){flock, false}},
        {.name = "slotbag run", .subject = &(struct invocation){run, false}},
        {.name = "its first use", .subject = &(struct invocation){create, true}},
    };

    time_command(create);
    comparison_run(&comparison, ways, SB_LENGTH(ways));
    daemon_select(daemon);
    require_history_of(REPEATS * (forced_rounds ? forced_rounds : comparison.rounds));
    target_at_most("slotbag run / flock", ways[1].median[0] / ways[0].median[0], 1.5);
    target_at_most("first use / flock", ways[2].median[0] / ways[0].median[0], 15);
    free(file);
    daemon_stop(daemon);
    scratch_remove(backup);
}

enum {
    JOB_US,
    OUT_OF_ORDER,
    WAITING_CPU
};

struct line {
    unsigned jobs;
    const char *fair;
};

struct ticket {
    unsigned number;
    int pipe;
};

static void become_job(void *argument)
{
    const struct ticket *ticket = argument;

    if (dup2(ticket->pipe, STDOUT_FILENO) >= 0)
        execlp("slotbag", "slotbag", "run", POOL_NAME, "--", "echo", format("%u", ticket->number),
               NULL);
    err(EXIT_FAILURE, "slotbag");
}

static void become_resume(void *unused)
{
    (void)unused;
    execlp("slotbag", "slotbag", "resume", POOL_NAME, NULL);
    err(EXIT_FAILURE, "slotbag");
}

static unsigned count_waiters(void)
{
    json_t *status = daemon_status(POOL_NAME);
    int waiting = 0;

    if (json_unpack(status, "{s:[{s:i}]}", "pools", "waiting", &waiting) != 0)
        errx(EXIT_FAILURE, "slotbag status does not say how many wait");
    json_decref(status);
    return (unsigned)waiting;
}

/* In percent of one core, and with their children: it is a job's keeper that waits. */
static double cpu_while_waiting(const pid_t pids[], unsigned count)
{
    int64_t start_ns = sb_now_ns();
    int64_t before_ns = cpu_ns(pids, count);

    sleep_ns(WAITING_NS);

    int64_t elapsed_ns = sb_now_ns() - start_ns;
    return 100.0 * (double)(cpu_ns(pids, count) - before_ns) / (double)elapsed_ns;
}

/*
 * Reads to the pipe's end, and counts the numbers that came after a higher one. Only the first jobs
 * are timed, since a long line is short by the end.
 */
static void follow_jobs(int pipe, double figures[])
{
    FILE *numbers = fdopen(pipe, "r");
    unsigned overtaken = 0;
    unsigned count = 0;
    long highest = 0;
    int64_t first_ns = 0;

    if (!numbers)
        err(EXIT_FAILURE, "fdopen");
    for (char line[16]; fgets(line, sizeof(line), numbers);) {
        long number = strtol(line, NULL, 10);

        if (++count == 1)
            first_ns = sb_now_ns();
        if (count == TIMED_JOBS)
            figures[JOB_US] = (double)(sb_now_ns() - first_ns) / (TIMED_JOBS - 1) / SB_US;
        overtaken += number < highest;
        highest = number > highest ? number : highest;
    }
    fclose(numbers);
    figures[OUT_OF_ORDER] = overtaken;
}

static void measure_queue(void *subject, const void *conditions, double figures[])
{
    bool lets_them_wait = *(const bool *)conditions;
    const struct line *line = subject;
    unsigned jobs = line->jobs;
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    pid_t *pids = allocate(jobs + 1, sizeof(*pids));
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) != 0)
        err(EXIT_FAILURE, "pipe");
    time_command((const char *[]){"slotbag", "create", POOL_NAME, "--values", "0", "--fair",
                                  line->fair, NULL});
    time_command((const char *[]){"slotbag", "pause", POOL_NAME, NULL});
    for (unsigned i = 0; i < jobs; i++) {
        pids[i] = child_start(become_job, &(struct ticket){i, ends[1]});
        for (int tries = 0; count_waiters() <= i; tries++)
            if (tries == 1000)
                errx(EXIT_FAILURE, "job %u never joined the queue", i);
    }
    close(ends[1]);
    pids[jobs] = daemon->pid;
    if (lets_them_wait)
        figures[WAITING_CPU] = cpu_while_waiting(pids, jobs + 1);

    pid_t resume = child_start(become_resume, NULL);
    follow_jobs(ends[0], figures);
    child_finish(resume);
    for (unsigned i = 0; i < jobs; i++)
        child_finish(pids[i]);
    free(pids);
    daemon_stop(daemon);
}

void bench_queue(void)
{
    const struct comparison comparison = {
        .title = "Draining a queue of jobs",
        .figures = {[JOB_US] = "us a job", [OUT_OF_ORDER] = "overtaken"},
        .rounds = 3,
        .measure = measure_queue,
        .conditions = &(bool){false},
    };
    struct candidate queues[] = {
        {.name = "100 jobs", .subject = &(struct line){100, "eventual"}, .is_slotbag = true},
        {.name = "1,000 jobs", .subject = &(struct line){1000, "eventual"}, .is_slotbag = true},
        {.name = "100, fair=users", .subject = &(struct line){100, "users"}},
        {.name = "1,000, fair=users", .subject = &(struct line){1000, "users"}},
    };

    comparison_run(&comparison, queues, SB_LENGTH(queues));
    target_at_most("jobs overtaken, of 1,000", queues[1].median[OUT_OF_ORDER], 0);
    target_at_most("cost a job, of 1,000 / of 100",
                   queues[1].median[JOB_US] / queues[0].median[JOB_US], 1);
    target_at_most("the same with fair=users", queues[3].median[JOB_US] / queues[2].median[JOB_US],
                   1);
}

void bench_waiting(void)
{
    const struct comparison comparison = {
        .title = "Jobs that wait for 12 s, and then drain",
        .figures =
            {[JOB_US] = "us a job", [OUT_OF_ORDER] = "overtaken", [WAITING_CPU] = "waiting, % CPU"},
        .rounds = 1,
        .measure = measure_queue,
        .conditions = &(bool){true},
    };
    struct candidate queue = {
        .name = "1,000 jobs", .subject = &(struct line){1000, "eventual"}, .is_slotbag = true};

    comparison_run(&comparison, &queue, 1);
    target_at_most("1,000 waiting jobs, % of a core", queue.median[WAITING_CPU], 1);
}
