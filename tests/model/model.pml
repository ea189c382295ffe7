/*
 * The slot, waiter and queue protocols, for Spin. Each file mirrors its namesake in shm/ or
 * client/, and promises.pml says what must hold. `check` sets the switches below and searches.
 *
 * To read a failure, go to the search's directory and replay its trail:
 *
 *   spin $(cat switches) -t -p -g -l model.pml
 *
 * A new state of the word goes in word.pml, its steps in slot.pml, whoever takes them in
 * client.pml or daemon.pml, and what it may look like at rest in check_slot().
 *
 * Left out: weak memory (every step is sequentially consistent), dozing and sentinels, news,
 * refreshing and binding, closing, slot_limit, the count of rescues,
 * the caps on tries and effort, threads that share a
 * member (but for TWINS), reuse of a member's index, a ring's laps, and the order among messages
 * that have come back.
 */

/* Who takes part. A switch that is not given is 0. */
#ifndef SLOTS
#define SLOTS 1
#endif
#ifndef HOLDERS
#define HOLDERS 0 /* start with EACH slots, and return or SEND them */
#endif
#ifndef EACH
#define EACH 1
#endif
#ifndef TWINS
#define TWINS 0 /* more threads of the first holder, which return its lease too */
#endif
#ifndef WAITERS
#define WAITERS 0 /* wait in line for one slot */
#endif
#ifndef GATHERERS
#define GATHERERS 0 /* wait in line for two */
#endif
#ifndef RECEIVERS
#define RECEIVERS 0 /* wait in line for a message */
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
#ifndef LIMITS
#define LIMITS 0 /* the daemon says that too few slots work for a gatherer, or that enough do again */
#endif
#ifndef SWEEPS
#define SWEEPS 0 /* the daemon mends the rings under living senders */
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
 *   TRY_NOW    a gatherer or receiver tries once before it joins the line
 *   OVERTAKES  count how often the oldest overdue waiter loses
 *   SEND       holders send to the first queue
 *   RELAY      the first receiver sends on to a second queue, at which the rest wait
 *   DROP       a dead receiver's message is dropped, not delivered again
 *   WIPE       a return cleans the slot
 *   HAND_IN    a return parks the slot, for the daemon to clean
 *   BUG_...    a deliberate fault, which the search must find
 */

#if defined(RELAY)
#define QUEUES 2
#elif RECEIVERS || defined(SEND)
#define QUEUES 1
#else
#define QUEUES 0
#endif
#if defined(WIPE) || defined(HAND_IN)
#define LIFECYCLE 1
#else
#define LIFECYCLE 0
#endif
#if KILLS || DAEMON_KILLS || PARKS || LIMITS || SWEEPS || defined(HAND_IN)
#define DAEMONS 1
#else
#define DAEMONS 0
#endif
#define CELLS (WAITERS + GATHERERS + RECEIVERS)
#define PROCESSES (1 + HOLDERS + CELLS + RUNNERS + TWINS + DAEMONS)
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
#if QUEUES
#include "queue.pml"
#endif
#include "scan.pml"
#include "wait.pml"
#include "client.pml"
#if DAEMONS
#include "daemon.pml"
#endif
