/*
 * A pool's segment, as the daemon and every member map it.
 *
 * The file is sparse: pages are reserved for the slots that exist and for the cells that have
 * been used, and nobody touches the rest. Buffers and token values live in a second file.
 * Any change here is a new SB_LAYOUT_VERSION.
 */
#ifndef SB_SHM_LAYOUT_H
#define SB_SHM_LAYOUT_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>

#include "common/job_note.h"
#include "common/limits.h"
#include "shm/word.h"

#define SB_MAGIC UINT64_C(0x00676162746f6c73) /* "slotbag" */
#define SB_CACHE_LINE 64u
#define SB_BLOCK 4096u
#define SB_CELLS_PER_BLOCK (SB_BLOCK / SB_CACHE_LINE)

/* The length, queue and position of a message; see message.c. */
struct sb_message_header {
    _Atomic uint64_t address;
    _Atomic uint64_t ticket;
};

/* What a sender put beside a message. */
struct sb_user_header {
    uint32_t size;
    uint32_t format_size; /* with its NUL; 0 if there is no format */
    char bytes[256];
    char format[248];
};

/* What a buffer's next holder must do before it uses it. */
enum sb_pages {
    SB_PAGES_READY,
    SB_PAGES_UNRESERVED, /* its memory was given back, and has to be reserved again */
    SB_PAGES_STALE,      /* its holder died, so the kernel may still be writing to its pages */
};

/* Written by the daemon; see pick.h. */
struct sb_slot_value {
    _Atomic uint64_t key;        /* of this slot's value */
    _Atomic uint64_t listed_key; /* not about this slot: the Nth of the distinct `values` */
    _Atomic uint8_t is_unusable; /* withdrawn, drained or failing */
    _Atomic uint64_t user;       /* of a revocable token, who writes it; see deadline.h */
};

struct sb_slot {
    alignas(SB_CACHE_LINE) _Atomic uint64_t word;
    union {
        /* Set by slotbag_local: the lease with this word ends with this thread. */
        _Atomic uint64_t bound_word;
        _Atomic uint64_t receiver; /* of a message; see stream.h */
    };
    _Atomic uint32_t bound_tid;
    /* Only a hint. The slot that its last holder had returned before it; with fifo, a ticket. */
    _Atomic uint32_t order;
    union {
        struct {
            _Atomic uint32_t uses; /* counted only under SB_RULES_COUNT_USES */
            union {
                _Atomic uint32_t serial; /* of its connection; 0 when it has none */
                _Atomic uint32_t pages;  /* of its buffer: an sb_pages */
            };
        };
        _Atomic uint64_t parent; /* of a reference; see fan_out.c */
    };
    /* Two, so that sending a message on does not spoil the header that it came with. */
    union {
        struct sb_message_header message_headers[2];
        struct sb_slot_value value; /* in a pool without buffers */
    };
};

/* One waiter; see cell.h. */
struct sb_cell {
    alignas(SB_CACHE_LINE) _Atomic uint64_t owner;
    _Atomic uint64_t ticket;
    _Atomic uint32_t signal;
    _Atomic uint32_t need;
    _Atomic uint32_t overdue;
    _Atomic uint32_t queue; /* that it receives from; SB_NONE for a borrower */

    /* See pick.h and plan.h. */
    _Atomic uint8_t pick_count;
    _Atomic uint8_t is_claiming;
    _Atomic uint8_t was_capped;

    /* Only to tell a lost wake-up from a late one; see rescue.h. */
    _Atomic uint32_t slept_on;       /* its signal at the last scan that found too little */
    _Atomic uint32_t futex_woken_on; /* its signal at the last FUTEX_WAKE */
    _Atomic uint8_t has_waker;       /* a waker is between its CAS and its FUTEX_WAKE */

    _Atomic uint8_t ahead_log2; /* its long sleep counts on 2^this waiters ahead of it */

    /* For requests, which share a futex; see loop.h. */
    _Atomic uint32_t loop;         /* the event loop that waits; 0 if a thread sleeps on `signal` */
    _Atomic uint32_t loop_wakeups; /* not about this waiter: the first cells only house it */
};

#define SB_MAX_SEATS 1024u

/* Where a thread keeps the word of a slot that is biased to it; see seat.h. */
struct sb_seat {
    alignas(SB_CACHE_LINE) _Atomic uint64_t word;
    _Atomic uint64_t outcome; /* the biased word, until the bias is settled */
    _Atomic uint64_t biased;  /* the slot's word during the seat's latest bias */
    _Atomic uint32_t slot;
    _Atomic uint32_t member; /* plus one; 0 while the seat is free */
};

/* How many seats a pool of this size reserves. A thread that finds none free goes on by CAS. */
static inline uint32_t sb_seats_for(uint32_t slot_count)
{
    uint32_t per_block = SB_BLOCK / SB_CACHE_LINE;
    return sb_min((slot_count / per_block + 1) * per_block, SB_MAX_SEATS);
}

/* The data file starts with these, then has their rings, and from the next page the buffers. */
struct sb_queue {
    alignas(SB_CACHE_LINE) char name[SB_QUEUE_NAME_SIZE];
    alignas(SB_CACHE_LINE) _Atomic uint64_t tail;
    alignas(SB_CACHE_LINE) _Atomic uint64_t head;
    _Atomic uint32_t has_redeliveries; /* some of its words are SB_REDELIVERED */
    _Atomic uint64_t redelivered;
    _Atomic uint64_t dropped;
};

/*
 * A waiter's `queue` is one of three lines that each queue has: its number for its messages, plus
 * the first of these for its dead letters, or plus the second for room to send.
 */
#define SB_DEAD_LETTERS SB_MAX_QUEUES
#define SB_ROOM (2 * SB_MAX_QUEUES)
#define SB_LINES (3 * SB_MAX_QUEUES)

struct sb_queue_state {
    /* The settings of these names, or 0. */
    alignas(SB_CACHE_LINE) _Atomic uint32_t max_depth;
    _Atomic uint32_t keep_latest;
    _Atomic uint32_t finished;
    _Atomic uint32_t has_dead_letters; /* as sb_queue.has_redeliveries */
    _Atomic uint64_t dead_lettered;
    _Atomic uint64_t logged; /* how many of the dead-lettered and the dropped are in the log */

    alignas(SB_CACHE_LINE) _Atomic uint64_t admitted; /* this and the next are in room.h */
    _Atomic uint64_t admitted_at_sweep;
    _Atomic uint64_t replaced;
};

/* Reserved only in a pool that has queues. */
struct sb_queue_states {
    alignas(SB_BLOCK) _Atomic uint32_t redeliver;
    _Atomic uint32_t drops_dead_letters;
    _Atomic uint32_t
        reference_high_water; /* the buffers below this have their references reserved */
    struct sb_queue_state of[SB_MAX_QUEUES];
};

/* Counted on slow paths only. Nothing depends on them, so a death may leave one short. */
struct sb_counters {
    _Atomic uint64_t waits;
    _Atomic uint64_t timeouts;
    _Atomic uint64_t reclaimed;
    _Atomic uint64_t stalls;      /* waiters that lost an offer by not answering */
    _Atomic uint64_t rescues;     /* lost wake-ups that something else made up for */
    _Atomic uint64_t revocations; /* barriers, for biases that their owners did not end */
};

/* Why the daemon took a slot back, and how it found out. */
enum sb_reclaim_cause {
    SB_BY_SIGNAL,
    SB_BY_EXIT,
    SB_BY_EXEC,
    SB_BY_THREAD,
    SB_BY_UNKNOWN,
    SB_BY_INTERRUPT, /* these two are for jobs that somebody meant to end */
    SB_BY_CANCEL,
    SB_RECLAIM_CAUSES,
};

enum sb_detector {
    SB_SEEN_BY_EBPF,
    SB_SEEN_BY_PIDFD,
    SB_SEEN_BY_LOCK,
    SB_SEEN_BY_SWEEP,
    SB_SEEN_BY_KEEPER,
    SB_DETECTORS,
};

/* The daemon's own counts, kept here so that they outlive it. It only ever shows them. */
struct sb_daemon_counters {
    _Atomic uint64_t reclaims[SB_RECLAIM_CAUSES][SB_DETECTORS];
    _Atomic uint64_t hold_buckets[SB_HOLD_BUCKETS];
    _Atomic uint64_t held_us;
};

/* sb_header.rules: what a borrow or return must do. Any of these keeps every word WANTED. */
#define SB_RULES_FIFO 0x1u
#define SB_RULES_WIPE 0x2u
#define SB_RULES_COUNT_USES 0x4u
#define SB_RULES_TO_DAEMON 0x8u        /* park it, for the daemon to reset or check */
#define SB_RULES_CONNECTIONS 0x10u     /* only to keep them off the fast path */
#define SB_RULES_REVOCABLE 0x20u       /* made tokens, which may be replaced under their holders */
#define SB_RULES_PLANNED 0x40u         /* shares, fair=users or max_per_user; see plan.h */
#define SB_RULES_DEADLINE_IS_NEW 0x80u /* some members do not check it yet; see deadline.h */
#define SB_RULES_SLOW 0xffu
/* These cost the fast path nothing. */
#define SB_RULES_REPLACE 0x100u /* a discarded slot is parked, for the daemon to replace */
#define SB_RULES_FAIL_FAST 0x200u

#define SB_LAST_USE UINT32_MAX /* sb_slot.uses of a connection whose daemon has gone */
#define SB_PROBLEM_SIZE 200u

/* What happens, in this order, as a host with host_timeout goes without a renewal. */
enum sb_deadline_stage {
    SB_START_DAEMON, /* members start one, if there is none */
    SB_STOP_LENDING,
    SB_DAEMON_ENDS_LEASES,
    SB_MEMBERS_END_LEASES,
    SB_DEADLINE_STAGES,
};

enum sb_deadline_state {
    SB_NOT_IN_CLUSTER,
    SB_WITHOUT_DEADLINE, /* but `set` may give it one */
    SB_WITH_DEADLINE,
};

/* See deadline.h. The daemon writes all but the last. */
struct sb_deadline {
    _Atomic uint32_t state;
    _Atomic uint32_t has_expired; /* the daemon has taken every slot out of service */
    _Atomic int64_t stage_ns[SB_DEADLINE_STAGES];
    _Atomic int64_t daemon_started_ns; /* when a member last tried that */
};

struct sb_header {
    /* Written by the daemon alone; the magic last. */
    alignas(SB_BLOCK) _Atomic uint64_t magic;
    uint32_t layout_version;
    uint32_t unused;
    uint64_t pool_id;
    _Atomic uint64_t patience_ns; /* 0 is fair=strict */
    _Atomic uint32_t slot_count;  /* words in use; never falls */
    _Atomic uint32_t slot_limit;  /* the most that may be lent at once */
    _Atomic uint32_t paused;      /* only to explain a timeout: a paused pool's slots are parked */
    _Atomic uint32_t closed;
    _Atomic uint32_t reserved_slots; /* from this index up, a buffer's first holder reserves it */

    /* High-water marks, so that scans skip the part of a large pool that was never used. */
    _Atomic uint32_t slot_high_water;
    _Atomic uint32_t cell_high_water;

    alignas(SB_CACHE_LINE) _Atomic uint64_t next_ticket;
    struct sb_counters counters;

    alignas(SB_CACHE_LINE) _Atomic uint64_t watcher; /* its cell and signal, or 0; see cell.h */
    _Atomic uint32_t turn_pace;                      /* only a guess; see client/lib/turns.c */

    alignas(SB_CACHE_LINE) _Atomic uint32_t seat_high_water;
    _Atomic uint32_t bias_is_off; /* a member cannot revoke quickly; until all have left */
    struct sb_deadline deadline;

    /* The lifecycle; written by the daemon, but for `unmet_demand`. */
    alignas(256) _Atomic uint32_t rules;
    _Atomic uint32_t max_uses;     /* 0 for no limit */
    _Atomic uint32_t max_waiters;  /* likewise */
    _Atomic uint32_t on_demand;    /* asking the daemon may bring more slots into circulation */
    _Atomic uint32_t unmet_demand; /* what the last borrower that would not wait wanted */
    _Atomic uint32_t closures;     /* rises when a connection has ended */
    _Atomic uint32_t failing;      /* making slots fails */
    _Atomic char problem[SB_PROBLEM_SIZE]; /* why slots cannot be lent, or "" */
    _Atomic uint32_t working_limit;        /* a waiter for more is passed over; 0 for no limit */
    _Atomic uint32_t nothing_works;        /* every slot is failing */
    _Atomic uint32_t sweeps;               /* rises while a daemon has the segment */
    _Atomic uint32_t may_get_claims;       /* a wait may bring slots from a cluster's other hosts */

    alignas(512) _Atomic uint64_t wait_buckets[SB_WAIT_BUCKETS];
    _Atomic uint64_t waited_ns;

    /* See rescue.h. Every waker reads the first, so it is kept apart from what they write. */
    alignas(SB_CACHE_LINE) _Atomic uint64_t latest_rescues;
    alignas(SB_CACHE_LINE) _Atomic uint8_t waking[SB_LINES + 2];

    alignas(1024) _Atomic uint64_t wait_list[SB_MAX_WAITERS / 64]; /* a bit a cell */
    struct sb_daemon_counters daemon_counters;
    alignas(2048) _Atomic uint64_t hint_summary[SB_MAX_SLOTS / 64 / 64];
};

/* sb_segment.member_flags: what a member tells the daemon without a message. */
#define SB_MEMBER_LEFT 0x1u           /* closed the pool, so its end is no death */
#define SB_MEMBER_HAS_LOCALS 0x2u     /* has slots bound to threads */
#define SB_MEMBER_HAS_SPARE 0x4u      /* a build, with a slot that it would give to any waiter */
#define SB_MEMBER_KEEPS_DEADLINE 0x8u /* checks it at each borrow, and ends its own leases */
#define SB_MEMBER_HAS_NOTE 0x10u      /* a job, whose note has memory behind it */

/* Where part of a buffer is kept while it gets new pages. */
#define SB_SPARE_SIZE 65536u
#define SB_SPARES 64u

struct sb_spares {
    alignas(SB_BLOCK) _Atomic uint64_t uses[SB_SPARES];
    alignas(SB_BLOCK) char bytes[SB_SPARES][SB_SPARE_SIZE];
};

#define SB_MAX_PICKS 128u

/* Who may have which slot; see plan.h. The daemon writes all but `pickers`. */
struct sb_sharing {
    alignas(SB_BLOCK) _Atomic uint32_t max_per_user; /* 0 for no limit */
    _Atomic uint8_t is_fair_to_users;
    _Atomic uint8_t has_shares;       /* some value is listed more than once */
    _Atomic uint8_t naming;           /* an sb_naming */
    _Atomic uint32_t listed_count;    /* of distinct values */
    _Atomic uint32_t listing_serial;  /* odd while the daemon rewrites those */
    _Atomic uint32_t user_high_water; /* above every user's number */
    alignas(SB_CACHE_LINE) _Atomic uint64_t pickers[SB_MAX_WAITERS / 64]; /* a bit a cell */
    alignas(SB_BLOCK) _Atomic uint16_t user_of_member[SB_MAX_MEMBERS];    /* from 1; 0 is nobody */
};

struct sb_segment {
    struct sb_header header;
    struct sb_sharing sharing;
    _Atomic uint8_t member_flags[SB_MAX_MEMBERS];
    struct sb_cell cells[SB_MAX_WAITERS];
    struct sb_seat seats[SB_MAX_SEATS];
    struct sb_spares spares;
    struct sb_job_note job_notes[SB_MAX_MEMBERS]; /* each keeper reserves its own page */
    /* These two are reserved as they are used. */
    alignas(SB_BLOCK) _Atomic uint64_t last_return_of_user[SB_MAX_MEMBERS + 1]; /* a ticket */
    alignas(SB_BLOCK) _Atomic uint64_t picks[SB_MAX_WAITERS][SB_MAX_PICKS];
    struct sb_queue_states queue_states;
    _Atomic uint64_t hints[SB_MAX_SLOTS / 64];
    struct sb_slot slots[];
};

static inline size_t sb_segment_size(uint32_t slot_count)
{
    return sizeof(struct sb_segment) + (size_t)slot_count * sizeof(struct sb_slot);
}

/*
 * In a pool with queues, `slots` has room for all the buffers that the rings allow. It goes on with
 * each buffer's references (fan_out.h), and after it each of those words has two user headers.
 */
struct sb_reference_layout {
    uint32_t first;
    uint32_t per_buffer;
};

static inline struct sb_reference_layout sb_reference_layout_for(uint32_t queue_count,
                                                                 uint32_t ring_size)
{
    uint32_t first = queue_count ? sb_min(ring_size / 2, SB_MAX_SLOTS) : SB_MAX_SLOTS;
    return (struct sb_reference_layout){first, sb_min(2 * queue_count, SB_MAX_SLOTS / first - 1)};
}

static inline uint32_t sb_word_limit(struct sb_reference_layout references)
{
    return references.first * (1 + references.per_buffer);
}

/* The length of the file, for a pool of any kind. */
static inline size_t sb_file_size(uint32_t slot_count, uint32_t queue_count, uint32_t ring_size)
{
    uint32_t words = sb_word_limit(sb_reference_layout_for(queue_count, ring_size));
    return queue_count ? sb_segment_size(words) + (size_t)words * 2 * sizeof(struct sb_user_header)
                       : sb_segment_size(slot_count);
}

_Static_assert(SB_MAX_MEMBERS == SB_OWNER_LIMIT && SB_MAX_WAITERS == SB_OWNER_LIMIT,
               "a word names either");
_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics in shared memory must not hide a lock");
_Static_assert(sizeof(struct sb_slot) == SB_CACHE_LINE, "a slot has a cache line to itself");
_Static_assert(sizeof(struct sb_cell) == SB_CACHE_LINE, "a cell has a cache line to itself");
_Static_assert(sizeof(struct sb_seat) == SB_CACHE_LINE, "a seat has a cache line to itself");
_Static_assert(sizeof(struct sb_queue) == 3 * SB_CACHE_LINE, "layout changed");
_Static_assert(sizeof(struct sb_header) == SB_BLOCK, "layout changed");
_Static_assert(offsetof(struct sb_header, layout_version) == 8, "fixed in every version");
_Static_assert(offsetof(struct sb_header, next_ticket) == 64, "layout changed");
_Static_assert(offsetof(struct sb_header, rules) == 256, "layout changed");
_Static_assert(offsetof(struct sb_segment, cells) == 0x5000, "layout changed");
_Static_assert(offsetof(struct sb_segment, slots) == 0x901000, "layout changed");

#endif
