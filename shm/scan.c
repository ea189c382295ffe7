#include "shm/scan.h"

#include <errno.h>

#include "shm/queue.h"
#include "shm/rescue.h"
#include "shm/seat.h"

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

static void wake_and_list(const struct sb_bag *bag, uint32_t cell, struct sb_unanswered *unanswered)
{
    if (unanswered->count == SB_MAX_UNANSWERED)
        return;
    for (uint32_t i = 0; i < unanswered->count; i++)
        if (unanswered->list[i].cell == cell)
            return;
    sb_cell_wake(bag, cell);
    uint32_t signal = atomic_load(&sb_cell_at(bag, cell)->signal);
    /* One that has answered already is listed too, with a signal that it cannot have again. */
    unanswered->list[unanswered->count].cell = cell;
    unanswered->list[unanswered->count++].signal =
        sb_signal_state(signal) == SB_WOKEN ? signal : UINT32_MAX;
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

static int scan_queue(struct sb_scanner *scanner, struct sb_unanswered *unanswered)
{
    const struct sb_bag *bag = scanner->bag;
    uint32_t backlog = sb_queue_backlog(bag, scanner->queue); /* (W) */
    if (!backlog)
        return -EAGAIN;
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

    struct sb_scanner for_others = {.bag = bag, .cell = SB_NONE, .queue = SB_NONE};
    if (is_multi_slot(scanner) && sb_exceeds_working(bag, scanner->need))
        scanner = &for_others;
    int rc = scan_slots(scanner, unanswered, false);
    if (rc == -EBUSY) {
        sb_seats_revoke_all(bag);
        rc = scan_slots(scanner, unanswered, true);
    }
    if (rc == 0)
        return 0;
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

void sb_scan_for_waiters(const struct sb_bag *bag, struct sb_unanswered *unanswered)
{
    struct sb_scanner for_others = {.bag = bag, .cell = SB_NONE, .queue = SB_NONE};
    if (unanswered)
        sb_count_missing_signal(bag, SB_NONE, SB_NONE);
    if (sb_scan(&for_others, unanswered) == -ESHUTDOWN)
        return;
    sb_cells_refill_front(bag, SB_NONE);
    for (for_others.queue = 0; for_others.queue < bag->queue_count; for_others.queue++) {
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
