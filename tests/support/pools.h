/* Making pools, and asking the daemon about them as a user would: through `slotbag status`. */
#ifndef TEST_POOLS_H
#define TEST_POOLS_H

#include <jansson.h>

#include "shm/bag.h"
#include "tests/support/process.h"

#define CREATE(name, ...) ASSERT_OK(slotbag_create(name, (const char *const[]){__VA_ARGS__, NULL}))

/* Closed when the test ends. */
struct slotbag *open_pool(const char *name);

/* Waits for a slot, or fails. */
struct slotbag_lease borrowed(struct slotbag *pool);

/* All of `slotbag status --json`, or one pool's part. They last until the test ends. */
json_t *status_json(void);
json_t *pool_json(const char *name);

/* One of a pool's numbers, such as "free", "held", "waiting" or "reclaimed". */
long long pool_number(const char *name, const char *field);

/* Fails unless the object has the field, and of that type. */
long long number_field(const json_t *object, const char *field);
const char *text_field(const json_t *object, const char *field);

/* Starts the daemon if there is none, and waits until it has loaded its probes or given up. */
pid_t daemon_pid(void);
bool daemon_has_probes(void);
void require_probes(void);

/* The log of a daemon that started by itself. */
char *daemon_log(void);
size_t count_of(const char *text, const char *part);

/* The pool's segment, mapped until the test ends, to watch it without troubling the daemon. */
struct sb_bag map_segment(const char *name);

/* What its buffers take up in the file system. */
long long reserved_bytes(const char *name);
/* Whether every byte of the buffer is this one. */
bool is_all(const struct slotbag_lease *lease, int byte);

/* Fails unless all its slots, and no more, can be borrowed at once. */
void assert_whole(const char *name, size_t slots);

/*
 * Keeps the lock of every member of the pool from coming free, as if the kernel were slow to
 * take their address spaces apart, until release_member_locks().
 */
int prolong_member_locks(const char *pool);
void release_member_locks(int locks);

/* The values that can be borrowed from "p" now, sorted, with commas between. */
char *lendable_values(void);

/* Waits until it can borrow that many, and fails unless those, and no more, are the values. */
void assert_lends(const char *values);

/*
 * Lets two sweeps pass, which is what the daemon needs to conclude something from no change; or
 * their time, if no pool is being swept. This is only for showing that something does not happen.
 */
void let_daemon_sweep(void);

#endif
