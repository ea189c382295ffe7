/*
 * `mock-command` is a command for jobs to run: the test program, under another name. It closes
 * every descriptor that it inherits, calls the test, reports the signals that it gets and outlives
 * them.
 */
#ifndef TEST_MOCK_COMMAND_H
#define TEST_MOCK_COMMAND_H

#include "tests/support/expect.h"

/* A test during which `mock-command` and `slotbag` are on the PATH. */
#define JOB_TEST(function)                                                                         \
    cmocka_unit_test_setup_teardown(function, mock_command_enter, sandbox_leave)
int mock_command_enter(void **state);

#define START_RUN(...) START("slotbag", "run", __VA_ARGS__)
#define RUN_JOB(...) program_finish(START_RUN(__VA_ARGS__))

struct mock_command {
    pid_t pid;
    pid_t parent;
    char value[SB_VALUE_SIZE]; /* its SLOTBAG_VALUE */
    int channel;
};

/* The next to have started. */
struct mock_command mock_command_await(void);

/* Whether mock_command_await() has one to give. */
bool mock_command_has_started(void);

/* Returns once it has exited. */
void mock_command_exit(struct mock_command command, int status);

/* Fails unless this is the next signal that it reports. Gives what sigqueue() sent with it. */
int mock_command_expect(struct mock_command command, int signal);

/* Fails if it has had another signal, or `run` still had one to pass on. */
void mock_command_expect_no_more(struct mock_command command, pid_t run);

/* As pkill -f, but among the test's own descendants alone, sparing daemons. Gives how many. */
size_t signal_descendants_matching(const char *words, int signal);

#endif
