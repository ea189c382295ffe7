#include "shm/look.h"

#include <errno.h>

#include "shm/queue.h"
#include "shm/rescue.h"

/* A visit goes round again only if a slow return came between, and that one has read the line. */
#define VISIT_TRIES 8

static void stall_suspects(const struct sb_bag *bag, struct sb_suspects *suspects)
{
    for (uint32_t i = 0; i < suspects->count; i++)
        if (sb_cell_stall(bag, suspects->list[i].cell, suspects->list[i].signal))
            sb_count(&sb_header(bag)->counters.stalls);
    suspects->count = 0;
}

static void suspect(const struct sb_bag *bag, uint32_t cell, struct sb_suspects *suspects)
{
    if (suspects->count == sizeof(suspects->list) / sizeof(suspects->list[0]))
        return;
    for (uint32_t i = 0; i < suspects->count; i++)
        if (suspects->list[i].cell == cell)
            return;
    sb_cell_wake(bag, cell);
    uint32_t signal = atomic_load(&sb_cell_at(bag, cell)->signal);
    /* One that has answered already is listed too, with a signal that it cannot have again. */
    suspects->list[suspects->count].cell = cell;
    suspects->list[suspects->count++].signal =
        sb_signal_state(signal) == SB_WOKEN ? signal : UINT32_MAX;
}

static bool is_gatherer(const struct sb_seeker *seeker)
{
    return seeker->need > 1 && seeker->cell != SB_NONE;
}

static bool is_available(const struct sb_seeker *seeker, uint64_t word)
{
    return sb_word_state(word) == SB_FREE ? !is_gatherer(seeker)
                                          : sb_word_is(word, SB_OFFERED, seeker->cell);
}

static bool is_void_offer(const struct sb_seeker *seeker, uint32_t cell)
{
    const struct sb_bag *bag = seeker->bag;
    if (cell == seeker->cell)
        return false;
    return !sb_cell_is_responsive(bag, cell) ||
           (seeker->cell != SB_NONE && sb_cell_gathers(bag, cell) &&
            sb_cell_ticket(bag, seeker->cell) < sb_cell_ticket(bag, cell));
}

static bool needs_dispatch(const struct sb_seeker *seeker, uint64_t word)
{
    if (sb_word_state(word) == SB_OFFERED)
        return is_void_offer(seeker, sb_word_owner(word));
    if (sb_word_state(word) != SB_FREE)
        return false;
    if (seeker->need == 0 || is_gatherer(seeker))
        return true;
    struct sb_turn turn = sb_next_in_line(seeker->bag, seeker->cell);
    return turn.overdue && turn.cell != seeker->cell;
}

/* A newcomer that finds work to do for the sleepers may be making up for a lost wake-up. */
static void before_helping(struct sb_seeker *seeker)
{
    if (seeker->need && !seeker->has_looked)
        sb_count_missing_signal(seeker->bag, seeker->queue, seeker->cell);
    seeker->has_looked = true;
}

/* Restores the invariant for one slot, and gives its word. */
static uint64_t visit(struct sb_seeker *seeker, uint32_t index)
{
    const struct sb_bag *bag = seeker->bag;
    uint64_t word = atomic_load(sb_word_at(bag, index)); /* (W) */
    for (int tries = 0; tries < VISIT_TRIES; tries++) {
        bool missed = false;
        if (needs_dispatch(seeker, word)) {
            before_helping(seeker);
            missed = !sb_slot_dispatch(bag, index, word, seeker->cell);
            word = atomic_load(sb_word_at(bag, index));
        }
        if (!missed && (!sb_word_has_holder(word) || (word & SB_WANTED)))
            break;
        word = sb_slot_want(bag, index);
    }
    return word;
}

static int look_at_queue(struct sb_seeker *seeker, struct sb_suspects *suspects)
{
    const struct sb_bag *bag = seeker->bag;
    uint32_t backlog = sb_queue_backlog(bag, seeker->queue); /* (W) */
    if (!backlog)
        return -EAGAIN;
    struct sb_turn turn = sb_next_receiver(bag, seeker->queue, seeker->cell);
    bool is_anothers = backlog == 1 && turn.overdue && turn.cell != seeker->cell;
    if (seeker->need && !is_anothers)
        return 0;
    before_helping(seeker);
    if (!seeker->need)
        sb_cells_wake_receiver(bag, seeker->queue);
    if (is_anothers && suspects)
        suspect(bag, turn.cell, suspects);
    else if (is_anothers)
        sb_cell_wake(bag, turn.cell);
    return -EAGAIN;
}

int sb_look(struct sb_seeker *seeker, struct sb_suspects *suspects)
{
    const struct sb_bag *bag = seeker->bag;
    /* (W), with sb_bag_close() and the daemon's change of the limit, which then wake everyone. */
    if (atomic_load(&sb_header(bag)->closed))
        return -ESHUTDOWN;
    if (seeker->need > 1 && seeker->need > atomic_load(&sb_header(bag)->slot_limit))
        return -ERANGE;
    if (suspects)
        stall_suspects(bag, suspects);
    seeker->sum = 0;
    if (seeker->queue != SB_NONE)
        return look_at_queue(seeker, suspects);

    struct sb_seeker patrol = {.bag = bag, .cell = SB_NONE, .queue = SB_NONE};
    if (is_gatherer(seeker) && sb_exceeds_working(bag, seeker->need))
        seeker = &patrol;
    uint32_t found = 0;
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++) {
        uint64_t word = visit(seeker, index);
        seeker->sum += word & ~SB_REQUESTS;
        if (is_available(seeker, word)) {
            if (found++ == 0)
                seeker->from = index;
            if (found == seeker->need)
                return 0;
        } else if (suspects && sb_word_state(word) == SB_OFFERED &&
                   sb_cell_is_responsive(bag, sb_word_owner(word))) {
            suspect(bag, sb_word_owner(word), suspects);
        }
    }
    bool refuse = sb_policy(bag) & SB_POLICY_FAIL_FAST && atomic_load(&sb_header(bag)->failing);
    return refuse ? -EHOSTDOWN : -EAGAIN;
}

bool sb_claim_next(struct sb_seeker *seeker, struct sb_grant *grant)
{
    const struct sb_bag *bag = seeker->bag;
    if (seeker->queue != SB_NONE)
        return sb_queue_claim(bag, seeker->queue, seeker->member, grant);
    for (uint32_t count = sb_slot_count(bag); seeker->from < count;) {
        uint32_t index = seeker->from++;
        uint64_t word = atomic_load(sb_word_at(bag, index));
        if (is_available(seeker, word) && sb_slot_claim(bag, index, word, seeker->member, grant))
            return true;
        /* Or a runner could win every time: the look saw it free, and so left it unflagged. */
        if (seeker->cell != SB_NONE)
            sb_slot_want(bag, index);
    }
    return false;
}

void sb_patrol(const struct sb_bag *bag, struct sb_suspects *suspects)
{
    struct sb_seeker patrol = {.bag = bag, .cell = SB_NONE, .queue = SB_NONE};
    if (suspects)
        sb_count_missing_signal(bag, SB_NONE, SB_NONE);
    if (sb_look(&patrol, suspects) == -ESHUTDOWN)
        return;
    sb_cells_post_sentinels(bag, SB_NONE);
    for (patrol.queue = 0; patrol.queue < bag->queue_count; patrol.queue++) {
        if (suspects)
            sb_count_missing_signal(bag, patrol.queue, SB_NONE);
        look_at_queue(&patrol, suspects);
        sb_cells_post_sentinels(bag, patrol.queue);
    }
}

void sb_leave(struct sb_seeker *seeker, bool served)
{
    const struct sb_bag *bag = seeker->bag;
    uint32_t cell = seeker->cell;
    if (!served)
        sb_count_lost_wake_up(seeker);
    sb_cell_leave_line(bag, cell);
    seeker->cell = SB_NONE;
    /* With nobody behind, a surplus offer can stay: it is void, and the next look frees it. */
    if (!served || seeker->need > 1 || sb_cells_any(bag)) {
        struct sb_seeker patrol = {.bag = bag, .cell = SB_NONE, .queue = seeker->queue};
        sb_look(&patrol, NULL);
        sb_cells_post_sentinels(bag, seeker->queue);
    }
    sb_cell_give_up(bag, cell); /* last, as the sign that a patrol is still to come */
}

void sb_count_lost_wake_up(const struct sb_seeker *seeker)
{
    const struct sb_bag *bag = seeker->bag;
    uint32_t signal = atomic_load(&sb_cell_at(bag, seeker->cell)->signal);
    if (sb_cell_sleeps_on(bag, seeker->cell, signal))
        sb_count_missing_signal(bag, seeker->queue, SB_NONE);
    else
        sb_count_missing_call(bag, seeker->cell);
}
