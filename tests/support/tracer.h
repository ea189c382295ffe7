/* Running `slotbag trace` beside a test, and reading what it says. */
#ifndef TEST_TRACER_H
#define TEST_TRACER_H

#include "tests/support/expect.h"

/*
 * Probes attach to a file in every process that maps it, and other suites single-step the same
 * library. So a suite that traces calls this first, and goes on in a copy of the build.
 */
void continue_in_a_copy_of_the_build(void);

/* Returns once it has attached. Skips the test where there can be no probes. */
#define TRACE(...)                                                                                 \
    tracer_start((const char *const[]){built("bin/slotbag"), "trace", __VA_ARGS__, NULL})
struct program tracer_start(const char *const arguments[]);

/* Until it has attached to this many daemons, one after another. */
void tracer_await_daemons(struct program tracer, size_t count);
void tracer_await_output(struct program tracer, const char *words);

/* As by Ctrl-C. */
struct result tracer_stop(struct program tracer);

/* JSON lines as an array. These last until the test ends. */
json_t *events_in(const char *lines);
/* Those of a kind such as "wait"; with a PID other than 0, about that process. */
json_t *events_of(json_t *events, const char *kind, pid_t pid);
/* Fails unless there is exactly one. */
json_t *only_event(json_t *events, const char *kind, pid_t pid);

/* The test's own readings, between which a time must lie. */
struct bounds {
    int64_t least_ns;
    int64_t most_ns;
};

void expect_wait(const json_t *wait, const char *outcome, pid_t behind, struct bounds took);
struct bounds time_out(struct child child, int timeout_ms);
json_t *stop_for_events(struct program tracer);

#endif
