/*
 * Three ordinary users run make under `run --jobserver`, in a pool of the system's daemon that has
 * fair=users and max_per_user. Each process of a build is killed and stopped, and so is the daemon.
 * No more recipes run at once than the pool or a user may have, every user's builds go on, and no
 * slot is lost.
 *
 * A recipe is this program with an argument. It counts itself in kernel semaphores, which the
 * kernel puts right when it dies.
 */
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/sem.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "tests/support/expect.h"
#include "tests/support/soak.h"
#include "tests/support/users.h"

#define DEFAULT_FAULTS 40
#define FAULTS_PER_ROUND 20
#define SLOTS 4
#define MAX_PER_USER 3
#define USERS 3
#define BUILDERS 4 /* so that one user has two builds */
#define RECIPE_US 8000
#define LONGEST_GAP_US 60000
#define MAKEFILE "/tmp/Makefile"

/* The semaphores. Each user has one more, after these. */
enum {
    EXCESS_OF_POOL,
    EXCESS_OF_USER,
    ROOM_IN_POOL,
    ROOM_OF_FIRST_USER,
};

static const struct user carol = {61003, 61003, 0};
static const struct user *const users[USERS] = {&alice, &bob, &carol};

static struct rng rng;
static int semaphores;
static struct progress {
    _Atomic bool is_over;
    _Atomic uint64_t faults;
    _Atomic uint64_t finished[BUILDERS];
} * progress;

static bool add_to(int semaphore, short amount, short flags)
{
    struct sembuf change = {(unsigned short)semaphore, amount, (short)(flags | IPC_NOWAIT)};
    return semop(semaphores, &change, 1) == 0;
}

static _Noreturn void recipe(void)
{
    if (!add_to(ROOM_IN_POOL, -1, SEM_UNDO))
        add_to(EXCESS_OF_POOL, 1, 0);
    if (!add_to(ROOM_OF_FIRST_USER + (int)(getuid() - users[0]->uid), -1, SEM_UNDO))
        add_to(EXCESS_OF_USER, 1, 0);
    usleep(RECIPE_US);
    _exit(EXIT_SUCCESS);
}

static void remove_semaphores(void *unused)
{
    (void)unused;
    semctl(semaphores, 0, IPC_RMID);
}

static void make_semaphores(void)
{
    semaphores = semget(IPC_PRIVATE, ROOM_OF_FIRST_USER + USERS, 0666);
    assert_true(semaphores >= 0);
    at_test_end(remove_semaphores, NULL);
    assert_true(add_to(ROOM_IN_POOL, SLOTS, 0));
    for (int i = 0; i < USERS; i++)
        assert_true(add_to(ROOM_OF_FIRST_USER + i, MAX_PER_USER, 0));
}

static void expect_no_excess(void)
{
    if (semctl(semaphores, EXCESS_OF_POOL, GETVAL) != 0)
        fail_msg("more than %d recipes ran at once", SLOTS);
    if (semctl(semaphores, EXCESS_OF_USER, GETVAL) != 0)
        fail_msg("more than %d recipes of one user ran at once", MAX_PER_USER);
}

/* Kills or stops `run`, its keeper, make or a recipe, or kills the first two. True if it killed. */
static bool strike_build(pid_t run)
{
    pid_t line[4] = {run};
    size_t depth = 1;
    while (depth < SB_LENGTH(line) && (line[depth] = child_of(line[depth - 1], 0)))
        depth++;
    size_t which = rng_below(&rng, depth);
    bool kills = rng_below(&rng, 2);
    progress->faults++;
    kill(line[which], kills ? SIGKILL : SIGSTOP);
    if (kills && which == 1 && rng_below(&rng, 2))
        kill(run, SIGKILL);
    if (kills)
        return true;
    usleep(rng_below(&rng, LONGEST_GAP_US));
    kill(line[which], SIGCONT);
    kill(run, SIGCONT); /* it stops with its command */
    return false;
}

/* It reaps what its builds leave, since to the test a process that fails is a fault. */
static _Noreturn void keep_building(size_t builder)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    yield_to_the_test();
    while (!progress->is_over) {
        struct program run = slotbag_start_as(
            users[builder % USERS],
            (const char *[]){"run", "cpu", "--jobserver", "make", "-f", MAKEFILE, NULL});
        usleep(rng_below(&rng, LONGEST_GAP_US));
        bool was_killed = strike_build(run.pid);
        struct result result = program_finish(run);
        while (wait(NULL) > 0) {
        }
        /* A job waits only two seconds for a daemon to start. */
        if (was_killed || strstr(result.err, "daemon is not running"))
            continue;
        succeeded(result);
        progress->finished[builder]++;
    }
    _exit(EXIT_SUCCESS);
}

/* launch_daemon() reads the whole log again and again. The sandbox checks the old ones too. */
static pid_t start_daemon_with_new_log(void)
{
    static unsigned serial;
    const char *directory = sandbox_path(format("daemon-%u", serial++));
    assert_int_equal(mkdir(directory, 0700), 0);
    rename(sandbox_path("bag/" SB_LOG_FILE), format("%s/" SB_LOG_FILE, directory));
    return system_daemon();
}

static const struct fault faults[] = {{resume_daemon, 6}, {stop_daemon, 3}, {kill_daemon, 1}};

static void expect_every_slot(void)
{
    struct child takers[] = {child_as(&alice), child_as(&bob)};
    for (size_t i = 0; i < SB_LENGTH(takers); i++)
        EXPECT_STEP(takers[i], step_open, "cpu");
    for (size_t i = 0; i < SLOTS; i++)
        EXPECT_STEP(takers[i % 2], step_borrow, DEADLINE_MS / 2);
    assert_int_equal(child_do(takers[0], step_borrow, 0).rc, -EAGAIN);
}

static void test_builds_of_several_users_stay_within_their_limits_and_all_go_on(void **state)
{
    (void)state;
    private_host();
    uint64_t wanted = (uint64_t)soak_begin(DEFAULT_FAULTS, start_daemon_with_new_log);
    rng = rng_for_test();
    progress = shared_memory(sizeof(*progress));
    make_semaphores();
    unsetenv("MAKEFLAGS"); /* that of a make that runs the suite */
    write_file(MAKEFILE,
               format("all: 1 2 3 4 5 6 7 8\n1 2 3 4 5 6 7 8:; @" PUBLIC_BUILD "/tests/%s %d\n",
                      program_invocation_short_name, semaphores));
    find_daemon();
    ADMINISTER("create", "cpu", format("slots=%d", SLOTS), "fair=users", "mode=666",
               format("max_per_user=%d", MAX_PER_USER));
    pid_t builders[BUILDERS];
    for (size_t i = 0; i < BUILDERS; i++) {
        struct rng own = rng_split(&rng);
        if ((builders[i] = fork_child()) == 0) {
            rng = own;
            keep_building(i);
        }
    }
    while (progress->faults < wanted) {
        soak_begin_round();
        uint64_t until = progress->faults + FAULTS_PER_ROUND;
        kill_daemon(); /* even in the shortest soak */
        while (progress->faults < until) {
            usleep(rng_below(&rng, LONGEST_GAP_US));
            const struct fault *fault = RNG_PICK(&rng, faults);
            fault->strike();
            progress->faults += fault->strike != resume_daemon;
        }
        resume_daemon();
        expect_no_excess();
        for (size_t i = 0; i < BUILDERS; i++)
            await_increase(&progress->finished[i]);
    }
    progress->is_over = true;
    for (size_t i = 0; i < BUILDERS; i++)
        assert_int_equal(await_exit(builders[i]), 0);
    expect_no_excess();
    expect_every_slot();
    print_message("%llu faults\n", (unsigned long long)progress->faults);
}

int main(int argc, char **argv)
{
    if (argc == 2) {
        semaphores = (int)strtol(argv[1], NULL, 10);
        recipe();
    }
    const struct CMUnitTest tests[] = {
        TEST(test_builds_of_several_users_stay_within_their_limits_and_all_go_on),
    };
    return RUN_ONCE(tests);
}
