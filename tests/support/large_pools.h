/* Very large pools and very many waiters, under a daemon whose CPU and memory are capped. */
#ifndef TEST_LARGE_POOLS_H
#define TEST_LARGE_POOLS_H

#include "tests/support/child.h"

/* As they are promised, whatever the headers say. */
#define MOST_SLOTS 1048576
#define MOST_MEMBERS 4096
#define MOST_WAITERS 4096
#define MOST_POOLS 1024

#define MIB ((size_t)1 << 20)
#define CPU_SECONDS 60

#ifdef __has_feature
#define HAS_FEATURE(name) __has_feature(name)
#else
#define HAS_FEATURE(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) ||                               \
    HAS_FEATURE(address_sanitizer) || HAS_FEATURE(thread_sanitizer)
#define SHADOWED true /* by terabytes of a sanitizer's memory */
#else
#define SHADOWED false
#endif

/* For launch_daemon(). */
void cap_daemon(void);
int try_create(const char *name, const char *setting, const char *another);
size_t files_of(const char *pool);
int step_borrow_all(struct child_state *state, long unused);

/* Gives how many were served. */
int step_join_waiters(struct child_state *state, long unused);

struct child crowd_of_waiters(const char *pool, uint32_t count);
size_t bytes_used_by(const char *pool);

#endif
