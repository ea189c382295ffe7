/* What many tests expect of calls, children, commands and the daemon. */
#ifndef TEST_EXPECT_H
#define TEST_EXPECT_H

#include "tests/support/child.h"

/* The call gives this code, and slotbag_errmsg() has these words. */
#define EXPECT_ERROR(call, code, words) expect_error(call, code, words, __FILE__, __LINE__)
void expect_error(int rc, int code, const char *words, const char *file, int line);

/* The child's step succeeds. */
#define EXPECT_SUCCESS(result) expect_success(result, __FILE__, __LINE__)
#define EXPECT_DONE(child) EXPECT_SUCCESS(child_finish(child))
#define EXPECT_STEP(child, step, argument) EXPECT_SUCCESS(child_do(child, step, (long)(argument)))
struct step_result expect_success(struct step_result result, const char *file, int line);

#define EXPECT_LOG(...) expect_log(format(__VA_ARGS__), __FILE__, __LINE__)
void expect_log(const char *words, const char *file, int line);

/*
 * The process is the pool's only holder. The daemon reclaims what it can before it reports, so
 * this also shows, without waiting, that it has seen no reason to take the slots back.
 */
#define EXPECT_HOLDS(pool, pid, slots) expect_holds(pool, pid, slots, __FILE__, __LINE__)
void expect_holds(const char *pool, pid_t pid, size_t slots, const char *file, int line);

/* The command failed, and its standard error has these words. */
#define EXPECT_REFUSED(result, words) expect_refused(result, words, __FILE__, __LINE__)
void expect_refused(struct result result, const char *words, const char *file, int line);

/* The same with this status, in one line and with no other output. */
void expect_failure(struct result result, int status, const char *words);

/* Once the last holder has returned what it has, the pool is whole. */
void expect_whole_after(struct child last, const char *pool, size_t slots);

/* Short borrows time out, and before long their error has these words. */
void expect_timeout_for(struct slotbag *pool, const char *cause);

/* Fails unless a killed holder's slot goes to the waiter. The pool must have one slot. */
void assert_reclaims(const char *pool);

#endif
