/*
 * Scheduling and failure.
 *
 * Each process is one atomic block, and STEP comes before each of its operations on shared memory.
 * Spin's `timeout` holds only once every process is blocked, so a STEP always gives up the
 * processor, and then any process may go next. Nothing else may block. The code between thus
 * costs no states and can keep the shape of the C.
 */
#define BIT(n) (1 << (n))
#define FIRST(bits) ((bits) & 1 -> 0 : ((bits) & 2 -> 1 : 2))
#define ME BIT(_pid) /* a member's index is its _pid */

/* Masks of processes. */
byte asleep;  /* in FUTEX_WAIT */
byte resting; /* holding a slot, finished or failed: nobody may count on its next step */
byte stopped;
byte dead; /* and not yet reclaimed by the daemon */

byte faults_left = KILLS + STOPS;
byte daemon_kills_left = DAEMON_KILLS;

#define IS_DAEMON (DAEMONS && _pid == PROCESSES - 1)
#define MAY_FAIL (IS_DAEMON -> daemon_kills_left : faults_left)

#if KILLS && STOPS
#error "a search has kills or stops, not both"
#elif KILLS || STOPS || DAEMON_KILLS
#define STEP_WHEN(ready) if :: timeout && (ready) :: timeout && MAY_FAIL -> goto failed fi
#else
#define STEP_WHEN(ready) (timeout && (ready))
#endif
#define STEP STEP_WHEN(true)

/* For an operation that at times can neither affect another process nor be affected by one. */
#define STEP_IF(shared) if :: (shared) -> STEP :: else fi

#if OWNERS
#define BIAS_LOCALS short biased, wanted[SEATS]; byte seat; bool revoking, passed_over;
#else
#define BIAS_LOCALS
#endif

/* `ok` is the result of the last call. Each is zeroed once used, or equal states would differ. */
#define LOCALS \
    BIAS_LOCALS \
    short seen, next, granted; \
    byte index, bits, turn, oldest, found, cell, need, from, count, listed, queue, position; \
    byte own_cell; \
    bool ok, overdue, retried, again, rechecked, for_others

inline forget_locals()
{
    d_step {
#if OWNERS
        biased = 0; wanted[0] = 0; wanted[SEATS - 1] = 0; seat = 0; revoking = 0; passed_over = 0;
#endif
        seen = 0; next = 0; granted = 0;
        index = 0; bits = 0; turn = 0; oldest = 0; found = 0;
        cell = 0; need = 0; from = 0; count = 0; listed = 0; queue = 0; position = 0;
        own_cell = 0;
        ok = 0; overdue = 0; retried = 0; again = 0; rechecked = 0; for_others = 0
    }
}

/* Scratch, good only within one d_step. */
hidden byte i, j;
