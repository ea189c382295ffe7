/*
 * The slot and waiter protocols, for Spin. Each file mirrors its namesake in shm/ or client/, and
 * promises.pml says what must hold. `check` sets the switches below and runs the searches.
 *
 * To read a failure, go to the search's directory and replay its trail:
 *
 *   spin $(cat switches) -t -p -g -l model.pml
 *
 * A new state of the word goes in word.pml, its steps in slot.pml, whoever takes them in
 * client.pml or daemon.pml, and what it may look like at rest in check_slot().
 *
 * Left out: weak memory (every step is sequentially consistent), dozing and sentinels, news,
 * renewing and binding, closing, slot_limit, the caps on tries and effort, threads that share a
 * member, and reuse of a member's index.
 */

/* Who takes part. A switch that is not given is 0. */
#ifndef SLOTS
#define SLOTS 1
#endif
#ifndef HOLDERS
#define HOLDERS 0 /* start with a slot each, and return it */
#endif
#ifndef WAITERS
#define WAITERS 0 /* wait in line for one slot */
#endif
#ifndef GATHERERS
#define GATHERERS 0 /* wait in line for two */
#endif
#ifndef RUNNERS
#define RUNNERS 0 /* borrow without waiting, ROUNDS times */
#endif
#ifndef ROUNDS
#define ROUNDS 1
#endif

/* What may happen, and how often. */
#ifndef KILLS
#define KILLS 0
#endif
#ifndef DAEMON_KILLS
#define DAEMON_KILLS 0
#endif
#ifndef STOPS
#define STOPS 0 /* for good: a stop that ends is only a slow step, which every search covers */
#endif
#ifndef PARKS
#define PARKS 0
#endif
#ifndef RECHECKS
#define RECHECKS 0 /* that each sleeper may need when nothing else can move */
#endif
#ifndef EARLY_RECHECKS
#define EARLY_RECHECKS 0 /* at any moment, so they can stall a waiter that is merely slow */
#endif

/*
 * Switches that are only on or off:
 *
 *   STRICT     waiters are overdue from the start; otherwise they become so at any look, or never
 *   TIMEOUTS   a waiter may time out or be cancelled
 *   HINTS      the bitmap is kept, and runners search it
 *   TRY_NOW    a gatherer tries once before it joins the line
 *   OVERTAKES  count how often the oldest overdue waiter loses
 *   BUG_...    a deliberate fault, which the search must find
 */

#if KILLS || DAEMON_KILLS || PARKS
#define DAEMONS 1
#else
#define DAEMONS 0
#endif
#define CELLS (WAITERS + GATHERERS)
#define PROCESSES (1 + HOLDERS + CELLS + RUNNERS + DAEMONS)
#if PROCESSES > 7 || SLOTS > 3 || CELLS > 3 || CELLS < 1
#error "the masks and FIRST() are too narrow for this"
#endif

#include "step.pml"
#include "word.pml"
#include "layout.pml"
#include "promises.pml"
#include "cell.pml"
#include "hint.pml"
#include "slot.pml"
#include "look.pml"
#include "wait.pml"
#include "client.pml"
#if DAEMONS
#include "daemon.pml"
#endif
