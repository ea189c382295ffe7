#include "tests/support/soak.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define ROUND_LIMIT_SECONDS 600

static struct {
    pid_t (*start)(void);
    pid_t pid;
    bool is_stopped;
} known;

long soak_begin(long faults, pid_t (*start_daemon)(void))
{
    known = (typeof(known)){.start = start_daemon};
    const char *asked = getenv("SOAK_FAULTS");
    return asked ? strtol(asked, NULL, 10) : faults;
}

void soak_begin_round(void)
{
    alarm(ROUND_LIMIT_SECONDS);
}

void halt(pid_t child)
{
    siginfo_t info;
    assert_int_equal(kill(child, SIGSTOP), 0);
    assert_int_equal(waitid(P_PID, (id_t)child, &info, WSTOPPED | WEXITED | WNOWAIT), 0);
    assert_int_equal(info.si_code, CLD_STOPPED);
}

void yield_to_the_test(void)
{
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 5);
}

/* Daemons that lost a race to start exit at once. Anything else that has ended is a failure. */
static void reap_strays(void)
{
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        if (status != 0)
            fail_msg("process %d ended by itself, with status %#x", pid, status);
}

static bool has_increased(const _Atomic uint64_t *count, uint64_t before)
{
    reap_strays();
    return *count > before;
}

void await_increase(const _Atomic uint64_t *count)
{
    uint64_t before = *count;
    EVENTUALLY(has_increased(count, before));
}

static bool is_our_child(pid_t pid)
{
    return waitid(P_PID, (id_t)pid, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT) == 0;
}

pid_t find_daemon(void)
{
    if (!known.pid)
        known.pid = known.start();
    /* It may be serving before the process that forked it has exited and left it to us. */
    EVENTUALLY(is_our_child(known.pid));
    return known.pid;
}

void stop_daemon(void)
{
    halt(find_daemon());
    known.is_stopped = true;
}

void continue_daemon(void)
{
    if (known.is_stopped)
        continue_process(known.pid);
    known.is_stopped = false;
}

void resume_daemon(void)
{
    continue_daemon();
    find_daemon();
}

/* With this status, as from wait(2). */
static void expect_daemons_end(int status)
{
    assert_int_equal(await_exit(known.pid), status);
    known.pid = 0;
    known.is_stopped = false;
}

void kill_daemon(void)
{
    kill_process(find_daemon());
    expect_daemons_end(SIGKILL);
}

void shut_daemon_down(void)
{
    resume_daemon();
    succeeded(SLOTBAG("shutdown"));
    expect_daemons_end(0);
}
