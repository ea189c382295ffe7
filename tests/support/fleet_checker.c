#include "tests/support/fleet_checker.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <sys/sem.h>
#include <sys/stat.h>

#include "tests/support/sandbox.h"

#define KEY 1
#define LIMITS 64
#define DIRECTORY_VARIABLE "TEST_CHECKER_DIR"

struct edge {
    int64_t at_ns;
    int64_t change;
};

static int open_file(const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", getenv(DIRECTORY_VARIABLE), name);
    return open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

static void return_outside(void *namespace)
{
    if (setns((int)(intptr_t) namespace, CLONE_NEWIPC) < 0)
        abort();
    close((int)(intptr_t) namespace);
}

void checker_open(void)
{
    SB_AUTO_CLOSE int outside = open("/proc/self/ns/ipc", O_RDONLY | O_CLOEXEC);
    if (unshare(CLONE_NEWIPC) < 0)
        lacking("IPC namespaces");
    at_test_end(return_outside, (void *)(intptr_t)sb_take_fd(&outside));
    assert_true(semget(KEY, LIMITS, IPC_CREAT | 0600) >= 0);
    setenv(DIRECTORY_VARIABLE, sandbox_root(), true);
}

void checker_set_limit(unsigned limit, unsigned holders)
{
    assert_int_equal(semctl(semget(KEY, 0, 0), (int)limit, SETVAL, holders), 0);
}

static int change(unsigned limit, short by)
{
    return semop(semget(KEY, 0, 0),
                 &(struct sembuf){(unsigned short)limit, by, IPC_NOWAIT | SEM_UNDO}, 1);
}

void checker_acquire(unsigned limit, const char *what)
{
    if (change(limit, -1) == 0)
        return;
    if (errno == EAGAIN)
        checker_report("one holder too many of %s; the last before it was process %d", what,
                       semctl(semget(KEY, 0, 0), (int)limit, GETPID));
    else
        checker_report("cannot check %s: %m", what);
    _exit(EXIT_FAILURE);
}

void checker_release(unsigned limit)
{
    if (change(limit, 1) < 0)
        checker_report("cannot raise semaphore %u: %m", limit);
}

void checker_note_use(int64_t from_ns, int64_t until_ns)
{
    SB_AUTO_CLOSE int fd = open_file("uses");
    const struct edge edges[] = {{from_ns, 1}, {until_ns, -1}};
    if (write(fd, edges, sizeof(edges)) != sizeof(edges))
        checker_report("cannot note a use: %m");
}

static int by_time(const void *left, const void *right)
{
    const struct edge *a = left;
    const struct edge *b = right;
    return a->at_ns == b->at_ns ? (int)(a->change - b->change) : a->at_ns < b->at_ns ? -1 : 1;
}

unsigned checker_most_uses_at_once(void)
{
    SB_AUTO_CLOSE int fd = open_file("uses");
    struct stat file;
    assert_int_equal(fstat(fd, &file), 0);
    size_t count = (size_t)file.st_size / sizeof(struct edge);
    SB_AUTO_FREE struct edge *edges = calloc(count + 1, sizeof(*edges));
    assert_int_equal(pread(fd, edges, count * sizeof(*edges), 0), count * sizeof(*edges));
    qsort(edges, count, sizeof(*edges), by_time);
    int64_t most = 0;
    int64_t now = 0;
    for (size_t i = 0; i < count; i++) {
        now += edges[i].change;
        most = now > most ? now : most;
    }
    return (unsigned)most;
}

void checker_report(const char *pattern, ...)
{
    char words[600];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(words, sizeof(words), pattern, arguments);
    va_end(arguments);
    SB_AUTO_CLOSE int fd = open_file("verdict");
    dprintf(fd, "process %d on %s: %s\n", getpid(), getenv("SLOTBAG_HOST_NAME"), words);
}

const char *checker_verdict(void)
{
    return read_file(sandbox_path("verdict"));
}
