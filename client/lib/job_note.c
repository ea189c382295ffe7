#include "client/lib/internal.h"

#include "client/lib/handle.h"
#include "common/madvise.h"

struct sb_job_note *sb_job_note(struct slotbag *pool)
{
    struct sb_job_note *note = &sb_handle_of(pool)->bag.segment->job_notes[pool->member];
    char *page = (char *)note - (uintptr_t)note % (uintptr_t)getpagesize();
    return madvise(page, 1, MADV_POPULATE_WRITE) == 0 ? note : NULL;
}
