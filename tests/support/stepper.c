#include "tests/support/stepper.h"

#include <dlfcn.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>

#include "tests/support/idle.h"

#define CALL_STOP (SIGTRAP | 0x80)
#define BREAKPOINT 0xccL
#define LOCK_PREFIX 0xf0L
#define SYSCALL_OPCODE 0x050fL

#ifdef __x86_64__
#define STEPPABLE true
#define REGISTER(name) offsetof(struct user, regs.name)
#else
#define STEPPABLE false
#define REGISTER(name) 0
#endif

#ifndef SYS_epoll_wait
#define SYS_epoll_wait SYS_epoll_pwait
#endif

static const union {
    unsigned char bytes[sizeof(((struct stepper *)0)->clock_code)];
    long words[3];
} frozen_clock = {{
    0x48, 0xc7, 0x06, 1, 0, 0, 0,    /* movq $1, (%rsi) */
    0x48, 0xc7, 0x46, 8, 0, 0, 0, 0, /* movq $0, 8(%rsi) */
    0x31, 0xc0,                      /* xor %eax, %eax */
    0xc3,                            /* ret */
}};

void require_stepper(void)
{
    if (!STEPPABLE)
        lacking("an x86-64 processor");
}

static long request(const struct stepper *stepper, enum __ptrace_request what, uintptr_t address,
                    long data)
{
    errno = 0;
    long result = ptrace(what, stepper->pid, (void *)address, (void *)data);
    if (errno)
        fail_msg("ptrace request %d on process %d: %s", what, stepper->pid, strerror(errno));
    return result;
}

static long peek(const struct stepper *stepper, uintptr_t address)
{
    return request(stepper, PTRACE_PEEKTEXT, address, 0);
}

static void poke(const struct stepper *stepper, uintptr_t address, long word)
{
    request(stepper, PTRACE_POKETEXT, address, word);
}

static long read_register(const struct stepper *stepper, size_t offset)
{
    return request(stepper, PTRACE_PEEKUSER, offset, 0);
}

/* Its status from the signal up, or 0 if it has not stopped. */
static int await_stop(struct stepper *stepper, int flags)
{
    int status = 0;
    if (waitpid(stepper->pid, &status, __WALL | flags) == 0)
        return 0;
    if (!WIFSTOPPED(status) || (WSTOPSIG(status) != SIGTRAP && WSTOPSIG(status) != CALL_STOP))
        fail_msg("process %d has status %#x", stepper->pid, status);
    stepper->pc = (uintptr_t)read_register(stepper, REGISTER(rip));
    return status >> 8;
}

static int resume(struct stepper *stepper, enum __ptrace_request how)
{
    int stop = 0;
    do {
        request(stepper, how, 0, 0);
        stop = await_stop(stepper, 0);
    } while (stop >> 8 == PTRACE_EVENT_STOP); /* an interruption that came too late */
    return stop;
}

static void interrupt(struct stepper *stepper)
{
    request(stepper, PTRACE_INTERRUPT, 0, 0);
    await_stop(stepper, 0);
}

void stepper_attach(struct stepper *stepper, pid_t pid, struct stepper_hooks hooks)
{
    *stepper = (struct stepper){.pid = pid, .hooks = hooks};
    request(stepper, PTRACE_SEIZE, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
    interrupt(stepper);
}

/* False if it sleeps in the call instead. */
static bool call_returns(struct stepper *stepper)
{
    for (int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;;) {
        bool off_cpu = is_off_cpu(stepper->pid);
        if (await_stop(stepper, WNOHANG))
            return true;
        if (off_cpu)
            return false;
        pause_briefly(give_up_ns, "a system call to return or sleep");
    }
}

/* From a system call's entry to its exit. */
static bool finish_call(struct stepper *stepper)
{
    long call = read_register(stepper, REGISTER(orig_rax));
    bool futex = call == SYS_futex;
    bool may_idle =
        futex ? (read_register(stepper, REGISTER(rsi)) & FUTEX_CMD_MASK) != FUTEX_WAKE
              : call == SYS_recvfrom || call == SYS_io_uring_enter || call == SYS_epoll_wait;
    request(stepper, PTRACE_SYSCALL, 0, 0);
    if (!may_idle)
        await_stop(stepper, 0);
    while (may_idle && !call_returns(stepper)) {
        if (!futex || !stepper->hooks.on_sleep()) {
            interrupt(stepper);
            return false;
        }
    }
    if (futex)
        stepper->hooks.after_futex();
    return true;
}

enum instruction stepper_next_instruction(const struct stepper *stepper)
{
    long code = peek(stepper, stepper->pc);
    if ((code & 0xffff) == SYSCALL_OPCODE)
        return INSTRUCTION_SYSTEM_CALL;
    return (code & 0xff) == LOCK_PREFIX ? INSTRUCTION_ATOMIC : INSTRUCTION_PLAIN;
}

bool stepper_step(struct stepper *stepper)
{
    bool call = stepper_next_instruction(stepper) == INSTRUCTION_SYSTEM_CALL;
    resume(stepper, call ? PTRACE_SYSCALL : PTRACE_SINGLESTEP);
    return !call || finish_call(stepper);
}

static bool run_to_trap(struct stepper *stepper)
{
    while (resume(stepper, PTRACE_SYSCALL) == CALL_STOP)
        if (!finish_call(stepper))
            return false;
    return true;
}

bool stepper_run_to(struct stepper *stepper, uintptr_t address)
{
    long code = peek(stepper, address);
    poke(stepper, address, (code & ~0xffL) | BREAKPOINT);
    bool arrived = run_to_trap(stepper);
    poke(stepper, address, code);
    if (arrived) {
        assert_int_equal(--stepper->pc, address);
        request(stepper, PTRACE_POKEUSER, REGISTER(rip), (long)address);
    }
    return arrived;
}

void stepper_run_until_idle(struct stepper *stepper)
{
    assert_false(run_to_trap(stepper));
}

static bool stay_asleep(void)
{
    return false;
}

static void wait_for_nobody(void)
{
}

void stepper_begin_until(struct stepper *stepper, struct child child, child_step *step,
                         long argument, bool (*condition)(void))
{
    stepper_attach(stepper, child.pid, (struct stepper_hooks){stay_asleep, wait_for_nobody});
    child_begin(child, step, argument);
    assert_true(stepper_run_to(stepper, (uintptr_t)step));
    while (!condition())
        assert_true(stepper_step(stepper));
}

uintptr_t stepper_return_address(const struct stepper *stepper)
{
    return (uintptr_t)peek(stepper, (uintptr_t)read_register(stepper, REGISTER(rsp)));
}

struct extent stepper_find_file(const struct stepper *stepper, const char *path)
{
    char real[PATH_MAX];
    assert_non_null(realpath(path, real));
    struct extent extent = {0};
    char *maps = read_file(format("/proc/%d/maps", stepper->pid));
    for (char *line = NULL; (line = strsep(&maps, "\n"));) {
        const char *file = strchr(line, '/');
        if (!file || strcmp(file, real) != 0)
            continue;
        uintptr_t start = strtoul(line, &line, 16);
        extent = (struct extent){extent.start ? extent.start : start, strtoul(line + 1, NULL, 16)};
    }
    if (!extent.start)
        fail_msg("process %d has not mapped %s", stepper->pid, real);
    return extent;
}

void stepper_freeze_clock(struct stepper *stepper)
{
    Dl_info libc;
    void *ours = dlsym(RTLD_NEXT, "clock_gettime");
    assert_true(dladdr(ours, &libc));
    stepper->clock = stepper_find_file(stepper, libc.dli_fname).start +
                     ((uintptr_t)ours - (uintptr_t)libc.dli_fbase);
    for (size_t i = 0; i < SB_LENGTH(frozen_clock.words); i++) {
        stepper->clock_code[i] = peek(stepper, stepper->clock + i * sizeof(long));
        poke(stepper, stepper->clock + i * sizeof(long), frozen_clock.words[i]);
    }
}

static void thaw_clock(struct stepper *stepper)
{
    while (stepper->pc - stepper->clock < sizeof(frozen_clock))
        stepper_step(stepper);
    for (size_t i = 0; i < SB_LENGTH(frozen_clock.words); i++)
        poke(stepper, stepper->clock + i * sizeof(long), stepper->clock_code[i]);
}

void stepper_detach(struct stepper *stepper)
{
    if (stepper->clock)
        thaw_clock(stepper);
    request(stepper, PTRACE_DETACH, 0, 0);
    stepper->pid = 0;
}
