#include "tests/support/call_stepper.h"

#include <signal.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#define CALL_STOP (SIGTRAP | 0x80)
#define BLOCKED_NS (200 * SB_US)
#define OPTIONS (PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEEXIT)

static void request(enum __ptrace_request what, pid_t pid, long data)
{
    assert_int_equal(ptrace(what, pid, NULL, (void *)data), 0);
}

static void ask_to_be_traced(void)
{
    setenv("ASAN_OPTIONS", "detect_leaks=0", true); /* which needs ptrace itself */
    request(PTRACE_TRACEME, 0, 0);
}

/* Its status from the signal up, or 0 if it has not stopped within a moment. */
static int await_stop(pid_t pid)
{
    sigset_t lease_flags;
    sigset_t before;
    sigemptyset(&lease_flags);
    sigaddset(&lease_flags, SIGCHLD);
    sigprocmask(SIG_BLOCK, &lease_flags, &before);
    int status = 0;
    struct timespec moment = sb_timespec(BLOCKED_NS);
    while (waitpid(pid, &status, __WALL | WNOHANG) == 0 &&
           sigtimedwait(&lease_flags, NULL, &moment) > 0)
        continue;
    sigprocmask(SIG_SETMASK, &before, NULL);
    return status >> 8;
}

static int await_stop_surely(pid_t pid, void (*on_blocked)(void))
{
    int stop = 0;
    for (int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS; !(stop = await_stop(pid));) {
        assert_true(sb_now_ns() < give_up_ns);
        on_blocked();
    }
    return stop;
}

/* Leaves both stopped, and gives the child. */
static pid_t run_to_fork(pid_t pid, void (*on_blocked)(void))
{
    request(PTRACE_SETOPTIONS, pid, OPTIONS | PTRACE_O_TRACEFORK);
    for (int stop = 0; stop >> 8 != PTRACE_EVENT_FORK; stop = await_stop_surely(pid, on_blocked)) {
        assert_int_equal(stop >> 8, 0);
        request(PTRACE_CONT, pid, stop);
    }
    unsigned long child = 0;
    request(PTRACE_GETEVENTMSG, pid, (long)&child);
    await_stop_surely((pid_t)child, on_blocked);
    return (pid_t)child;
}

struct call_stepper call_stepper_start(const char *const arguments[], int generations,
                                       void (*on_blocked)(void))
{
    struct program program = program_start(ask_to_be_traced, arguments);
    pid_t pid = program.pid;
    assert_int_equal(await_stop_surely(pid, on_blocked), SIGTRAP);
    if (!generations)
        request(PTRACE_DETACH, run_to_fork(pid, on_blocked), 0);
    while (generations--) {
        pid_t child = run_to_fork(pid, on_blocked);
        request(PTRACE_DETACH, pid, 0);
        pid = child;
    }
    request(PTRACE_SETOPTIONS, pid, OPTIONS);
    return (struct call_stepper){.program = program, .pid = pid};
}

struct call_stepper call_stepper_exec(const char *const arguments[])
{
    struct program program = program_start(ask_to_be_traced, arguments);
    EVENTUALLY(await_stop(program.pid));
    request(PTRACE_SETOPTIONS, program.pid, OPTIONS);
    return (struct call_stepper){.program = program, .pid = program.pid};
}

struct call_stepper call_stepper_attach(pid_t pid)
{
    request(PTRACE_SEIZE, pid, OPTIONS);
    request(PTRACE_INTERRUPT, pid, 0);
    EVENTUALLY(await_stop(pid));
    return (struct call_stepper){.pid = pid};
}

static bool is_leaving_a_call(pid_t pid)
{
    struct __ptrace_syscall_info info = {0};
    assert_true(ptrace(PTRACE_GET_SYSCALL_INFO, pid, sizeof(info), &info) > 0);
    return info.op == PTRACE_SYSCALL_INFO_EXIT;
}

enum call_step call_stepper_step(struct call_stepper *stepper)
{
    for (int signal = 0;;) {
        if (!stepper->running)
            request(PTRACE_SYSCALL, stepper->pid, signal);
        int stop = await_stop(stepper->pid);
        stepper->running = !stop;
        if (!stop)
            return CALL_STEP_BLOCKED;
        if (stop >> 8) {
            request(PTRACE_DETACH, stepper->pid, 0);
            stepper->pid = 0;
            return CALL_STEP_ENDED;
        }
        if (stop == CALL_STOP && is_leaving_a_call(stepper->pid))
            return CALL_STEP_TAKEN;
        signal = stop == CALL_STOP ? 0 : stop;
    }
}

void call_stepper_kill(struct call_stepper *stepper)
{
    pid_t pid = stepper->pid;
    assert_true(pid > 0);
    assert_int_equal(kill(pid, SIGKILL), 0);
    for (siginfo_t info = {0};;) {
        assert_int_equal(waitid(P_PID, (id_t)pid, &info, WEXITED | WNOWAIT | __WALL), 0);
        if (info.si_code != CLD_TRAPPED && pid == stepper->program.pid)
            break;
        waitpid(pid, NULL, __WALL);
        if (info.si_code != CLD_TRAPPED)
            break;
        ptrace(PTRACE_CONT, pid, NULL, NULL);
    }
    stepper->pid = 0;
}
