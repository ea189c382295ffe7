/* SPDX-License-Identifier: MIT */
/*
 * The borrow and return of a slot that is biased to the calling thread. They are compiled into the
 * caller, since two calls into a shared library can cost more than they do. slotbag.h includes this
 * file, and nothing in it is for programs to use. Without optimisation, on other processors than
 * x86-64, and with SLOTBAG_NO_INLINE defined, they are plain calls.
 *
 * Programs keep this code, so it may rely only on what is declared here. A later library that works
 * in another way leaves slotbag_private_thread at 0, where every pool has a null pointer.
 */
#ifndef SLOTBAG_INLINE_H
#define SLOTBAG_INLINE_H

#ifdef __GNUC__

#ifdef SLOTBAG_NO_INLINE
#define SLOTBAG_PRIVATE_TLS
#else
#define SLOTBAG_PRIVATE_TLS __attribute__((__tls_model__("initial-exec")))
#endif

#if defined(__x86_64__) && defined(__OPTIMIZE__) && !defined(SLOTBAG_NO_INLINE)
#define SLOTBAG_PRIVATE_INLINES
#endif

#if __GNUC__ >= 6 && !defined(__clang__)
#define SLOTBAG_PRIVATE_CALL __attribute__((__noplt__))
#else
#define SLOTBAG_PRIVATE_CALL
#endif

#define SLOTBAG_PRIVATE_INLINE extern __inline__ __attribute__((__gnu_inline__, __always_inline__))
#define SLOTBAG_PRIVATE_LIKELY(condition) __builtin_expect(!!(condition), 1)

#define SLOTBAG_PRIVATE_KEY 0  /* in private_words: marks the leases of one membership */
#define SLOTBAG_PRIVATE_WORD 1 /* the slot's word as it was granted */

/* What a thread keeps about a slot that is biased to it. The protocol is in shm/seat.h. */
struct slotbag_private_bias {
    struct slotbag_lease lease; /* the same at each borrow, up to its word */
    uint64_t *seat;             /* the word in use: odd while the slot is free */
    const uint64_t *slot;       /* the slot's own word, */
    uint64_t biased;            /* which is this for as long as the bias stands */
    uint64_t borrow_step;
    uint64_t return_step;
    struct slotbag_private_bias *below; /* the thread's other bias in the pool, or else this one */
};

/* The offset in every pool of the pointer to this thread's most recent bias, which may be null. */
extern __thread size_t slotbag_private_thread SLOTBAG_PRIVATE_TLS;

/* All other cases. `revoked` is a bias whose step found that it no longer stands, or null. */
SLOTBAG_PRIVATE_CALL int slotbag_private_borrow(struct slotbag *pool, int timeout_ms,
                                                struct slotbag_lease *lease,
                                                struct slotbag_private_bias *revoked);
SLOTBAG_PRIVATE_CALL int slotbag_private_return(struct slotbag *pool, struct slotbag_lease *lease,
                                                struct slotbag_private_bias *revoked);

SLOTBAG_PRIVATE_INLINE struct slotbag_private_bias **slotbag_private_top(struct slotbag *pool)
{
    size_t offset;
#ifdef SLOTBAG_PRIVATE_INLINES
    /* A compiler would keep the variable's address while a coroutine moves to another thread. */
    __asm__ __volatile__("mov{q slotbag_private_thread@gottpoff(%%rip), %0"
                         "| %0, qword ptr [rip + slotbag_private_thread@gottpoff]}\n\t"
                         "mov{q %%fs:(%0), %0| %0, qword ptr fs:[%0]}"
                         : "=r"(offset));
#else
    offset = slotbag_private_thread;
#endif
    return (struct slotbag_private_bias **)(void *)((char *)pool + offset);
}

/* Relaxed: the thread reads its own store. */
SLOTBAG_PRIVATE_INLINE uint64_t slotbag_private_word(const struct slotbag_private_bias *bias)
{
    return __atomic_load_n(bias->seat, __ATOMIC_RELAXED);
}

/* After a store to the seat. A revoker's barrier stands in for a fence here: (B) in shm/seat.h. */
SLOTBAG_PRIVATE_INLINE int slotbag_private_stands(const struct slotbag_private_bias *bias)
{
    uint64_t word;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    word = __atomic_load_n(bias->slot, __ATOMIC_RELAXED); /* its last holder is this thread */
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return word == bias->biased;
}

/* `word` is the seat's, and is free. */
SLOTBAG_PRIVATE_INLINE int slotbag_private_borrow_biased(struct slotbag *pool, int timeout_ms,
                                                         struct slotbag_lease *lease,
                                                         struct slotbag_private_bias *bias,
                                                         uint64_t word)
{
    word += bias->borrow_step;
    __atomic_store_n(bias->seat, word, __ATOMIC_RELAXED);
    if (!SLOTBAG_PRIVATE_LIKELY(slotbag_private_stands(bias)))
        return slotbag_private_borrow(pool, timeout_ms, lease, bias);
    __builtin_memcpy(lease, &bias->lease,
                     offsetof(struct slotbag_lease, private_words[SLOTBAG_PRIVATE_WORD]));
    lease->private_words[SLOTBAG_PRIVATE_WORD] = word;
    return 0;
}

/* Whether the lease is the one that the seat has now. */
SLOTBAG_PRIVATE_INLINE int slotbag_private_is_seated(const struct slotbag_private_bias *bias,
                                                     const struct slotbag_lease *lease)
{
    return SLOTBAG_PRIVATE_LIKELY(lease->index == bias->lease.index) &&
           SLOTBAG_PRIVATE_LIKELY(lease->private_words[SLOTBAG_PRIVATE_KEY] ==
                                  bias->lease.private_words[SLOTBAG_PRIVATE_KEY]) &&
           SLOTBAG_PRIVATE_LIKELY(lease->private_words[SLOTBAG_PRIVATE_WORD] ==
                                  slotbag_private_word(bias));
}

SLOTBAG_PRIVATE_INLINE int slotbag_private_return_biased(struct slotbag *pool,
                                                         struct slotbag_lease *lease,
                                                         struct slotbag_private_bias *bias)
{
    /* Release (P): pairs with a revoker's read of the seat. */
    __atomic_store_n(bias->seat, lease->private_words[SLOTBAG_PRIVATE_WORD] + bias->return_step,
                     __ATOMIC_RELEASE);
    return SLOTBAG_PRIVATE_LIKELY(slotbag_private_stands(bias))
               ? 0
               : slotbag_private_return(pool, lease, bias);
}

SLOTBAG_PRIVATE_INLINE int slotbag_private_try_borrow(struct slotbag *pool, int timeout_ms,
                                                      struct slotbag_lease *lease)
{
    struct slotbag_private_bias **top, *bias;
    uint64_t word;
    if (!SLOTBAG_PRIVATE_LIKELY(pool) || !SLOTBAG_PRIVATE_LIKELY(lease) ||
        !SLOTBAG_PRIVATE_LIKELY(timeout_ms >= -1))
        return slotbag_private_borrow(pool, timeout_ms, lease, NULL);
    top = slotbag_private_top(pool);
    bias = *top;
    if (!SLOTBAG_PRIVATE_LIKELY(bias))
        return slotbag_private_borrow(pool, timeout_ms, lease, NULL);
    word = slotbag_private_word(bias);
    if (!SLOTBAG_PRIVATE_LIKELY(word & 1)) {
        bias = bias->below;
        word = slotbag_private_word(bias);
        if (!SLOTBAG_PRIVATE_LIKELY(word & 1))
            return slotbag_private_borrow(pool, timeout_ms, lease, NULL);
        *top = bias;
    }
    return slotbag_private_borrow_biased(pool, timeout_ms, lease, bias, word);
}

SLOTBAG_PRIVATE_INLINE int slotbag_private_try_return(struct slotbag *pool,
                                                      struct slotbag_lease *lease)
{
    struct slotbag_private_bias **top, *bias;
    if (!SLOTBAG_PRIVATE_LIKELY(pool) || !SLOTBAG_PRIVATE_LIKELY(lease))
        return slotbag_private_return(pool, lease, NULL);
    top = slotbag_private_top(pool);
    bias = *top;
    if (!SLOTBAG_PRIVATE_LIKELY(bias))
        return slotbag_private_return(pool, lease, NULL);
    if (!SLOTBAG_PRIVATE_LIKELY(slotbag_private_is_seated(bias, lease))) {
        bias = bias->below;
        if (!SLOTBAG_PRIVATE_LIKELY(slotbag_private_is_seated(bias, lease)))
            return slotbag_private_return(pool, lease, NULL);
        *top = bias;
    }
    return slotbag_private_return_biased(pool, lease, bias);
}

/* The library has both functions too, for every other way of calling them. */
#ifdef SLOTBAG_PRIVATE_INLINES
extern __inline__ __attribute__((__gnu_inline__, __always_inline__)) int
slotbag_borrow(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease)
{
    return slotbag_private_try_borrow(pool, timeout_ms, lease);
}

extern __inline__ __attribute__((__gnu_inline__, __always_inline__)) int
slotbag_return(struct slotbag *pool, struct slotbag_lease *lease)
{
    return slotbag_private_try_return(pool, lease);
}
#endif

#endif
#endif
