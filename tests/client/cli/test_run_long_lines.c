/* Jobs in a line that stands still seldom wake, and yet get past those that are stopped. */
#include <signal.h>

#include "shm/cell.h"
#include "tests/support/mock_command.h"

#define JOBS 9
#define LAST (JOBS - 1)

static struct sb_bag bag;
static struct program jobs[JOBS];

/* Each job has the cell with its own number. */
static void line_up(const char *slots_each)
{
    bag = map_segment("p");
    for (uint32_t i = 0; i < JOBS; i++) {
        jobs[i] = START_RUN("p", "--take", slots_each, "true");
        EVENTUALLY(pool_number("p", "waiting") == i + 1);
    }
}

static bool sleeps_long(uint32_t job)
{
    return sb_signal_state(sb_cell_at(&bag, job)->signal) == SB_SLEEPING_LONG;
}

static uint32_t times_armed(uint32_t job)
{
    return sb_cell_at(&bag, job)->signal / (SB_SIGNAL_MASK + 1);
}

/* Leaves the job running if it was not in one. */
static bool stop_in_long_sleep(pid_t run, uint32_t job)
{
    kill(-run, SIGSTOP);
    pid_t keeper = child_of(run, 0);
    EVENTUALLY(is_stopped(run) && is_stopped(keeper));
    if (sleeps_long(job))
        return true;
    kill(-run, SIGCONT);
    return false;
}

static void finish_all(void)
{
    for (uint32_t i = 0; i < JOBS; i++)
        succeeded(program_finish(jobs[i]));
}

static void test_a_job_far_back_wakes_less_often_than_the_first(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    line_up("1");
    EVENTUALLY(sleeps_long(LAST));
    uint32_t first_before = times_armed(0);
    uint32_t last_before = times_armed(LAST);

    EVENTUALLY(times_armed(0) - first_before >= 8);
    assert_true(times_armed(LAST) - last_before < (times_armed(0) - first_before) / 2);

    EXPECT_STEP(first, step_return, 0);
    finish_all();
    assert_int_equal(pool_number("p", "rescues"), 0);
}

static void test_offers_that_a_running_job_gathers_keep_nobody_awake(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child first = holder("p", 1);
    line_up("2");
    EVENTUALLY(sleeps_long(LAST));

    EXPECT_STEP(first, step_return, 0);
    finish_all();
}

/* The sleeper is stopped, so that its timer cannot be what changes its cell. */
static void test_a_long_sleep_ends_when_one_ahead_leaves(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct child ahead[] = {waiter("p", 1), waiter("p", 1)};
    struct program job = START("setsid", "slotbag", "run", "p", "true");
    EVENTUALLY(pool_number("p", "waiting") == 3);
    bag = map_segment("p");
    EVENTUALLY(stop_in_long_sleep(job.pid, 2));
    pid_t daemon = daemon_pid();
    stop_process(daemon); /* it ends long sleeps too */

    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(ahead[0]);
    assert_false(sleeps_long(2));

    continue_process(daemon);
    continue_process(job.pid);
    EXPECT_STEP(ahead[0], step_return, 0);
    EXPECT_DONE(ahead[1]);
    EXPECT_STEP(ahead[1], step_return, 0);
    succeeded(program_finish(job));
}

static void test_a_sleeping_job_gets_past_stopped_waiters_without_the_daemon(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct child first = holder("p", 1);
    struct child ahead[] = {waiter("p", 1), waiter("p", 1), waiter("p", 1), waiter("p", 1)};
    struct program job = START_RUN("p", "true");
    EVENTUALLY(pool_number("p", "waiting") == SB_LENGTH(ahead) + 1);
    bag = map_segment("p");
    for (size_t i = 0; i < SB_LENGTH(ahead); i++)
        stop_process(ahead[i].pid);
    stop_process(daemon_pid());
    EVENTUALLY(sleeps_long(SB_LENGTH(ahead)));

    EXPECT_STEP(first, step_return, 0);
    succeeded(program_finish(job));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_a_job_far_back_wakes_less_often_than_the_first),
        JOB_TEST(test_offers_that_a_running_job_gathers_keep_nobody_awake),
        JOB_TEST(test_a_long_sleep_ends_when_one_ahead_leaves),
        JOB_TEST(test_a_sleeping_job_gets_past_stopped_waiters_without_the_daemon),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
