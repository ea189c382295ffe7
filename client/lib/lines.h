/* A queue's lines (shm/layout.h) as callers name them, and as errors explain them. */
#ifndef SB_LIB_LINES_H
#define SB_LIB_LINES_H

#include "client/lib/handle.h"

int sb_no_such_queue(struct slotbag *pool, int queue);
/* Refuses the number of a queue's dead letters too. */
int sb_check_live_queue(struct slotbag *pool, int queue);

extern SB_THREAD_LOCAL uint32_t sb_own_thread_number;
uint32_t sb_number_thread(void);

/* Tells the calling thread from the process's others; see shm/stream.h. */
static inline uint32_t sb_thread_number(void)
{
    return sb_own_thread_number ?: sb_number_thread();
}

/* Says why a receive or a send got nowhere. Gives rc, which it leaves alone if it is another. */
int sb_explain_line(struct slotbag *pool, uint32_t line, int rc, int timeout_ms);

/* For a borrower that goes without: which queues have the slots, or "". It ends with ", ". */
struct sb_queued_text {
    char text[200];
};
struct sb_queued_text sb_describe_queued(struct slotbag *pool, uint32_t queued);

#endif
