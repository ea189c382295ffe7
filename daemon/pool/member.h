/*
 * A pool's members: the processes that have it open, and how each is watched. When something
 * happens to one it goes on the `pending` list, and reclaim.h decides what follows.
 *
 * A member holds a lock that lasts as long as its address space. The lock and the pidfd come free
 * in either order, so *full exit* means both, and the daemon checks again after whichever is first.
 *
 * A job's member is its keeper, which returns the slots when all of the job has gone. If the keeper
 * is killed, they stay held until the lock is free, the command has exited, and leftovers.h finds
 * no process with the job's mark.
 */
#ifndef SB_POOL_MEMBER_H
#define SB_POOL_MEMBER_H

#include "daemon/pool/leftovers.h"
#include "daemon/store/member_table.h"
#include "daemon/store/segment.h"

#define HELD_LISTED 8

/* A client, as the kernel saw it when it connected. */
struct peer {
    int socket;
    pid_t pid;
    uid_t uid;
    gid_t gid;
};

/* What a dead member or thread was found to have, for the log. */
struct held_slots {
    uint32_t count;
    uint32_t indexes[HELD_LISTED];
    uint32_t waiting; /* cells */
};

/* What may be taken from a member now. Each implies those before it. */
enum reclaim_level {
    RECLAIM_NOTHING,
    RECLAIM_CELLS, /* none of its threads will run again in this pool */
    RECLAIM_SLOTS, /* and nothing of it can use what it held */
};

struct member {
    struct members *all;
    uint32_t index;
    struct member_entry entry;
    struct process_watch process;
    struct process_watch command; /* of a job, once that has named itself */
    struct leftovers *leftovers;  /* of a job whose keeper was killed, or NULL */
    int64_t unlocked_ns;          /* when its lock was first seen free, or 0 */
    int64_t force_again_ns;       /* of a cancelled job that has had SIGKILL */
    bool has_closed;              /* it has said that it closed the pool */
    bool is_abandoned;            /* a job that is to be killed, whoever is left to do it */
    bool is_pending;
    LIST_ENTRY(member) pending_link;
    struct timer recheck; /* makes it pending */
    void *observer_data;

    struct {
        enum reclaim_level allowed;
        enum reclaim_level done;
        struct held_slots held;
        int64_t recheck_ns;
    } reclaim;
};

struct members {
    const char *pool_name;
    const struct segment *segment;
    int table; /* the descriptor of their member table, or -1 */
    struct member **by_index;
    uint32_t room;
    uint32_t count;
    LIST_HEAD(, member) pending;
    struct timer on_pending;
    void (*on_thread_end)(struct process_watch *process, uint32_t tid, int64_t valid_ns);
};

static inline struct member *member_at(const struct members *all, uint32_t index)
{
    return index < all->room ? all->by_index[index] : NULL;
}

/* The first member from this index up, or NULL. */
struct member *member_next(const struct members *all, uint32_t index);

static inline bool member_is_job(const struct member *member)
{
    return member->entry.flags & MEMBER_IS_JOB;
}

/* The process whose end is reported as the member's: for a job, its command if that is known. */
static inline struct process *member_main_process(const struct member *member)
{
    return member->command.process ? member->command.process : member->process.process;
}

/* The member with this index, if it is still that incarnation. */
struct member *member_find(const struct members *all, uint32_t index, uint32_t incarnation);

/* Gives the descriptor of the new member's lock. There must be room for one more. */
int member_admit(struct members *all, const struct peer *peer,
                 const struct sb_control_request *request, const char *command,
                 struct member **admitted, struct sb_error *error);
/* Makes the peer the job's command. */
int member_attach_command(struct member *member, const struct peer *peer, struct sb_error *error);
/* Frees its index. Its slots and cells must have been reclaimed, and its lock be free. */
void member_remove(struct member *member);

int members_adopt(struct members *all, struct sb_error *error);
/* Stops watching them, and leaves their table. */
void members_forget(struct members *all);

/* Deaths that come together share one scan, since the list is served by a timer. */
void member_make_pending(struct member *member);

bool member_is_unlocked(struct member *member);
bool member_has_left(const struct member *member);

/* The label that it was given, and not one that was made of its command; or "". */
static inline const char *member_own_label(const struct member *member)
{
    return !member_is_job(member) || member->entry.flags & MEMBER_HAS_OWN_LABEL
               ? member->entry.label
               : "";
}

/* The PID and name to show. A job goes by its command's, and by the PID of `run` until then. */
struct identity member_shown_as(const struct member *member);

struct member_name {
    char text[SB_COMM_SIZE + SB_NAME_SIZE + 32];
};

/* How the log names a member. */
struct member_name member_name(const struct member *member);

#endif
