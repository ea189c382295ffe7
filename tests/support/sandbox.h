/*
 * Each test gets its own SLOTBAG_DIR. The test process is a subreaper, so every process that a
 * test starts, a detached daemon too, stays its descendant and is killed when the test ends.
 */
#ifndef TEST_SANDBOX_H
#define TEST_SANDBOX_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <slotbag.h>
#include <string.h>
#include <sys/types.h>

#include "common/cleanup.h"
#include "common/clock.h"

/* How long anything that must happen may take. Never a measure of speed. */
#define DEADLINE_MS 30000

#define TEST(function) cmocka_unit_test_setup_teardown(function, sandbox_enter, sandbox_leave)

/* A suite's main() returns one of these. TEST_FILTER in the environment selects tests by pattern.
 */
#define RUN_ONCE(tests) run_suite(__FILE__, tests, SB_LENGTH(tests), false)
#define RUN_WITH_AND_WITHOUT_PROBES(tests) run_suite(__FILE__, tests, SB_LENGTH(tests), true)

int run_suite(const char *name, const struct CMUnitTest tests[], size_t count, bool both_ways);
int sandbox_enter(void **state);
int sandbox_leave(void **state);

/* The test's scratch directory; its SLOTBAG_DIR is "bag" within it, and is not made beforehand. */
const char *sandbox_root(void);

/* These strings last until the test ends. */
char *format(const char *pattern, ...) __attribute__((format(printf, 1, 2)));
char *sandbox_path(const char *relative);
char *built(const char *relative); /* such as "bin/slotbag" */
char *read_file(const char *path); /* "" if there is none */
void write_file(const char *path, const char *text);

/* A path below SLOTBAG_DIR. */
char *bag_path(const char *relative);

/* The directory's names, sorted, each followed by a newline; "" if there is no directory. */
char *names_in(const char *directory);

/* How many paths match a pattern, such as a process's descriptors under /proc. */
size_t count_paths(const char *pattern);

/* Runs when the test ends, last in first out, before its processes are killed. */
void at_test_end(void (*undo)(void *), void *argument);

/* Polls, for what raises no event that a test could wait on. */
#define EVENTUALLY(condition)                                                                      \
    for (int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS; !(condition);)                    \
    pause_or_fail(give_up_ns, #condition, __FILE__, __LINE__)
void pause_or_fail(int64_t give_up_ns, const char *what, const char *file, int line);

/* False if the deadline passes first. */
bool becomes_readable(int fd);

/* Until the file has these words. A failure shows what it has instead. */
#define AWAIT_TEXT(path, words) await_text(path, words, __FILE__, __LINE__)
void await_text(const char *path, const char *words, const char *file, int line);

/* Fails with the library's own explanation. */
#define ASSERT_OK(call) assert_ok(call, #call, __FILE__, __LINE__)
void assert_ok(int rc, const char *what, const char *file, int line);

#define ASSERT_CONTAINS(text, part) assert_contains(text, part, __FILE__, __LINE__)
void assert_contains(const char *text, const char *part, const char *file, int line);

/* Skips the test, or with TEST_NO_SKIPS in the environment fails it. */
void lacking(const char *what);
void require_root(void);

#endif
