/* What many tests expect of calls, actors, the daemon and its files. */
#ifndef TEST_EXPECT_H
#define TEST_EXPECT_H

#include "tests/support/actor.h"

/* The call gives this code, and slotbag_errmsg() has these words. */
#define EXPECT_ERROR(call, code, words) expect_error(call, code, words, __FILE__, __LINE__)
void expect_error(int rc, int code, const char *words, const char *file, int line);

/* The actor's step succeeds. */
#define EXPECT_DONE(actor) expect_success(actor_finish(actor), __FILE__, __LINE__)
#define EXPECT_STEP(actor, step, argument)                                                         \
    expect_success(actor_do(actor, step, (long)(argument)), __FILE__, __LINE__)
struct report expect_success(struct report report, const char *file, int line);

#define EXPECT_LOG(...) expect_log(format(__VA_ARGS__), __FILE__, __LINE__)
void expect_log(const char *words, const char *file, int line);

/*
 * The process is the pool's only holder. The daemon settles a pool before it reports on it, so
 * this also shows, without waiting, that it has seen no reason to take the slots back.
 */
#define EXPECT_HOLDS(pool, pid, slots) expect_holds(pool, pid, slots, __FILE__, __LINE__)
void expect_holds(const char *pool, pid_t pid, size_t slots, const char *file, int line);

/* The command failed, and its standard error has these words. */
#define EXPECT_REFUSED(result, words) expect_refused(result, words, __FILE__, __LINE__)
void expect_refused(struct result result, const char *words, const char *file, int line);

/* Once the last holder has returned what it has, the pool is whole. */
void expect_whole_after(struct actor last, const char *pool, size_t slots);

/* Fails unless the object has the field, and of that type. */
long long number_field(const json_t *object, const char *field);
const char *text_field(const json_t *object, const char *field);

/* A path below SLOTBAG_DIR. */
char *bag_path(const char *relative);

/* The directory's names, sorted, each followed by a newline; "" if there is no directory. */
char *names_in(const char *directory);

#endif
