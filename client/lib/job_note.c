#include "client/lib/internal.h"

#include <string.h>

#include "client/lib/handle.h"
#include "common/madvise.h"

struct sb_job_note *sb_job_note(struct slotbag *pool)
{
    struct sb_segment *segment = sb_handle_of(pool)->bag.segment;
    struct sb_job_note *note = &segment->job_notes[pool->member];
    char *page = (char *)note - (uintptr_t)note % (uintptr_t)getpagesize();
    if (madvise(page, 1, MADV_POPULATE_WRITE) < 0)
        return NULL;
    memset(note, 0, sizeof(*note));
    atomic_fetch_or(&segment->member_flags[pool->member], SB_MEMBER_HAS_NOTE);
    return note;
}
