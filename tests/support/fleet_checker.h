/*
 * Sees whether a value is held twice, or a total exceeded, anywhere in a fleet. It uses nothing of
 * slotbag's. Each limit is a System V semaphore, which a holder lowers without waiting once it has
 * a slot, and raises before it returns it. The kernel raises it for a holder that dies.
 */
#ifndef TEST_FLEET_CHECKER_H
#define TEST_FLEET_CHECKER_H

#include <stdint.h>

/* In an IPC namespace of the test's own. Programs that the test starts find it by themselves. */
void checker_open(void);

void checker_set_limit(unsigned limit, unsigned holders);
void checker_acquire(unsigned limit, const char *what);
void checker_release(unsigned limit);

/*
 * For a lease that can end without its holder's knowledge, as a connection's does. The holder says
 * afterwards for how long it surely had the slot.
 */
void checker_note_use(int64_t from_ns, int64_t until_ns);
unsigned checker_most_uses_at_once(void);

/* From any process. The verdict is all that was reported, or "". */
void checker_report(const char *pattern, ...) __attribute__((format(printf, 1, 2)));
const char *checker_verdict(void);

#endif
