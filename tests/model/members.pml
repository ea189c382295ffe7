/* Who takes part, but for those in bias.pml. */
#ifdef SEND
#define HOLDERS_QUEUE 1
#else
#define HOLDERS_QUEUE 0
#endif

/* The first holder's first lease, which each of its threads takes for its own. */
inline return_shared_lease()
{
    STEP;
    resting = resting & ~ME;
    granted = sb_word_granted(0, 1);
    give_up_lease();
    slotbag_return()
}

#if EXTRA_THREADS && !OWNERS
active [1 + EXTRA_THREADS] proctype sharing()
{
    MEMBER(return_shared_lease())
}
#elif HOLDERS && !OWNERS
active [HOLDERS] proctype holding()
{
    MEMBER(queue = HOLDERS_QUEUE; return_all())
}
#endif

/* Among those who wait, from 1. */
#if OWNERS
#define POSITION (_pid - OWNERS - EXTRA_THREADS - NONWAITERS - READERS)
#else
#define POSITION (_pid - HOLDERS - EXTRA_THREADS)
#endif
#define FIRST_RECEIVER (WAITERS + MULTI_WAITERS + 1)

inline wait_and_return()
{
    need = (POSITION > WAITERS && POSITION < FIRST_RECEIVER -> 2 : 1);
    queue = (POSITION < FIRST_RECEIVER -> 0 : (POSITION == FIRST_RECEIVER -> 1 : QUEUES));
    sb_acquire();
    queue = (queue && queue < QUEUES -> queue + 1 : 0);
    return_all()
}

#if CELLS
/* A borrow that finds nothing by the recent slot or the hints can be left to the non-waiters. */
active [CELLS] proctype waiter()
{
    MEMBER(wait_and_return())
}
#endif

#if NONWAITERS && !OWNERS
inline run_rounds()
{
    do
    :: rounds < ROUNDS ->
        resting = resting | ME;
        claim_nearby();
#ifdef HINTS
        claim_hinted();
#endif
        ok = false;
        return_all();
        rounds++
    :: else -> break
    od
}

active [NONWAITERS] proctype nonwaiter()
{
    byte rounds;
    MEMBER(run_rounds())
}
#endif
