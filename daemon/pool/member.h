/*
 * Members: admitting them, and judging whether they are still there.
 *
 * A member holds a lock that lasts as long as its address space. The lock and the pidfd come in
 * either order, so *full exit* means both, and the daemon looks again after whichever is first.
 *
 * A job's member is its keeper, which returns the slots when all of the job has gone. If the keeper
 * is killed, they stay held until the lock is free, the command has exited, and leftovers.h finds
 * no process with the job's mark.
 */
#ifndef SB_POOL_MEMBER_H
#define SB_POOL_MEMBER_H

#include "common/control.h"
#include "daemon/api/access.h"
#include "daemon/pool/pool.h"

#define HELD_LISTED 8

/* What a member was found to have, for the log. */
struct estate {
    uint32_t held;
    uint32_t indexes[HELD_LISTED];
    uint32_t waiting;
};

/* What may be taken from a member now. Each implies those before it. */
enum verdict {
    VERDICT_NONE,
    VERDICT_CELLS, /* none of its threads will run again in this pool */
    VERDICT_SLOTS, /* and nothing of it can use what it held */
};

struct member {
    struct pool *pool;
    uint32_t index;
    struct member_entry entry;
    struct process_watch process;
    struct process_watch command; /* of a job, once that has named itself */
    struct leftovers *leftovers;  /* of a job whose keeper was killed, or NULL */
    int64_t unlocked_ns;          /* when its lock was first seen free, or 0 */
    bool said_goodbye;
    bool is_abandoned; /* a job that is to be killed, whoever is left to do it */

    /* reclaim.c */
    bool suspected;
    LIST_ENTRY(member) suspect_link;
    enum verdict verdict;
    enum verdict executed;
    struct estate estate;
    struct timer second_look;
    int64_t second_look_ns;
};

static inline struct member *member_at(const struct pool *pool, uint32_t index)
{
    return index < pool->member_room ? pool->members[index] : NULL;
}

static inline bool member_is_job(const struct member *member)
{
    return member->entry.flags & MEMBER_IS_JOB;
}

/* The process whose end is reported as the member's: for a job, its command if that is known. */
static inline struct process *member_main_process(const struct member *member)
{
    return member->command.process ? member->command.process : member->process.process;
}

/* The PID and name to show. A job goes by its command's, and by the PID of `run` until it starts.
 */
struct identity member_shown_as(const struct member *member);

/* The member with this index, if it is still that incarnation. */
struct member *member_find(const struct pool *pool, uint32_t index, uint32_t incarnation);

/* Gives the descriptor of the new member's lock. */
int member_admit(struct pool *pool, const struct peer *peer,
                 const struct sb_control_request *request, struct member **admitted,
                 struct sb_error *error);

/* Makes the peer the job's command, unless it has one. */
int member_attach_job(struct member *member, const struct peer *peer, struct sb_error *error);

/* The slots held by jobs that this member's process descends from, and which it so keeps held. */
uint32_t member_enclosing_slots(const struct member *member);

/* For a job, kills its command, and tells its keeper to kill the rest, or does that too. */
bool member_kill(struct member *member);

/* Frees its index. Its words and cells must have been settled, and its lock be free. */
void member_remove(struct member *member);

bool member_is_unlocked(struct member *member);
bool member_has_left(const struct member *member);
/* Asks the kernel about its processes, without waiting for the loop to hear. */
void member_poll(struct member *member);
enum verdict member_judge(struct member *member);

int members_adopt(struct pool *pool, struct sb_error *error);
void members_forget(struct pool *pool);

#endif
