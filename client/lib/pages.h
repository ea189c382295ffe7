/*
 * A buffer's next holder reserves its pages, or replaces them.
 *
 * The kernel keeps the pages of I/O that is in flight, and goes on writing to them after the
 * process that asked has gone. So a buffer that its holder did not return is stale: its pages are
 * taken out of the file, where that I/O can no longer be seen, and its bytes are copied to new
 * ones. The next holder does it, so that the daemon neither copies nor is charged. For each chunk,
 * a death leaves:
 *
 *   1. copy it to a spare            the buffer whole
 *   2. name the chunk in the spare   a chunk that the next holder first restores from the spare
 *   3. remove its pages              the same
 *   4. reserve new ones, copy back   the same
 *   5. name no chunk                 the buffer whole, and still stale, so that all is done again
 *
 * The fast path claims only a word without lease flags, so the word of a buffer that is not ready
 * must always have one. Only a claim takes the flags off a word, and sb_put_back() restores them.
 */
#ifndef SB_LIB_PAGES_H
#define SB_LIB_PAGES_H

#include "client/lib/handle.h"
#include "shm/spare.h"

/* The lease flags that this slot's word must have when it is freed. */
static inline uint64_t sb_pages_flags(const struct sb_handle *handle, uint32_t index)
{
    bool ready = !handle->traits->has_buffers || sb_pages_of(&handle->bag, index) == SB_PAGES_READY;
    return ready ? 0 : SB_CHECK_PAGES;
}

/*
 * Makes a granted buffer safe to touch, with no system call if it is ready, and leaves in the grant
 * only the flags that a lease shows. After a failure the slot may be put back.
 */
int sb_pages_prepare(struct slotbag *pool, struct sb_grant *grant);

#endif
