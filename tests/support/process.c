#include "tests/support/process.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "common/pidfd.h"
#include "common/proc.h"

#define SHARED_SIZE 65536

pid_t fork_child(void)
{
    fflush(NULL);
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid > 0)
        return pid;
    /* cmocka's handlers would jump back into the runner, and run the other tests again. */
    static const int caught[] = {SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS, SIGPIPE};
    for (size_t i = 0; i < SB_LENGTH(caught); i++)
        signal(caught[i], SIG_DFL);
    setenv("CMOCKA_TEST_ABORT", "1", true);
    return 0;
}

static bool exits_within(pid_t pid, int timeout_ms)
{
    SB_AUTO_CLOSE int pidfd = pidfd_open(pid, 0);
    struct pollfd exited = {.fd = pidfd, .events = POLLIN};
    return pidfd < 0 ? errno == ESRCH : TEMP_FAILURE_RETRY(poll(&exited, 1, timeout_ms)) > 0;
}

bool has_exited(pid_t pid)
{
    return exits_within(pid, 0);
}

int await_exit(pid_t pid)
{
    if (!exits_within(pid, DEADLINE_MS))
        fail_msg("process %d did not exit", pid);
    int status = 0;
    assert_int_equal(waitpid(pid, &status, 0), pid);
    return status;
}

void kill_process(pid_t pid)
{
    assert_true(pid > 1);
    assert_int_equal(kill(pid, SIGKILL), 0);
    assert_true(exits_within(pid, DEADLINE_MS));
}

void stop_process(pid_t pid)
{
    assert_true(pid > 1);
    assert_int_equal(kill(pid, SIGSTOP), 0);
    EVENTUALLY(is_stopped(pid));
}

void continue_process(pid_t pid)
{
    assert_true(pid > 1);
    assert_int_equal(kill(pid, SIGCONT), 0);
}

/* Gives how many children there were. Their orphans become ours, for the next round. */
static size_t end_children(bool daemons_too)
{
    char *list = read_file(format("/proc/self/task/%d/children", getpid()));
    size_t count = 0;
    for (int pass = 0; pass < 2; pass++) {
        char *at = list;
        for (pid_t pid = 0; (pid = (pid_t)strtol(at, &at, 10)) > 0;) {
            struct sb_proc proc;
            bool is_daemon = sb_proc_read(pid, &proc) && !strcmp(proc.comm, "slotbagd");
            if (is_daemon && !daemons_too)
                continue;
            if (pass == 0) {
                kill(pid, SIGCONT); /* first: later it would upset LeakSanitizer's own stop */
                kill(pid, is_daemon ? SIGTERM : SIGKILL);
                count++;
                continue;
            }
            if (!exits_within(pid, DEADLINE_MS))
                kill(pid, SIGKILL);
            waitpid(pid, NULL, __WALL);
        }
    }
    return count;
}

void end_descendants(void)
{
    while (end_children(false) || end_children(true)) {
    }
}

struct program program_start(void (*prepare)(void), const char *const arguments[])
{
    static unsigned serial;
    serial++;
    struct program program = {.out_path = format("%s/out-%d-%u", sandbox_root(), getpid(), serial),
                              .err_path = format("%s/err-%d-%u", sandbox_root(), getpid(), serial)};
    int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC;
    SB_AUTO_CLOSE int in = open("/dev/null", O_RDONLY | O_CLOEXEC);
    SB_AUTO_CLOSE int out = open(program.out_path, flags, 0644);
    SB_AUTO_CLOSE int err = open(program.err_path, flags, 0644);
    assert_true(in >= 0 && out >= 0 && err >= 0);
    program.pid = fork_child();
    if (program.pid > 0)
        return program;
    dup2(in, STDIN_FILENO);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    if (prepare)
        prepare();
    execvp(arguments[0], (char *const *)arguments);
    perror(arguments[0]);
    _exit(127);
}

struct result program_finish(struct program program)
{
    int status = await_exit(program.pid);
    struct result result = {WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status),
                            read_file(program.out_path), read_file(program.err_path)};
    unlink(program.out_path);
    unlink(program.err_path);
    if (strstr(result.err, "Sanitizer") || strstr(result.err, "runtime error"))
        fail_msg("%.900s", result.err);
    return result;
}

struct result succeeded(struct result result)
{
    if (result.status != 0)
        fail_msg("exit status %d: %.900s", result.status, result.err);
    return result;
}

static void unmap_shared(void *memory)
{
    munmap(memory, SHARED_SIZE);
}

void *shared_memory(size_t size)
{
    assert_in_range(size, 1, SHARED_SIZE);
    void *memory =
        mmap(NULL, SHARED_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(memory, MAP_FAILED);
    at_test_end(unmap_shared, memory);
    return memory;
}

bool is_stopped(pid_t pid)
{
    return strstr(read_file(format("/proc/%d/stat", pid)), ") T ");
}

pid_t child_of(pid_t parent, int nth)
{
    char *list = read_file(format("/proc/%d/task/%d/children", parent, parent));
    pid_t child = 0;
    for (int i = 0; i <= nth; i++)
        child = (pid_t)strtol(list, &list, 10);
    return child;
}

void empty_handler(int number)
{
    (void)number;
}
