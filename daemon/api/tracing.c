#define _SDT_HAS_SEMAPHORES 1

#include "daemon/api/tracing.h"

#include <fcntl.h>
#include <string.h>

#include "common/member_facts.h"
#include "shm/probes.h"

/* A tracer that is stopped, or stuck on its output, delays joins this long, and then not at all. */
#define GATE_REST_NS (5 * SB_SECOND)

/* The kernel counts a probe's tracers in its semaphore. */
#define SEMAPHORE(name)                                                                            \
    __attribute__((section(".probes"), used)) volatile unsigned short slotbag_##name##_semaphore

SEMAPHORE(joining);
SEMAPHORE(member);
SEMAPHORE(wait_died);
SEMAPHORE(reclaim);
SEMAPHORE(death);

static bool is_barred(pid_t pid)
{
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = pid, .l_len = 1};
    return pid > 0 && fcntl(store.directory, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool tracing_holds_back(const char *pool, pid_t pid)
{
    static pid_t first; /* of those at the gate */
    static int64_t give_up_ns;
    static int64_t rest_until_ns;
    if (!slotbag_joining_semaphore)
        return false;
    SB_PROBE(joining, pool, pid);
    int64_t now = sb_now_ns();
    /* A process that has long stopped asking says nothing about the tracer. */
    if (!is_barred(first) || now > give_up_ns + SB_LONGEST_HOLD_NS)
        first = 0;
    if (now < rest_until_ns || !is_barred(pid))
        return false;
    if (!first) {
        first = pid;
        give_up_ns = now + SB_LONGEST_HOLD_NS;
    }
    if (now < give_up_ns)
        return true;
    rest_until_ns = now + GATE_REST_NS;
    return false;
}

void tracing_member(struct member *member)
{
    if (!slotbag_member_semaphore)
        return;
    const char *name = pool_of(member)->name;
    if (!member_is_job(member))
        process_refresh(member->process.process);
    struct identity who = member_shown_as(member);
    struct sb_member_facts facts = {.uid = member->entry.uid};
    memcpy(facts.comm, who.comm, sizeof(facts.comm) - 1);
    memcpy(facts.label, member->entry.label, sizeof(facts.label) - 1);
    SB_PROBE(member, name, pool_of(member)->record.pool_id, member->index, (uint32_t)who.pid,
             &facts);
}

void tracing_dead_waiter(struct member *member, uint32_t cell, struct sb_cell_owner who)
{
    if (!slotbag_wait_died_semaphore)
        return;
    const struct pool *pool = pool_of(member);
    const char *name = pool->name;
    struct sb_wait_facts facts = sb_wait_facts(&pool->segment.bag, cell, who);
    int64_t waited_ns = ages_waited_ns(&pool->ages, cell, facts.ticket, sb_now_ns());
    SB_PROBE(wait_died, name, &facts, waited_ns);
}

void tracing_reclaim(struct member *holder, uint32_t index)
{
    const struct pool *pool = pool_of(holder);
    const char *name = pool->name;
    if (slotbag_reclaim_semaphore)
        SB_PROBE(reclaim, name, pool->record.pool_id, holder->index, index);
}

void tracing_death(const struct member *member, uint32_t tid, const char *manner, uint32_t held)
{
    const char *name = pool_of(member)->name;
    if (slotbag_death_semaphore)
        SB_PROBE(death, name, pool_of(member)->record.pool_id, member->index, tid, manner, held);
}
