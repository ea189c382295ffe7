/* The users of a private host, and the system's daemon there. Call private_host() first. */
#ifndef TEST_USERS_H
#define TEST_USERS_H

#include "common/run_dir.h"
#include "tests/support/host.h"

#define ALICE "61001"
#define ALICES_DIR "/tmp/slotbag-" ALICE
#define ALICES_SEGMENTS "/dev/shm/slotbag-" ALICE "-*"

extern const struct user service; /* runs the system's daemon */
extern const struct user alice;
extern const struct user bob;

pid_t system_daemon(void);
struct result slotbag_in(const char *directory, const struct user *user,
                         const char *const arguments[]);

#define SLOTBAG_IN(directory, user, ...)                                                           \
    slotbag_in(directory, user, (const char *const[]){__VA_ARGS__, NULL})
#define ADMINISTER(...) succeeded(SLOTBAG_IN(SB_SYSTEM_DIR, &service, __VA_ARGS__))

/* Opens the pool, borrows without waiting and returns: the first failure, or the lease. */
struct step_result try_pool(const struct user *user, const char *pool);

void assert_gets(const struct user *user, const char *pool, const char *value);
struct child holder_as(const struct user *user, const char *pool);
pid_t alices_daemon(void);
void assert_cannot_open(const struct user *user, const char *pattern);

#endif
