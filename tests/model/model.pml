/*
 * The slot, waiter and queue protocols, for Spin. Each file mirrors its namesake in shm/ or
 * client/, and promises.pml says what must hold. `check` sets the switches below and searches.
 * Fan-out is in fan_out.pml, which is searched by itself.
 *
 * To read a failure, go to the search's directory and replay its trail:
 *
 *   spin $(cat switches) -t -p -g -l model.pml
 *
 * A new state of the word goes in word.pml, its steps in slot.pml, whoever takes them in
 * client.pml or daemon.pml, and what it may look like at rest in check_slot().
 *
 * Left out: weak memory (but for store_buffer.pml), long sleeps, lease flags, SB_FRESH and binding,
 * closing, slot_limit, the count of rescues, the caps on tries and on work, threads that share a
 * member (but for EXTRA_THREADS), reuse of a member's index, a ring's laps, and the order among
 * redelivered messages. Of bias and turns: the counts and clocks by which they are earned, a thread
 * with two biases, a barrier that the kernel refuses, and sending a biased slot.
 */

/*
 * Who takes part. `check` sets SLOTS, EACH and ROUNDS to 1, and other numbers to 0, by default.
 *
 *   SLOTS           in the pool
 *   HOLDERS         start with EACH slots, and return or SEND them
 *   OWNERS          borrow without waiting, ROUNDS times, and earn a bias at every return that can.
 *                   The HOLDERS are then the first of these
 *   EXTRA_THREADS   of the first holder or owner, which return its lease too
 *   WAITERS         wait for one slot
 *   MULTI_WAITERS   wait for two
 *   RECEIVERS       wait for a message
 *   NONWAITERS      borrow without waiting, ROUNDS times; but once beside OWNERS
 *   READERS         read the first slot's word, beside OWNERS
 *
 * What may happen, and how often:
 *
 *   KILLS           of members; and DAEMON_KILLS
 *   STOPS           for good: a stop that ends is only a slow step, which every search covers
 *   PARKS           the daemon parks or recalls a slot
 *   LIMITS          the daemon says that fewer than two slots work, or that enough do again
 *   SWEEPS          the daemon repairs the rings under living senders
 *   RECHECKS        that each sleeper may need when nothing else can move
 *   EARLY_RECHECKS  at any moment, so they can stall a waiter that is merely slow
 *
 * Switches that are only on or off:
 *
 *   TURNS      any waiter may watch, and any slow return may try to be quiet
 *   DISCARDS   an owner may give up its bias and end its lease the slow way
 *   ENDS       an owner's thread ends after its last round
 *   STRICT     waiters are overdue from the start; otherwise they become so at any scan, or never
 *   TIMEOUTS   a waiter may time out or be cancelled
 *   HINTS      the bitmap is kept, and non-waiters search it
 *   TRY_NOW    a multi-slot waiter or a receiver tries once before it waits. Beside OWNERS, a
 *              borrower that does not wait scans before it gives up
 *   OVERTAKES  count how often the oldest overdue waiter loses
 *   SEND       holders send to the first queue
 *   RELAY      the first receiver sends on to a second queue, at which the rest wait
 *   DROP       a dead receiver's message is dropped, not delivered again
 *   WIPE       a return cleans the slot
 *   RESET      a return parks the slot, for the daemon to clean
 *   BUG_...    a deliberate fault, which the search must find
 */

#if defined(RELAY)
#define QUEUES 2
#elif RECEIVERS || defined(SEND)
#define QUEUES 1
#else
#define QUEUES 0
#endif
#if defined(WIPE) || defined(RESET)
#define LIFECYCLE 1
#else
#define LIFECYCLE 0
#endif
#if KILLS || DAEMON_KILLS || PARKS || LIMITS || SWEEPS || defined(RESET)
#define DAEMONS 1
#else
#define DAEMONS 0
#endif
#define CELLS (WAITERS + MULTI_WAITERS + RECEIVERS)
#define SEATS OWNERS
#if OWNERS
#define PROCESSES (1 + OWNERS + EXTRA_THREADS + NONWAITERS + READERS + CELLS + DAEMONS)
#else
#define PROCESSES (1 + HOLDERS + EXTRA_THREADS + NONWAITERS + CELLS + DAEMONS)
#endif
#if PROCESSES > 7 || SLOTS > 3 || CELLS > 3 || OWNERS > 2
#error "the masks and FIRST() are too narrow for this"
#elif OWNERS && (QUEUES || LIFECYCLE || EXTRA_THREADS && (KILLS || STOPS))
#error "bias is not modelled with this"
#elif defined(TURNS) && defined(STRICT)
#error "a strict pool has no turns"
#endif

#include "step.pml"
#include "word.pml"
#include "layout.pml"
#if OWNERS
#include "store_buffer.pml"
#endif
#include "promises.pml"
#include "bag.pml"
#include "cell.pml"
#include "hint.pml"
#include "seat.pml"
#include "slot.pml"
#if QUEUES
#include "queue.pml"
#endif
#include "scan.pml"
#include "wait.pml"
#include "client.pml"
#if OWNERS
#include "bias.pml"
#endif
#include "members.pml"
#if DAEMONS
#include "daemon.pml"
#endif
