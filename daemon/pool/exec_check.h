/*
 * Telling a thread that vanished from one that an exec ended, without a probe.
 *
 * An exec ends the other threads, then replaces the address space, and frees the member's lock only
 * as it returns. Between the first two steps its thread neither sleeps for long nor computes. So if
 * a thread is seen to do either, and the pool is still mapped after that, there was no exec.
 */
#ifndef SB_POOL_EXEC_CHECK_H
#define SB_POOL_EXEC_CHECK_H

#include "daemon/pool/member.h"

/* For a thread that has been seen to be gone. False in any doubt, which a later call may end. */
bool exec_is_ruled_out(const struct member *member, uint32_t gone_tid);

#endif
