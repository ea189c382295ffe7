/* SPDX-License-Identifier: MIT */
/*
 * The borrow and return of a slot that is biased to the calling thread. They are compiled into the
 * caller, since two calls into a shared library can cost more than they do. slotbag.h includes this
 * file, and nothing in it is for programs to use. Without optimisation, on other processors than
 * x86-64, in a shared object on musl, and with SLOTBAG_NO_INLINE defined, they are plain calls.
 *
 * Programs keep this code, so it may rely only on what is declared here. A later library that works
 * in another way leaves slotbag_private_thread at 0, where every pool has a null pointer.
 */
#ifndef SLOTBAG_INLINE_H
#define SLOTBAG_INLINE_H

#ifdef __GNUC__

#pragma GCC diagnostic push
#ifdef __cplusplus
#pragma GCC diagnostic ignored "-Wold-style-cast"
#pragma GCC diagnostic ignored "-Wzero-as-null-pointer-constant"
#endif

/* Only glibc keeps static TLS to spare for a shared object that dlopen() loads. */
#if defined(SLOTBAG_NO_INLINE) || (!defined(__GLIBC__) && defined(__PIC__) && !defined(__PIE__))
#define SLOTBAG_PRIVATE_TLS
#else
#define SLOTBAG_PRIVATE_TLS __attribute__((__tls_model__("initial-exec")))
#if defined(__x86_64__) && defined(__OPTIMIZE__)
#define SLOTBAG_PRIVATE_INLINES
#endif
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

#define SLOTBAG_PRIVATE_FREE 1 /* set in a seat's word while the slot is free */
#define SLOTBAG_PRIVATE_RETURNED(word) (((word) & ~(uint64_t)0xfffff) | SLOTBAG_PRIVATE_FREE)

/* What a thread keeps about a slot that is biased to it. The protocol is in shm/seat.h. */
struct slotbag_private_bias {
    struct slotbag_lease lease; /* the same at each borrow, up to its word */
    uint64_t *seat;             /* the word in use; null if there is no bias */
    const uint64_t *slot;       /* the slot's own word, */
    uint64_t biased;            /* which is this for as long as the bias stands */
    uint64_t borrow_step;
};

/* One thread's in one pool. Each load costs a twentieth of the whole, so there is no list. */
struct slotbag_private_biases {
    uint64_t *first; /* the first bias's seat; null if a slot with no bias was returned last */
    uint64_t never_free;
    struct slotbag_private_bias biases[2];
};

/* The offset in every pool of this thread's biases. */
extern __thread size_t slotbag_private_thread SLOTBAG_PRIVATE_TLS;

/* With good arguments, while `first` is null. */
SLOTBAG_PRIVATE_CALL int slotbag_private_borrow_unbiased(struct slotbag *pool, int timeout_ms,
                                                         struct slotbag_lease *lease);
SLOTBAG_PRIVATE_CALL int slotbag_private_return_unbiased(struct slotbag *pool,
                                                         struct slotbag_lease *lease);

/* All other cases. `revoked` is a bias whose step found that it no longer stands, or null. */
SLOTBAG_PRIVATE_CALL int slotbag_private_borrow(struct slotbag *pool, int timeout_ms,
                                                struct slotbag_lease *lease,
                                                struct slotbag_private_bias *revoked);
SLOTBAG_PRIVATE_CALL int slotbag_private_return(struct slotbag *pool, struct slotbag_lease *lease,
                                                struct slotbag_private_bias *revoked);

SLOTBAG_PRIVATE_INLINE struct slotbag_private_biases *slotbag_private_own(struct slotbag *pool)
{
    size_t offset;
#ifdef SLOTBAG_PRIVATE_INLINES
    /* A compiler would keep the variable's address while a coroutine moves to another thread. */
    __asm__("mov{q slotbag_private_thread@gottpoff(%%rip), %0"
            "| %0, qword ptr [rip + slotbag_private_thread@gottpoff]}"
            : "=r"(offset));
    __asm__ __volatile__("mov{q %%fs:(%1), %0| %0, qword ptr fs:[%1]}"
                         : "=r"(offset)
                         : "r"(offset));
#else
    offset = slotbag_private_thread;
#endif
    return (struct slotbag_private_biases *)(void *)((char *)pool + offset);
}

/* Relaxed: the thread reads its own store. */
SLOTBAG_PRIVATE_INLINE uint64_t slotbag_private_word(const uint64_t *seat)
{
    return __atomic_load_n(seat, __ATOMIC_RELAXED);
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

/* NOLINTBEGIN(misc-no-recursion): a call with a revoked bias does not come back here. */

/* `word` is the seat's, and is free. */
SLOTBAG_PRIVATE_INLINE int slotbag_private_borrow_biased(struct slotbag *pool, int timeout_ms,
                                                         struct slotbag_lease *lease,
                                                         struct slotbag_private_bias *bias,
                                                         uint64_t *seat, uint64_t word)
{
    word += bias->borrow_step;
    __atomic_store_n(seat, word, __ATOMIC_RELAXED);
    if (!SLOTBAG_PRIVATE_LIKELY(slotbag_private_stands(bias)))
        return slotbag_private_borrow(pool, timeout_ms, lease, bias);
    __builtin_memcpy(lease, &bias->lease,
                     offsetof(struct slotbag_lease, private_words[SLOTBAG_PRIVATE_WORD]));
    lease->private_words[SLOTBAG_PRIVATE_WORD] = word;
    return 0;
}

/* Whether the lease is the one that the seat has now. */
SLOTBAG_PRIVATE_INLINE int slotbag_private_is_seated(const struct slotbag_private_bias *bias,
                                                     const uint64_t *seat,
                                                     const struct slotbag_lease *lease)
{
    return SLOTBAG_PRIVATE_LIKELY(lease->index == bias->lease.index) &&
           SLOTBAG_PRIVATE_LIKELY(lease->private_words[SLOTBAG_PRIVATE_KEY] ==
                                  bias->lease.private_words[SLOTBAG_PRIVATE_KEY]) &&
           SLOTBAG_PRIVATE_LIKELY(lease->private_words[SLOTBAG_PRIVATE_WORD] ==
                                  slotbag_private_word(seat));
}

SLOTBAG_PRIVATE_INLINE int slotbag_private_return_biased(struct slotbag *pool,
                                                         struct slotbag_lease *lease,
                                                         struct slotbag_private_bias *bias,
                                                         uint64_t *seat)
{
    /* Release (P): pairs with a revoker's read of the seat. */
    __atomic_store_n(seat, SLOTBAG_PRIVATE_RETURNED(lease->private_words[SLOTBAG_PRIVATE_WORD]),
                     __ATOMIC_RELEASE);
    return SLOTBAG_PRIVATE_LIKELY(slotbag_private_stands(bias))
               ? 0
               : slotbag_private_return(pool, lease, bias);
}

/* NOLINTEND(misc-no-recursion) */

/* A thread gets back what it returned last, so the first slot is hidden until that is borrowed. */
SLOTBAG_PRIVATE_INLINE void slotbag_private_put_second_on_top(struct slotbag_private_biases *own)
{
    if (slotbag_private_word(own->first) & SLOTBAG_PRIVATE_FREE)
        own->first = &own->never_free;
}

SLOTBAG_PRIVATE_INLINE int slotbag_private_try_borrow(struct slotbag *pool, int timeout_ms,
                                                      struct slotbag_lease *lease)
{
    struct slotbag_private_biases *own;
    uint64_t *seat, word;
    if (!SLOTBAG_PRIVATE_LIKELY(pool) || !SLOTBAG_PRIVATE_LIKELY(lease) ||
        !SLOTBAG_PRIVATE_LIKELY(timeout_ms >= -1))
        return slotbag_private_borrow(pool, timeout_ms, lease, NULL);
    own = slotbag_private_own(pool);
    seat = own->first;
    if (!SLOTBAG_PRIVATE_LIKELY(seat))
        return slotbag_private_borrow_unbiased(pool, timeout_ms, lease);
    word = slotbag_private_word(seat);
    if (SLOTBAG_PRIVATE_LIKELY(word & SLOTBAG_PRIVATE_FREE))
        return slotbag_private_borrow_biased(pool, timeout_ms, lease, own->biases, seat, word);
    seat = own->biases[1].seat;
    word = seat ? slotbag_private_word(seat) : 0;
    if (!SLOTBAG_PRIVATE_LIKELY(word & SLOTBAG_PRIVATE_FREE))
        return slotbag_private_borrow(pool, timeout_ms, lease, NULL);
    own->first = own->biases[0].seat;
    return slotbag_private_borrow_biased(pool, timeout_ms, lease, own->biases + 1, seat, word);
}

SLOTBAG_PRIVATE_INLINE int slotbag_private_try_return(struct slotbag *pool,
                                                      struct slotbag_lease *lease)
{
    struct slotbag_private_biases *own;
    uint64_t *seat;
    if (!SLOTBAG_PRIVATE_LIKELY(pool) || !SLOTBAG_PRIVATE_LIKELY(lease))
        return slotbag_private_return(pool, lease, NULL);
    own = slotbag_private_own(pool);
    seat = own->first;
    if (!SLOTBAG_PRIVATE_LIKELY(seat))
        return slotbag_private_return_unbiased(pool, lease);
    if (SLOTBAG_PRIVATE_LIKELY(slotbag_private_is_seated(own->biases, seat, lease)))
        return slotbag_private_return_biased(pool, lease, own->biases, seat);
    seat = own->biases[1].seat;
    if (!SLOTBAG_PRIVATE_LIKELY(seat && slotbag_private_is_seated(own->biases + 1, seat, lease)))
        return slotbag_private_return(pool, lease, NULL);
    slotbag_private_put_second_on_top(own);
    return slotbag_private_return_biased(pool, lease, own->biases + 1, seat);
}

/*
 * The library has both functions too, for every other way of calling them. clang takes their
 * visibility from here, and would otherwise hide them.
 */
#ifdef SLOTBAG_PRIVATE_INLINES
SLOTBAG_PRIVATE_INLINE __attribute__((__visibility__("default"))) int
slotbag_borrow(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease)
{
    return slotbag_private_try_borrow(pool, timeout_ms, lease);
}

SLOTBAG_PRIVATE_INLINE __attribute__((__visibility__("default"))) int
slotbag_return(struct slotbag *pool, struct slotbag_lease *lease)
{
    return slotbag_private_try_return(pool, lease);
}
#endif

#pragma GCC diagnostic pop
#endif
#endif
