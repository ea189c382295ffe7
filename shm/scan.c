#include "shm/scan.h"

#include <errno.h>

#include "common/cleanup.h"
#include "shm/deadline.h"
#include "shm/offer.h"
#include "shm/queue.h"
#include "shm/rescue.h"
#include "shm/seat.h"
#include "shm/stream.h"
#include "shm/users.h"
#include "shm/waker.h"

/* A visit is repeated only if a slow return came between, and that has read the wait list. */
#define VISIT_TRIES 8

static void stall_unanswered(const struct sb_bag *bag, struct sb_unanswered *unanswered)
{
    for (uint32_t i = 0; i < unanswered->count; i++) {
        uint32_t cell = unanswered->list[i].cell;
        if (atomic_load(&sb_cell_at(bag, cell)->signal) != unanswered->list[i].signal)
            continue;
        sb_count_missing_futex_wake(bag, cell);
        if (sb_cell_stall(bag, cell, unanswered->list[i].signal))
            sb_count(&sb_header(bag)->counters.stalls);
    }
    unanswered->count = 0;
}

/*
 * Many waiters may be gathering slots, and answering, for hours. So when the list is full, one that
 * has left a wake-up unanswered takes another's place.
 */
static void wake_and_list(const struct sb_bag *bag, uint32_t cell, struct sb_unanswered *unanswered)
{
    for (uint32_t i = 0; i < unanswered->count; i++)
        if (unanswered->list[i].cell == cell)
            return;
    bool is_full = unanswered->count == SB_MAX_UNANSWERED;
    if (sb_cell_wake(bag, cell) != SB_WOKEN && is_full)
        return;
    uint32_t signal = atomic_load(&sb_cell_at(bag, cell)->signal);
    uint32_t at = is_full ? SB_MAX_UNANSWERED - 1 : unanswered->count++;
    /* One that has answered already is listed too, with a signal that it cannot have again. */
    unanswered->list[at].cell = cell;
    unanswered->list[at].signal = sb_signal_state(signal) == SB_WOKEN ? signal : UINT32_MAX;
}

static bool is_multi_slot(const struct sb_scanner *scanner)
{
    return scanner->need > 1 && scanner->cell != SB_NONE;
}

static bool is_available(const struct sb_scanner *scanner, uint64_t word)
{
    return sb_word_state(word) == SB_FREE ? !is_multi_slot(scanner)
                                          : sb_word_is(word, SB_OFFERED, scanner->cell);
}

static bool is_void_offer(const struct sb_scanner *scanner, uint32_t cell)
{
    const struct sb_bag *bag = scanner->bag;
    if (cell == scanner->cell)
        return false;
    return !sb_cell_is_responsive(bag, cell) ||
           (scanner->cell != SB_NONE && sb_cell_is_multi_slot(bag, cell) &&
            sb_cell_ticket(bag, scanner->cell) < sb_cell_ticket(bag, cell));
}

static bool needs_dispatch(const struct sb_scanner *scanner, uint64_t word)
{
    if (sb_word_state(word) == SB_OFFERED)
        return is_void_offer(scanner, sb_word_owner(word));
    if (sb_word_state(word) != SB_FREE)
        return false;
    if (scanner->need == 0 || is_multi_slot(scanner))
        return true;
    struct sb_waiter first = sb_next_borrower(scanner->bag, scanner->cell);
    return first.overdue && first.cell != scanner->cell;
}

/* A newcomer that finds work to do for the sleepers may be making up for a lost wake-up. */
static void before_helping(struct sb_scanner *scanner)
{
    if (scanner->need && !scanner->has_scanned)
        sb_count_missing_signal(scanner->bag, scanner->queue, scanner->cell);
    scanner->has_scanned = true;
}

/* Restores the invariant for one slot, and gives its word. Without `revoking`, not if biased. */
static uint64_t visit(struct sb_scanner *scanner, uint32_t index, bool revoking)
{
    const struct sb_bag *bag = scanner->bag;
    uint64_t word = atomic_load(sb_word_at(bag, index)); /* (W) */
    for (int tries = 0; tries < VISIT_TRIES; tries++) {
        bool missed = false;
        if (revoking && sb_word_state(word) == SB_BIASED) {
            word = sb_slot_unbias(bag, index);
            continue;
        }
        if (needs_dispatch(scanner, word)) {
            before_helping(scanner);
            missed = !sb_slot_dispatch(bag, index, word, scanner->cell);
            word = atomic_load(sb_word_at(bag, index));
        }
        if (!missed && (!sb_word_has_holder(word) || (word & SB_WANTED)))
            break;
        word = sb_slot_want(bag, index);
    }
    return word;
}

static int scan_for_end(const struct sb_scanner *scanner)
{
    if (!sb_stream_has_ended(scanner->bag, scanner->queue, scanner->member, scanner->thread))
        return -EAGAIN;
    if (!scanner->need)
        sb_cells_wake_receiver(scanner->bag, scanner->queue);
    return -EPIPE;
}

static int scan_queue(struct sb_scanner *scanner, struct sb_unanswered *unanswered)
{
    const struct sb_bag *bag = scanner->bag;
    uint32_t backlog = sb_queue_backlog(bag, scanner->queue); /* (W) */
    if (!backlog)
        return scan_for_end(scanner);
    struct sb_waiter first = sb_next_receiver(bag, scanner->queue, scanner->cell);
    bool is_anothers = backlog == 1 && first.overdue && first.cell != scanner->cell;
    if (scanner->need && !is_anothers)
        return 0;
    before_helping(scanner);
    if (!scanner->need)
        sb_cells_wake_receiver(bag, scanner->queue);
    if (is_anothers && unanswered)
        wake_and_list(bag, first.cell, unanswered);
    else if (is_anothers)
        sb_cell_wake(bag, first.cell);
    return -EAGAIN;
}

/* 0 if enough can be claimed, else -EAGAIN; or -EBUSY if it passed over biased slots. */
static int scan_slots(struct sb_scanner *scanner, struct sb_unanswered *unanswered, bool revoking)
{
    const struct sb_bag *bag = scanner->bag;
    uint32_t found = 0;
    bool passed_over = false;
    scanner->sum = 0;
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++) {
        uint64_t word = visit(scanner, index, revoking);
        scanner->sum += word & ~SB_SLOW_BITS;
        passed_over |= !revoking && sb_word_state(word) == SB_BIASED;
        if (is_available(scanner, word)) {
            if (found++ == 0)
                scanner->from = index;
            if (found == scanner->need)
                return 0;
        } else if (unanswered && sb_word_state(word) == SB_OFFERED &&
                   sb_cell_is_responsive(bag, sb_word_owner(word))) {
            wake_and_list(bag, sb_word_owner(word), unanswered);
        }
    }
    return passed_over ? -EBUSY : -EAGAIN;
}

static struct sb_pick_view pick_of(const struct sb_scanner *scanner)
{
    return scanner->cell == SB_NONE ? sb_pick_view(scanner->pick)
                                    : sb_cell_pick(scanner->bag, scanner->cell);
}

static uint32_t place_of(const struct sb_scanner *scanner)
{
    return scanner->cell == SB_NONE ? SB_NEWCOMER : scanner->cell;
}

static bool can_never_be_met(struct sb_scanner *scanner)
{
    uint32_t cap = sb_max_per_user(scanner->bag);
    struct sb_pick_view pick = pick_of(scanner);
    uint32_t most = pick.count ? sb_pick_most(scanner->bag, pick) : UINT32_MAX;
    if (cap && scanner->need > cap)
        scanner->refusal = (struct sb_refusal){SB_OVER_CAP, cap};
    else if (scanner->need > most)
        scanner->refusal = (struct sb_refusal){SB_TOO_FEW_VALUES, most};
    else
        return false;
    return true;
}

/*
 * With nobody in line and no reason to prefer a slot, a plan would give a newcomer the first free
 * one that it accepts. This finds that from `scanner->from` on, without reading the whole pool.
 */
static bool choose_without_plan(struct sb_scanner *scanner, struct sb_planned_slot *chosen)
{
    const struct sb_bag *bag = scanner->bag;
    if (scanner->cell != SB_NONE || scanner->need != 1 || sb_cells_any(bag) ||
        sb_rules(bag) & SB_RULES_FIFO || atomic_load(&sb_sharing(bag)->has_shares))
        return false;
    struct sb_pick_view pick = sb_pick_view(scanner->pick);
    for (uint32_t count = sb_slot_count(bag); scanner->from < count; scanner->from++) {
        uint64_t word = atomic_load(sb_word_at(bag, scanner->from));
        uint64_t key = sb_slot_key(bag, scanner->from);
        if (sb_word_state(word) == SB_FREE && sb_pick_accepts(pick, key)) {
            *chosen = (struct sb_planned_slot){.word = word, .key = key, .cell = SB_NEWCOMER};
            /* Only a plan sets the bit that keeps the fast paths from such a pool's slots. */
            return word & SB_WANTED || !sb_has_planned_rules(bag);
        }
    }
    return false;
}

static bool replan_for(const struct sb_scanner *scanner, struct sb_plan *plan)
{
    struct sb_newcomer newcomer = {scanner->member, scanner->need, scanner->pick};
    sb_plan_begin(plan, scanner->bag, SB_PLAN_TO_ACT);
    plan->self = scanner->cell;
    plan->newcomer = scanner->need && scanner->cell == SB_NONE ? &newcomer : NULL;
    sb_apply_plan(plan);
    plan->newcomer = NULL;
    return scanner->need && sb_plan_serves(plan, place_of(scanner));
}

static int scan_planned(struct sb_scanner *scanner, struct sb_unanswered *unanswered)
{
    uint32_t cap = sb_max_per_user(scanner->bag);
    scanner->from = 0;
    if (choose_without_plan(scanner, &(struct sb_planned_slot){0}) &&
        (!cap || sb_user_holds(scanner->bag, scanner->member) < cap))
        return 0;
    scanner->from = SB_NONE; /* so that the claim makes a plan too */
    __attribute__((cleanup(sb_plan_end))) struct sb_plan plan;
    bool is_served = replan_for(scanner, &plan);
    for (uint32_t index = 0; index < plan.count; index++) {
        const struct sb_planned_slot *slot = &plan.slots[index];
        scanner->sum += slot->word & ~SB_SLOW_BITS;
        if (unanswered && slot->is_served && slot->cell < SB_MAX_WAITERS &&
            slot->cell != scanner->cell)
            wake_and_list(plan.bag, slot->cell, unanswered);
    }
    for (uint32_t row = 0; unanswered && row < SB_LENGTH(plan.unserved); row++) {
        for (uint64_t bits = plan.unserved[row]; bits; bits &= bits - 1) {
            uint32_t cell = row * 64 + (uint32_t)__builtin_ctzll(bits);
            if (cell != scanner->cell)
                wake_and_list(plan.bag, cell, unanswered);
        }
    }
    return is_served ? 0 : scanner->need && can_never_be_met(scanner) ? -ERANGE : -EAGAIN;
}

static int scan_unplanned(struct sb_scanner *scanner, struct sb_unanswered *unanswered)
{
    const struct sb_bag *bag = scanner->bag;
    struct sb_scanner for_others = {.bag = bag, .cell = SB_NONE, .queue = SB_NONE};
    if (is_multi_slot(scanner) && sb_exceeds_working(bag, scanner->need))
        scanner = &for_others;
    int rc = scan_slots(scanner, unanswered, false);
    if (rc != -EBUSY)
        return rc;
    sb_seats_revoke_all(bag);
    return scan_slots(scanner, unanswered, true);
}

int sb_scan(struct sb_scanner *scanner, struct sb_unanswered *unanswered)
{
    const struct sb_bag *bag = scanner->bag;
    /* (W), with sb_bag_close() and the daemon's change of the limit, which then wake everyone. */
    if (atomic_load(&sb_header(bag)->closed))
        return -ESHUTDOWN;
    if (scanner->need > 1 && scanner->need > atomic_load(&sb_header(bag)->slot_limit))
        return -ERANGE;
    if (unanswered)
        stall_unanswered(bag, unanswered);
    if (unanswered && scanner->queue == SB_NONE)
        sb_cells_wake_watcher(bag, scanner->cell);
    scanner->sum = 0;
    if (scanner->queue != SB_NONE)
        return scan_queue(scanner, unanswered);

    if (scanner->cell != SB_NONE && atomic_load(&sb_cell_at(bag, scanner->cell)->is_claiming))
        atomic_store(&sb_cell_at(bag, scanner->cell)->is_claiming, false); /* (W) */
    /* (W), with sb_deadline_set(), which then wakes everyone. */
    if (scanner->need && sb_deadline_has_passed(bag, SB_STOP_LENDING))
        return sb_rules(bag) & SB_RULES_FAIL_FAST ? -EHOSTDOWN : -EAGAIN;
    scanner->is_planned = scanner->pick || sb_is_planned(bag);
    int rc = scanner->is_planned ? scan_planned(scanner, unanswered)
                                 : scan_unplanned(scanner, unanswered);
    if (rc != -EAGAIN)
        return rc;
    bool refuse = sb_rules(bag) & SB_RULES_FAIL_FAST && atomic_load(&sb_header(bag)->failing);
    return refuse ? -EHOSTDOWN : -EAGAIN;
}

bool sb_claim_next(struct sb_scanner *scanner, struct sb_grant *grant)
{
    const struct sb_bag *bag = scanner->bag;
    if (scanner->queue != SB_NONE)
        return sb_queue_claim(bag, scanner->queue, scanner->member, grant);
    for (uint32_t count = sb_slot_count(bag); scanner->from < count;) {
        uint32_t index = scanner->from++;
        uint64_t word = atomic_load(sb_word_at(bag, index));
        if (is_available(scanner, word) && sb_slot_claim(bag, index, word, scanner->member, grant))
            return true;
        /* Else a running thread could always win: the scan saw it free, and did not set WANTED. */
        if (scanner->cell != SB_NONE)
            sb_slot_want(bag, index);
    }
    return false;
}

/*
 * The tempting way to keep max_per_user is to count and then claim, but two borrowers of one user
 * could both count too few. So a borrower claims and then counts. Both steps are sequentially
 * consistent, so of any leases that overlap, the one that was claimed last counted all the others.
 */
bool sb_claim_planned(struct sb_scanner *scanner, struct sb_grant grants[], uint32_t *claimed)
{
    const struct sb_bag *bag = scanner->bag;
    __attribute__((cleanup(sb_plan_end))) struct sb_plan plan;
    sb_plan_begin(&plan, bag, SB_PLAN_TO_ACT);
    *claimed = 0;
    struct sb_planned_slot chosen;
    bool has_chosen = choose_without_plan(scanner, &chosen);
    if (!has_chosen && !replan_for(scanner, &plan))
        return false;
    uint32_t first = has_chosen ? scanner->from : 0;
    uint32_t end = has_chosen ? first + 1 : plan.count;
    uint32_t cap = sb_max_per_user(bag);
    struct sb_waker waker = sb_waker_begin(bag);
    if (scanner->cell != SB_NONE)
        atomic_store(&sb_cell_at(bag, scanner->cell)->is_claiming, true); /* until its next scan */
    else if (cap && sb_cells_any(bag))
        sb_waker_announce(bag, &waker);
    bool keeps = true;
    for (uint32_t index = first; keeps && index < end && *claimed < scanner->need; index++) {
        const struct sb_planned_slot *slot = has_chosen ? &chosen : &plan.slots[index];
        if (slot->cell != place_of(scanner))
            continue;
        keeps = sb_slot_claim(bag, index, slot->word, scanner->member, &grants[*claimed]);
        *claimed += keeps;
        scanner->from = index + 1;
        /* The daemon may have parked it, changed its value and left the same word. */
        keeps = keeps && sb_slot_key(bag, index) == slot->key;
    }
    keeps =
        keeps && *claimed == scanner->need && (!cap || sb_user_holds(bag, scanner->member) <= cap);
    /* Another of its user's may be gathering slots that the cap now keeps from it. */
    if (cap && scanner->cell == SB_NONE && sb_cells_any(bag))
        sb_replan(bag);
    sb_waker_end(bag, waker);
    return keeps;
}

void sb_scan_for_waiters(const struct sb_bag *bag, struct sb_unanswered *unanswered)
{
    struct sb_scanner for_others = {.bag = bag, .cell = SB_NONE, .queue = SB_NONE};
    if (unanswered)
        sb_count_missing_signal(bag, SB_NONE, SB_NONE);
    if (sb_scan(&for_others, unanswered) == -ESHUTDOWN)
        return;
    sb_cells_refill_front(bag, SB_NONE);
    while ((for_others.queue = sb_next_line(bag, for_others.queue)) < SB_LINES) {
        if (unanswered)
            sb_count_missing_signal(bag, for_others.queue, SB_NONE);
        scan_queue(&for_others, unanswered);
        sb_cells_refill_front(bag, for_others.queue);
    }
}

void sb_leave(struct sb_scanner *scanner, bool served)
{
    const struct sb_bag *bag = scanner->bag;
    uint32_t cell = scanner->cell;
    if (!served)
        sb_count_lost_wake_up(scanner);
    sb_cell_leave_list(bag, cell);
    scanner->cell = SB_NONE;
    /* With nobody behind, a surplus offer can stay: it is void, and the next scan frees it. */
    if (!served || scanner->need > 1 || sb_cells_any(bag)) {
        struct sb_scanner for_others = {.bag = bag, .cell = SB_NONE, .queue = scanner->queue};
        sb_scan(&for_others, NULL);
        sb_cells_refill_front(bag, scanner->queue);
    }
    sb_cell_free(bag, cell); /* last: the cell is the sign that a scan is to come */
}

void sb_count_lost_wake_up(const struct sb_scanner *scanner)
{
    const struct sb_bag *bag = scanner->bag;
    uint32_t signal = atomic_load(&sb_cell_at(bag, scanner->cell)->signal);
    if (sb_cell_sleeps_on(bag, scanner->cell, signal))
        sb_count_missing_signal(bag, scanner->queue, SB_NONE);
    else
        sb_count_missing_futex_wake(bag, scanner->cell);
}
