/*
 * Each process of `slotbag run`, and each pair of them, is killed after each of its system calls.
 * All of it happens in a PID namespace, whose init is what a job's orphans get for a parent.
 */
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "tests/support/call_stepper.h"
#include "tests/support/container.h"
#include "tests/support/daemon.h"
#include "tests/support/idle.h"
#include "tests/support/mock_command.h"

/* The first three are also generations. The witness is killed, but has no steps worth taking. */
enum part {
    WRAPPER,
    KEEPER,
    COMMAND,
    WITNESS,
    PART_COUNT
};

#define LEAST_STEPS 10

static const char *const names[] = {"wrapper", "keeper", "command", "witness"};

struct plan {
    unsigned victims; /* a bit for each part */
    enum part stepped;
    bool stops_daemon; /* if not, the job has to wait in line */
};

static struct {
    struct plan plan;
    pid_t daemon;
    pid_t bystander;
    struct slotbag *pool;
    struct sb_bag bag;
    struct slotbag_lease lease;
    bool holds;
    struct mock_command
        worker; /* the command's child, in a session of its own with no descriptors */
    int step;
} trial;

static void check(bool condition, const char *otherwise)
{
    if (!condition)
        fail_msg("%s: victims %#x, after step %d of the %s%s\n%.600s", otherwise,
                 trial.plan.victims, trial.step, names[trial.plan.stepped],
                 trial.plan.stops_daemon ? ", with the daemon stopped" : "", SLOTBAG("status").out);
}

static void return_slot(void)
{
    if (trial.holds)
        ASSERT_OK(slotbag_return(trial.pool, &trial.lease));
    trial.holds = false;
}

static void serve_if_in_line(void)
{
    if (waiters_in(&trial.bag))
        return_slot();
}

static void end_worker(void)
{
    if (trial.worker.pid)
        assert_int_equal(kill(trial.worker.pid, SIGKILL), 0);
    trial.worker.pid = 0;
}

/* The worker's start counts as a step too. False if the process has no more. */
static bool take_step(struct call_stepper *stepper, bool is_last)
{
    bool stopped = is_last && trial.plan.stops_daemon;
    if (stopped) /* before the call, which may be a request */
        kill(trial.daemon, SIGSTOP);
    end_worker();
    for (int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;;) {
        enum call_step step = call_stepper_step(stepper);
        if (step != CALL_STEP_BLOCKED || stopped)
            return step != CALL_STEP_ENDED;
        check(sb_now_ns() < give_up_ns, "it hangs");
        serve_if_in_line();
        if (mock_command_has_started()) {
            trial.worker = mock_command_await();
            return true;
        }
    }
}

static void kill_victims(struct call_stepper *stepper)
{
    pid_t pids[PART_COUNT] = {stepper->program.pid, child_of(stepper->program.pid, 0)};
    pids[COMMAND] = pids[KEEPER] ? child_of(pids[KEEPER], 0) : 0;
    pids[WITNESS] = child_of(pids[WRAPPER], 1);
    if (pids[COMMAND] == trial.worker.pid)
        pids[COMMAND] = 0;
    for (enum part part = 0; part < PART_COUNT; part++)
        if (trial.plan.victims >> part & 1 && part != trial.plan.stepped && pids[part])
            kill(pids[part], SIGKILL);
    call_stepper_kill(stepper);
}

static bool job_has_gone(void)
{
    while (waitpid(-1, NULL, WNOHANG | __WALL) > 0)
        continue;
    return !child_of(getpid(), 2); /* after the daemon and the bystander */
}

static void follow_to_the_end(void)
{
    for (int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS / 2; !job_has_gone();) {
        if (!trial.worker.pid && mock_command_has_started())
            trial.worker = mock_command_await();
        /* The daemon reclaims what it can before it reports. */
        if (trial.worker.pid)
            check(pool_number("p", "held") == 1, "the slot was freed under a living worker");
        end_worker();
        check(sb_now_ns() < give_up_ns, "it hangs");
        pause_briefly(INT64_MAX, "the job to end");
    }
}

/* False if the process has fewer steps. */
static bool kill_after(int steps)
{
    trial.step = steps;
    trial.holds = !trial.plan.stops_daemon;
    if (trial.holds)
        ASSERT_OK(slotbag_borrow(trial.pool, DEADLINE_MS, &trial.lease));
    struct call_stepper stepper =
        call_stepper_start((const char *[]){"slotbag", "run", "p", "/bin/sh", "-c",
                                            "setsid mock-command & wait", NULL},
                           (int)trial.plan.stepped, serve_if_in_line);
    bool more = true;
    for (int step = 1; more && step <= steps; step++)
        more = take_step(&stepper, step == steps);
    if (more)
        kill_victims(&stepper);
    continue_process(trial.daemon);
    return_slot();
    follow_to_the_end();

    const char *said = read_file(stepper.program.err_path);
    unlink(stepper.program.err_path); /* the next namespace's init would use the same name */
    check(!strstr(said, "cannot wait for") && !strstr(said, "Sanitizer") &&
              !strstr(said, "runtime error"),
          said);
    struct result next = RUN_JOB("p", "-w", "10", "/bin/true");
    check(next.status == 0 && !*next.err, format("the next job was told \"%s\"", next.err));
    check(!has_exited(trial.bystander) && !has_exited(trial.daemon), "a bystander died");
    return more;
}

static int step_kill_everywhere(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    trial.daemon = launch_daemon(NULL);
    trial.bystander = START("sleep", "600").pid;
    CREATE("p", "values=gpu");
    daemon_pid(); /* until it has loaded its probes */
    trial.pool = open_pool("p");
    trial.bag = map_segment("p");
    int steps = 0;
    while (kill_after(steps))
        steps++;
    check(steps >= LEAST_STEPS, "too few steps");
    succeeded(SLOTBAG("destroy", "p", "--force"));
    succeeded(SLOTBAG("shutdown"));
    assert_int_equal(await_exit(trial.daemon), 0);
    return 0;
}

static void kill_at_every_step(unsigned victims)
{
    for (enum part stepped = WRAPPER; stepped < WITNESS; stepped++) {
        /* The witness asks nothing of the daemon. */
        for (unsigned stops = victims >> WITNESS; victims >> stepped & 1 && stops < 2; stops++) {
            trial.plan = (struct plan){victims, stepped, stops};
            run_as_init(step_kill_everywhere, 0);
        }
    }
}

static void test_each_process_killed_alone(void **state)
{
    (void)state;
    for (enum part part = WRAPPER; part < WITNESS; part++)
        kill_at_every_step(1u << part);
}

static void test_wrapper_and_keeper_killed(void **state)
{
    (void)state;
    kill_at_every_step(1u << WRAPPER | 1u << KEEPER);
}

static void test_wrapper_and_command_killed(void **state)
{
    (void)state;
    kill_at_every_step(1u << WRAPPER | 1u << COMMAND);
}

static void test_keeper_and_command_killed(void **state)
{
    (void)state;
    kill_at_every_step(1u << KEEPER | 1u << COMMAND);
}

static void test_each_process_killed_with_the_witness(void **state)
{
    (void)state;
    for (enum part part = WRAPPER; part < WITNESS; part++)
        kill_at_every_step(1u << part | 1u << WITNESS);
}

static void test_all_four_killed(void **state)
{
    (void)state;
    kill_at_every_step((1u << PART_COUNT) - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_each_process_killed_alone),
        JOB_TEST(test_wrapper_and_keeper_killed),
        JOB_TEST(test_wrapper_and_command_killed),
        JOB_TEST(test_keeper_and_command_killed),
        JOB_TEST(test_each_process_killed_with_the_witness),
        JOB_TEST(test_all_four_killed),
    };
    return RUN_ONCE(tests);
}
