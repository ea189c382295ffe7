// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Reports waits, and whom they were behind.
 *
 * Each probe that is hit costs a trap, so a wait is made to pay for two: the hand-off and its end,
 * which says how long it took. That also covers waits that began before the trace. A wait that
 * lasts is heard of at its rechecks.
 *
 * The probes are attached by file, and so are hit in other daemons' pools too. Whatever is not in
 * `members` is ignored.
 */
#include "bpf/wait.h"
#include "bpf/kernel.h"
#include "shm/probes.h"
#include "shm/word.h"

#include <asm/ptrace.h>
#include <linux/bpf.h>
#include <linux/errno.h>

#define BPF_USDT_MAX_SPEC_CNT 4096
#include <bpf/bpf_helpers.h>
#include <bpf/usdt.bpf.h>

#define CHUNK 4096
#define BACKLOG_BYTES (256 * 1024)

char LICENSE[] SEC("license") = "Dual MIT/GPL";

const volatile struct wait_settings settings = {0};
__u64 lost = 0;
bool stopped = false;

struct {
    __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __type(key, int);
    __type(value, __u32);
} daemons SEC(".maps");

/* Entries are replaced and never deleted, so those of destroyed pools have to age out. */
#define TABLE(name, value_type, size)                                                              \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_LRU_HASH);                                                       \
        __uint(max_entries, size);                                                                 \
        __type(key, struct wait_key);                                                              \
        __type(value, value_type);                                                                 \
    } name SEC(".maps") // NOLINT(bugprone-macro-parentheses)

TABLE(members, __u32, 65536);
TABLE(slots, struct wait_slot, 32768);
TABLE(waits, struct wait_state, 32768);
TABLE(buckets, __u64, 32768);

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 2 * 1024 * 1024);
} events SEC(".maps");

static const struct wait_slot zeroes;

static __always_inline long argument(struct pt_regs *context, int number)
{
    long value = 0;
    bpf_usdt_arg(context, (__u64)number, &value);
    return value;
}

static __always_inline void *find(void *table, __u64 pool_id, __u32 index)
{
    return bpf_map_lookup_elem(table, &(struct wait_key){pool_id, index});
}

static __always_inline void *find_or_add(void *table, __u64 pool_id, __u32 index)
{
    struct wait_key key = {pool_id, index};
    void *value = bpf_map_lookup_elem(table, &key);
    if (value)
        return value;
    bpf_map_update_elem(table, &key, &zeroes, BPF_NOEXIST);
    value = bpf_map_lookup_elem(table, &key);
    if (!value)
        __sync_fetch_and_add(&lost, 1);
    return value;
}

static __always_inline __u32 pid_of(__u64 pool_id, __u32 member)
{
    __u32 *pid = find(&members, pool_id, member);
    return pid ? *pid : 0;
}

/* Whether what this member does is to be reported. If so, fills in the event's heading. */
static __always_inline bool begin_event(struct wait_event *event, __u64 pool_id, __u32 member)
{
    __u32 *pid = find(&members, pool_id, member);
    if (!pid || stopped || (settings.pid && settings.pid != *pid))
        return false;
    event->time_ns = bpf_ktime_get_ns();
    event->pool_id = pool_id;
    event->pid = *pid;
    return true;
}

/* A wake-up costs more than all the rest of a probe, so the reader mostly comes by its timer. */
static __always_inline __u64 wake_if_behind(void)
{
    return bpf_ringbuf_query(&events, BPF_RB_AVAIL_DATA) > BACKLOG_BYTES ? BPF_RB_FORCE_WAKEUP
                                                                         : BPF_RB_NO_WAKEUP;
}

static __always_inline void send(struct wait_event *event, __u64 flags)
{
    if (bpf_ringbuf_output(&events, event, sizeof(*event), flags) < 0)
        __sync_fetch_and_add(&lost, 1);
}

static __always_inline void send_with_stack(struct wait_event *event, struct pt_regs *context)
{
    struct {
        struct wait_event event;
        struct wait_snapshot snapshot;
    } *both = bpf_ringbuf_reserve(&events, sizeof(*both), 0);
    if (!both) {
        __sync_fetch_and_add(&lost, 1);
        return;
    }
    both->event = *event;
    struct wait_snapshot *snapshot = &both->snapshot;
    bpf_probe_read_kernel(snapshot->registers, sizeof(*__PT_REGS_CAST(context)), context);
    /* Page by page, since the stack may end anywhere. A page that cannot be read is zeroes. */
    __u64 address = snapshot->address = PT_REGS_SP(context) & ~(CHUNK - 1ul);
    for (__u32 at = 0; at < WAIT_STACK_SIZE; at += CHUNK)
        bpf_probe_read_user(&snapshot->stack[at], CHUNK, (void *)(address + at));
    bpf_ringbuf_submit(both, wake_if_behind());
}

static __always_inline struct wait_hold *hold_at(struct wait_slot *slot, __u32 depth)
{
    __u64 index = slot->top - depth;
    barrier_var(index);
    return &slot->holds[index % WAIT_HOLDS];
}

/*
 * The holder still has the slot, so nobody else is here for it. A shorter hold before this one
 * can be forgotten: a wait that overlaps it and has not ended covers all of this one too.
 */
SEC("usdt")
int on_hand_off(struct pt_regs *context)
{
    __u64 pool_id = (__u64)argument(context, 0);
    __u32 *pid = find(&members, pool_id, (__u32)argument(context, 1));
    struct wait_slot *slot = pid ? find_or_add(&slots, pool_id, (__u32)argument(context, 2)) : NULL;
    if (!pid || !slot)
        return 0;
    struct wait_hold hold = {hold_at(slot, 0)->until_ns, bpf_ktime_get_ns(), *pid};
    for (int i = 0; i < WAIT_HOLDS && slot->depth; i++) {
        const struct wait_hold *last = hold_at(slot, 0);
        if (last->until_ns - last->since_ns > hold.until_ns - hold.since_ns)
            break;
        slot->top--;
        slot->depth--;
    }
    slot->top++;
    slot->depth += slot->depth < WAIT_HOLDS;
    *hold_at(slot, 0) = hold;
    return 0;
}

struct search {
    struct sb_wait_facts facts;
    __u64 began_ns;
    __u64 now_ns;
    __u64 longest_ns;
    __u32 pid;
};

static __always_inline void consider(struct search *search, __u64 held_ns, __u32 pid)
{
    if (held_ns > search->longest_ns) {
        search->longest_ns = held_ns;
        search->pid = pid;
    }
}

static __always_inline __u64 later(__u64 a, __u64 b)
{
    return a > b ? a : b;
}

static __always_inline void consider_holds(struct search *search, __u32 index)
{
    struct wait_slot *slot = find(&slots, search->facts.pool_id, index);
    for (__u32 depth = 0; slot && depth < WAIT_HOLDS && depth < slot->depth; depth++) {
        const struct wait_hold *hold = hold_at(slot, depth);
        if (hold->until_ns <= search->began_ns)
            break;
        consider(search, hold->until_ns - later(hold->since_ns, search->began_ns),
                 (__u32)hold->pid);
    }
}

/* 0 unless it is held. */
static __always_inline __u64 lease_in(const struct search *search, __u32 index)
{
    __u64 word = 0;
    bpf_probe_read_user(&word, sizeof(word),
                        (void *)(search->facts.slots + (__u64)index * WAIT_SLOT_SIZE));
    return sb_word_decode(word).state == SB_HELD ? sb_word_decode(word).lease : 0;
}

static long consider_if_gathered(__u32 index, struct search *search)
{
    __u64 lease = lease_in(search, index);
    if (lease && sb_word_decode(lease).owner == search->facts.member)
        consider_holds(search, index);
    return 0;
}

/* A borrow that did not wait hit no probe, so a lease's age is from when it was first seen. */
static long consider_lease(__u32 index, struct search *search)
{
    __u64 pool_id = search->facts.pool_id;
    __u64 lease = lease_in(search, index);
    struct wait_slot *slot = lease ? find_or_add(&slots, pool_id, index) : NULL;
    if (!slot)
        return 0;
    __u32 holder = sb_word_decode(lease).owner;
    bool as_loaded = !slot->depth && !slot->lease && slot->first_holder == holder + 1;
    if (slot->lease != lease && !as_loaded)
        slot->lease_since_ns = later(hold_at(slot, 0)->until_ns, search->began_ns);
    slot->lease = lease;
    if (slot->lease_since_ns < search->now_ns)
        consider(search, search->now_ns - slot->lease_since_ns, pid_of(pool_id, holder));
    return 0;
}

/* Served: who had its slot for most of the wait. Otherwise: who has the oldest lease. */
static __always_inline __u32 find_holder(struct search *search)
{
    const struct sb_wait_facts *facts = &search->facts;
    __u32 count = facts->slot_count < WAIT_SLOTS_SCANNED ? facts->slot_count : WAIT_SLOTS_SCANNED;
    if (facts->queue >= 0)
        return 0;
    if (facts->slot < 0) {
        bpf_loop(count, consider_lease, search, 0);
        return search->pid;
    }
    consider_holds(search, (__u32)facts->slot);
    if (facts->need > 1)
        bpf_loop(count, consider_if_gathered, search, 0);
    return search->pid;
}

static __always_inline void count_wait(__u64 pool_id, __u64 waited_ns)
{
    __u32 bucket = 0;
    for (__u64 us = waited_ns / 1000; us && bucket < WAIT_BUCKETS - 1; us >>= 1)
        bucket++;
    __u64 *count = find_or_add(&buckets, pool_id, bucket);
    if (count)
        __sync_fetch_and_add(count, 1);
}

#define STILL_WAITING (-EINPROGRESS)

static __always_inline int report_wait(struct pt_regs *context, int outcome, bool by_waiter)
{
    struct search search = {0};
    const struct sb_wait_facts *facts = &search.facts;
    struct wait_event event = {.kind = WAIT_EVENT_WAIT};
    if (bpf_probe_read_user(&search.facts, sizeof(*facts), (void *)argument(context, 1)) < 0) {
        __sync_fetch_and_add(&lost, 1);
        return 0;
    }
    if (!begin_event(&event, facts->pool_id, facts->member))
        return 0;
    struct wait_state *state = find_or_add(&waits, facts->pool_id, facts->cell);
    if (!state)
        return 0;
    bool is_known = state->began_ns && state->ticket == facts->ticket;
    /* Two containers' overlays can be one file underneath, which is then attached to twice. */
    if (is_known && state->stage == WAIT_ENDED)
        return 0;
    if (!is_known)
        *state = (struct wait_state){.ticket = facts->ticket};
    if (by_waiter || !is_known) /* the daemon has only a rough idea */
        state->began_ns = event.time_ns - (__u64)argument(context, 2);

    __u64 waited_ns = event.time_ns - state->began_ns;
    __u32 before = state->stage;
    if (outcome != STILL_WAITING)
        state->stage = WAIT_ENDED;
    if (waited_ns < settings.min_ns)
        return 0;
    if (settings.histogram) {
        if (outcome != STILL_WAITING && facts->queue < 0)
            count_wait(facts->pool_id, waited_ns);
        return 0;
    }
    if (outcome == STILL_WAITING)
        state->stage = waited_ns < WAIT_STUCK_NS ? WAIT_LASTS : WAIT_STUCK;
    search.began_ns = state->began_ns;
    search.now_ns = event.time_ns;
    __u32 holder = find_holder(&search);
    if (holder || by_waiter) /* the daemon may not have the slots' pages mapped in */
        state->behind = holder;
    if (state->stage == before)
        return 0;

    event.tid = facts->tid;
    event.slot = facts->slot;
    event.wait.state = *state;
    event.wait.outcome = outcome;
    event.wait.queue = facts->queue;
    event.wait.need = facts->need;
    event.wait.cell = facts->cell;
    if (settings.stacks && by_waiter)
        send_with_stack(&event, context);
    else
        send(&event, wake_if_behind());
    return 0;
}

SEC("usdt")
int on_wait_recheck(struct pt_regs *context)
{
    return report_wait(context, STILL_WAITING, true);
}

SEC("usdt")
int on_wait_end(struct pt_regs *context)
{
    return report_wait(context, (int)argument(context, 3), true);
}

SEC("usdt")
int on_wait_died(struct pt_regs *context)
{
    return report_wait(context, -EOWNERDEAD, false);
}

static __always_inline bool is_traced_daemon(struct wait_event *event)
{
    struct task_struct *task = bpf_get_current_task_btf();
    __u32 *daemon = bpf_task_storage_get(&daemons, task->group_leader, 0, 0);
    if (daemon)
        event->member.daemon = *daemon;
    return daemon && !stopped;
}

SEC("usdt")
int on_joining(struct pt_regs *context)
{
    struct wait_event event = {.kind = WAIT_EVENT_JOINING, .pid = (__u32)argument(context, 1)};
    event.time_ns = bpf_ktime_get_ns();
    /* Not lost if it does not fit: the process asks again. */
    if (is_traced_daemon(&event))
        bpf_ringbuf_output(&events, &event, sizeof(event), BPF_RB_FORCE_WAKEUP);
    return 0;
}

static __always_inline bool is_traced_pool(const char name[WAIT_NAME_SIZE])
{
    for (int i = 0; settings.pool[0] && i < WAIT_NAME_SIZE; i++) {
        if (name[i] != settings.pool[i])
            return false;
        if (!name[i])
            break;
    }
    return true;
}

SEC("usdt")
int on_member(struct pt_regs *context)
{
    struct wait_event event = {.kind = WAIT_EVENT_MEMBER};
    bpf_probe_read_user_str(event.member.pool, sizeof(event.member.pool),
                            (void *)argument(context, 0));
    if (!is_traced_daemon(&event) || !is_traced_pool(event.member.pool))
        return 0;
    event.pool_id = (__u64)argument(context, 1);
    event.pid = (__u32)argument(context, 3);
    bpf_probe_read_user(&event.member.facts, sizeof(event.member.facts),
                        (void *)argument(context, 4));
    __u32 *pid = find_or_add(&members, event.pool_id, (__u32)argument(context, 2));
    if (pid)
        *pid = event.pid;
    send(&event, BPF_RB_FORCE_WAKEUP);
    return 0;
}

static __always_inline bool begin_daemon_event(struct wait_event *event, struct pt_regs *context)
{
    return !settings.histogram &&
           begin_event(event, (__u64)argument(context, 1), (__u32)argument(context, 2));
}

SEC("usdt")
int on_reclaim(struct pt_regs *context)
{
    struct wait_event event = {.kind = WAIT_EVENT_RECLAIM, .slot = (__s32)argument(context, 3)};
    if (begin_daemon_event(&event, context))
        send(&event, wake_if_behind());
    return 0;
}

SEC("usdt")
int on_death(struct pt_regs *context)
{
    struct wait_event event = {.kind = WAIT_EVENT_DEATH, .tid = (__u32)argument(context, 3)};
    if (!begin_daemon_event(&event, context))
        return 0;
    bpf_probe_read_user_str(event.death.manner, sizeof(event.death.manner),
                            (void *)argument(context, 4));
    event.death.held = (__u32)argument(context, 5);
    send(&event, wake_if_behind());
    return 0;
}
