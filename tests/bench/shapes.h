/* SPDX-License-Identifier: MIT */
/* The workers' loops of bench_shapes.c. Each is a peer's `work`, and its pool is a trial. */
#ifndef BENCH_SHAPES_H
#define BENCH_SHAPES_H

#include "daemon.h"
#include "workers.h"

enum {
    MOST_POOLS = 10,
    MOST_HELD = 100,
    RING = 16,
};

struct shape {
    const char *name;
    struct tally (*work)(void *trial, const struct loop_params *loop);
    struct workload workload;
    unsigned count;      /* as `work` takes it */
    const char *setting; /* or NULL. With one, the pool has no buffers */
};

/* What the workers of a trial tell each other and the harness. */
struct trial_shared {
    _Atomic uint64_t passed UNSHARED; /* leases put in the ring, or changes of process */
    _Atomic uint64_t returned UNSHARED;
    struct slotbag_lease ring[RING] UNSHARED;
    struct {
        _Atomic uint64_t word UNSHARED;
    } bare_slots[RING];
    double rare_borrow_ns; /* the mean, with its return */
};

struct trial {
    const struct shape *shape;
    struct daemon *daemon;
    struct trial_shared *shared;
    struct slotbag *pools[MOST_POOLS]; /* this process's */
};

struct tally use_one_slot(void *trial, const struct loop_params *loop);
struct tally use_local(void *trial, const struct loop_params *loop);

/* `count` is the number of pools, or of leases. */
struct tally use_pools_in_turn(void *trial, const struct loop_params *loop);
struct tally hold_several(void *trial, const struct loop_params *loop);
struct tally borrow_together(void *trial, const struct loop_params *loop);
struct tally pick_last(void *trial, const struct loop_params *loop);

/*
 * The first of two threads returns `count` leases itself, and then passes one for the second to
 * return. The figure includes moving each of those from one core to the other.
 */
struct tally return_elsewhere(void *trial, const struct loop_params *loop);
/* The same traffic with no pool: a CAS on each side, on a word that needs no search. */
struct tally return_elsewhere_bare(void *trial, const struct loop_params *loop);

/* Two workers make `count` borrows each, in turn. Neither asks until the other has finished. */
struct tally alternate(void *trial, const struct loop_params *loop);

/* The first worker sleeps for a millisecond before each borrow, and the others never do. */
struct tally borrow_rarely_beside_others(void *trial, const struct loop_params *loop);

#endif
