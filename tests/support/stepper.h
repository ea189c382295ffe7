/* Running one of the test's own processes an instruction at a time, under ptrace. x86-64 only. */
#ifndef TEST_STEPPER_H
#define TEST_STEPPER_H

#include "tests/support/child.h"

struct stepper_hooks {
    /* It sleeps on a futex: do something about that, or give false to call it idle. */
    bool (*on_sleep)(void);
    /* It has come back from a futex call, which may have woken others. */
    void (*after_futex)(void);
};

/* Between calls the process is stopped, with `pc` as its next instruction. */
struct stepper {
    pid_t pid; /* 0 when none is attached */
    struct stepper_hooks hooks;
    uintptr_t pc;
    uintptr_t clock; /* where its clock_gettime() has been overwritten, or 0 */
    long clock_code[3];
};

struct extent {
    uintptr_t start;
    uintptr_t end;
};

enum instruction {
    INSTRUCTION_PLAIN,
    INSTRUCTION_ATOMIC,
    INSTRUCTION_SYSTEM_CALL,
};

/* Skips the test where nothing can be stepped. */
void require_stepper(void);

void stepper_attach(struct stepper *stepper, pid_t pid, struct stepper_hooks hooks);
/* Lets it run on as if nothing had happened. */
void stepper_detach(struct stepper *stepper);

/* Each gives false if it went idle on the way: it slept, waiting for its next order or event. */
bool stepper_step(struct stepper *stepper);
bool stepper_run_to(struct stepper *stepper, uintptr_t address);
void stepper_run_until_idle(struct stepper *stepper);

/* Attaches to a child, has it begin a step, and leaves it stopped as soon as the condition holds.
 */
void stepper_begin_until(struct stepper *stepper, struct child child, child_step *step,
                         long argument, bool (*condition)(void));

enum instruction stepper_next_instruction(const struct stepper *stepper);
/* At a function's first instruction. */
uintptr_t stepper_return_address(const struct stepper *stepper);

/* Where it has a file mapped. */
struct extent stepper_find_file(const struct stepper *stepper, const char *path);

/* Until it is detached its clocks show a time long past, so that no timer changes its path. */
void stepper_freeze_clock(struct stepper *stepper);

#endif
