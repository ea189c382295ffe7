/*
 * USDT probes, of the provider "slotbag"; docs/tracing.md is their reference. Each is one no-op
 * instruction until a tracer attaches, and none is reached unless somebody waits.
 */
#ifndef SB_SHM_PROBES_H
#define SB_SHM_PROBES_H

#include <linux/types.h>

/* The second argument of every probe about a wait. Tracers rely on it: only append. */
struct sb_wait_facts {
    __u64 pool_id;
    __u64 ticket; /* no other wait in the pool has the same */
    __u64 slots;  /* their address, in the process that hit the probe */
    __u32 slot_count;
    __u32 member;
    __u32 tid;
    __u32 cell;
    __u32 need;
    __s32 queue; /* that it receives from; -1 for a borrower */
    __s32 slot;  /* at the end, the last that a borrower was given; else -1 */
    __u32 unused;
};

#ifndef __bpf__

/* Older tracers cannot read every operand that a compiler might otherwise choose. */
#define STAP_SDT_ARG_CONSTRAINT r
#define SDT_USE_VARIADIC
#include <sys/sdt.h>

#include "shm/cell.h"

/* The compiler cannot see that a tracer reads what the arguments point to, so it is told. */
#define SB_PROBE(...)                                                                              \
    do {                                                                                           \
        __asm__ volatile("" ::: "memory");                                                         \
        STAP_PROBEV(slotbag, __VA_ARGS__);                                                         \
        __asm__ volatile("" ::: "memory");                                                         \
    } while (0)

static inline struct sb_wait_facts sb_wait_facts(const struct sb_bag *bag, uint32_t cell,
                                                 struct sb_cell_owner who)
{
    const struct sb_cell *waiter = sb_cell_at(bag, cell);
    /* Relaxed: they only describe. */
    return (struct sb_wait_facts){
        .pool_id = sb_header(bag)->pool_id,
        .ticket = atomic_load_explicit(&waiter->ticket, memory_order_relaxed),
        .slots = (uintptr_t)bag->segment->slots,
        .slot_count = sb_slot_count(bag),
        .member = who.member,
        .tid = who.tid,
        .cell = cell,
        .need = atomic_load_explicit(&waiter->need, memory_order_relaxed),
        .queue = (int32_t)atomic_load_explicit(&waiter->queue, memory_order_relaxed),
        .slot = -1};
}

#endif
/* For how long the daemon delays a join, so that a tracer can attach to the process. */
#define SB_LONGEST_HOLD_NS 250000000

#endif
