/*
 * `puppet` is a command for jobs to run: the test program, under another name. It closes every
 * descriptor that it inherits, calls the test, reports the signals that it gets and outlives them.
 */
#ifndef TEST_PUPPET_H
#define TEST_PUPPET_H

#include "tests/support/expect.h"

/* A test during which `puppet` and `slotbag` are on the PATH. */
#define JOB_TEST(function) cmocka_unit_test_setup_teardown(function, puppets_enter, sandbox_leave)
int puppets_enter(void **state);

#define START_RUN(...) START("slotbag", "run", __VA_ARGS__)
#define RUN_JOB(...) program_finish(START_RUN(__VA_ARGS__))

struct puppet {
    pid_t pid;
    pid_t parent;
    char value[SB_VALUE_SIZE]; /* its SLOTBAG_VALUE */
    int channel;
};

/* The next to have started. */
struct puppet puppet_await(void);

/* Whether puppet_await() has one to give. */
bool puppet_has_started(void);

/* Returns once it has exited. */
void puppet_exit(struct puppet puppet, int status);

/* Fails unless this is the next signal that it reports. Gives what sigqueue() sent with it. */
int puppet_expect(struct puppet puppet, int signal);

/* Fails if it has had another signal, or `run` still had one to pass on. */
void puppet_expect_no_more(struct puppet puppet, pid_t run);

bool is_stopped(pid_t pid);

/* The Nth oldest child of a process, or 0. The first of `run` is its keeper. */
pid_t child_of(pid_t parent, int nth);

/* As pkill -f, but among the test's own descendants alone, sparing daemons. Gives how many. */
size_t signal_descendants_matching(const char *words, int signal);

#endif
