/* Running a program, or one of its descendants, a system call at a time under ptrace. */
#ifndef TEST_CALL_STEPPER_H
#define TEST_CALL_STEPPER_H

#include "tests/support/process.h"

/* Only one process is traced. The others of its family run freely. */
struct call_stepper {
    struct program program;
    pid_t pid; /* 0 once it has exited, or exec'd */
    bool running;
};

enum call_step {
    CALL_STEP_TAKEN, /* it is stopped, just after a system call */
    CALL_STEP_BLOCKED,
    CALL_STEP_ENDED,
};

/*
 * Stops the program just after its first fork; or with 1 generation that child, at its start; with
 * 2 that child's first child; and so on. `on_blocked` is called while that has to be waited for.
 */
struct call_stepper call_stepper_start(const char *const arguments[], int generations,
                                       void (*on_blocked)(void));

/* Stops the program before its first system call. */
struct call_stepper call_stepper_exec(const char *const arguments[]);

/* Stops a child of the test that runs already. */
struct call_stepper call_stepper_attach(pid_t pid);

enum call_step call_stepper_step(struct call_stepper *stepper);

/* Kills it where it is, and lets its parent hear of that. */
void call_stepper_kill(struct call_stepper *stepper);

#endif
