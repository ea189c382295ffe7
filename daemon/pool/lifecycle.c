#include "daemon/pool/lifecycle.h"

#include <signal.h>
#include <string.h>
#include <sys/param.h>

#include "common/cleanup.h"
#include "daemon/kind/kind.h"
#include "daemon/os/array.h"
#include "daemon/os/log.h"
#include "daemon/pool/job.h"
#include "daemon/pool/observer.h"
#include "daemon/pool/rules.h"
#include "daemon/pool/sharing.h"
#include "shm/bag_ops.h"
#include "shm/cell.h"
#include "shm/deadline.h"
#include "shm/slot.h"

#define FIRST_USE_NS SB_SECOND           /* a slot found broken this soon was never sound */
#define LEAST_HUNG_CHECK_NS SB_SECOND    /* beyond twice what the last one took */
#define UNMET_DEMAND_NS (10 * SB_SECOND) /* for how long a refused borrower is expected back */

#define LIFECYCLE_OF(context) CONTAINER_OF(context, struct lifecycle, kind)

static const struct sb_bag *bag_of(const struct lifecycle *lifecycle)
{
    return kind_bag(&lifecycle->kind);
}

static struct sb_word word_of(const struct lifecycle *lifecycle, uint32_t index)
{
    return bag_of(lifecycle) ? sb_read_word(bag_of(lifecycle), index) : sb_word_decode(0);
}

/* A trial's failure is told to its client, and must not replace the pool's own. */
static void claim_cause(struct lifecycle *lifecycle, uint32_t index)
{
    lifecycle->cause_is_unclaimed = false;
    if (!slot_is_on_trial(&lifecycle->policy, index))
        return;
    lifecycle->trials.failure = lifecycle->cause;
    if (lifecycle->policy.failures)
        lifecycle->cause = lifecycle->earlier_cause;
}

/* A given token is the same thing on every host, so a command could harm another host's holder. */
static bool must_leave_alone(const struct lifecycle *lifecycle, uint32_t index)
{
    enum stage stage = lifecycle->policy.slots[index].stage;
    return stage >= STAGE_MAKING && stage != STAGE_DESTROYING && lifecycle->policy.rules.is_fixed &&
           bag_of(lifecycle) &&
           (lifecycle->marks[index].lacks_claim ||
            sb_deadline_has_passed(bag_of(lifecycle), SB_DAEMON_ENDS_LEASES));
}

/* What the policy calls. */

static enum slot_op_result start(void *context, uint32_t index, enum stage stage)
{
    struct lifecycle *lifecycle = context;
    if (must_leave_alone(lifecycle, index))
        return SLOT_OP_FAILED;
    lifecycle->marks[index].op_started_ns = sb_now_ns();
    if (stage == STAGE_MAKING) {
        /* To take in a given slot from another host does not undo its holder's death there. */
        if (!lifecycle->policy.rules.is_fixed || !sb_is_in_cluster(bag_of(lifecycle)) ||
            word_of(lifecycle, index).end != SB_END_HOLDER_DIED)
            sb_slot_mark_fresh(bag_of(lifecycle), index);
        atomic_store(&sb_slot_at(bag_of(lifecycle), index)->uses, 0);
        lifecycle->marks[index].made_generation = word_of(lifecycle, index).generation;
    }
    enum slot_op op = lifecycle->kind.resources[index].op = (enum slot_op)stage;
    bool revoked = lifecycle->policy.slots[index].destroy_reason == DESTROY_ABANDONED;
    lifecycle->kind.resources[index].login = slot_is_on_trial(&lifecycle->policy, index)
                                                 ? TAILQ_FIRST(&lifecycle->trials.line)->settings
                                                 : NULL;
    enum slot_op_result result = lifecycle->ops->start(&lifecycle->kind, index, op, revoked);
    if (result == SLOT_OP_FAILED)
        claim_cause(lifecycle, index);
    return result;
}

static void unpark(void *context, uint32_t index)
{
    struct lifecycle *lifecycle = context;
    lifecycle->marks[index].unparked_generation = word_of(lifecycle, index).generation;
    lifecycle->policy.slots[index].age.id = lifecycle->marks[index].unparked_generation;
    sb_slot_unpark(bag_of(lifecycle), index);
}

static bool park(void *context, uint32_t index, bool recall)
{
    const struct sb_bag *bag = bag_of(context);
    return !bag || (recall ? sb_slot_recall(bag, index) : sb_slot_park(bag, index));
}

/* NULL if the lease that the policy saw has ended since. */
static struct member *holder_of(const struct lifecycle *lifecycle, uint32_t index,
                                struct sb_word word)
{
    bool same = word.has_holder && word.generation == lifecycle->policy.slots[index].age.id;
    return same ? member_at(lifecycle->members, word.owner) : NULL;
}

static void report_leak(void *context, uint32_t index, int64_t held_ns)
{
    struct member *holder = holder_of(context, index, word_of(context, index));
    if (holder)
        pool_observer.lease_is_overlong(holder, index, held_ns, OVERLONG_REPORTED);
}

/* Nobody else may get what a living holder can still use: so destroy that, or the holder. */
static bool abandon(void *context, uint32_t index, int64_t held_ns)
{
    struct lifecycle *lifecycle = context;
    struct sb_word word = word_of(lifecycle, index);
    struct member *holder = holder_of(lifecycle, index, word);
    if (!holder)
        return false;
    if (!lifecycle->policy.rules.can_revoke) {
        bool killed = member_is_job(holder)
                          ? job_kill(holder)
                          : process_signal(holder->process.process, holder->entry.uid, SIGKILL);
        pool_observer.lease_is_overlong(holder, index, held_ns,
                                        killed ? OVERLONG_HOLDER_KILLED : OVERLONG_KILL_FAILED);
        return false;
    }
    if (!sb_slot_release_to_daemon(bag_of(lifecycle), index, word.lease, 0, SB_END_DISCARDED))
        return false;
    pool_observer.lease_is_overlong(holder, index, held_ns, OVERLONG_REVOKED);
    return true;
}

/* What the kind calls. */

static enum slot_op_result explain(struct kind_context *context, const struct sb_error *cause)
{
    struct lifecycle *lifecycle = LIFECYCLE_OF(context);
    if (!lifecycle->cause_is_logged || strcmp(lifecycle->cause.text, cause->text) != 0)
        log_line("pool %s: %s", context->name, cause->text);
    lifecycle->earlier_cause = lifecycle->cause;
    lifecycle->cause = *cause;
    lifecycle->cause_is_logged = lifecycle->cause_is_unclaimed = true;
    timer_start(lifecycle->timer, 0);
    return SLOT_OP_FAILED;
}

static void op_ended(struct kind_context *context, uint32_t index, bool succeeded)
{
    struct lifecycle *lifecycle = LIFECYCLE_OF(context);
    context->resources[index].op_data = NULL;
    lifecycle->marks[index].is_stuck = false;
    if (succeeded && lifecycle->policy.slots[index].stage == STAGE_CHECKING)
        lifecycle->last_check_ns = sb_now_ns() - lifecycle->marks[index].op_started_ns;
    if (!succeeded)
        claim_cause(lifecycle, index);
    policy_op_ended(&lifecycle->policy, index, succeeded, sb_now_ns());
    timer_start(lifecycle->timer, 0);
}

static bool is_vacant(const struct kind_context *context, uint32_t index)
{
    return lifecycle_is_vacant(LIFECYCLE_OF(context), index);
}

static bool has_member(const struct kind_context *context, uint32_t member, uint32_t incarnation)
{
    const struct members *all = LIFECYCLE_OF(context)->members;
    return member == SB_NONE ? all->count > 0 : member_find(all, member, incarnation) != NULL;
}

static int copy_socket(const struct kind_context *context, uint64_t inode)
{
    for (struct member *member = member_next(LIFECYCLE_OF(context)->members, 0); member;
         member = member_next(member->all, member->index + 1)) {
        int copy = process_copy_socket(member->process.process, inode);
        if (copy >= 0)
            return copy;
    }
    return -1;
}

/* Why a slot that was circulating is now parked. */
static enum sb_lease_end return_reason(struct lifecycle *lifecycle, uint32_t index,
                                       struct sb_word word, int64_t now)
{
    const struct slot_state *slot = &lifecycle->policy.slots[index];
    if (word.generation == lifecycle->marks[index].unparked_generation)
        return SB_END_UNUSED;
    if (word.end != SB_END_UNFIT)
        return word.end;
    if (slot->must_destroy || word.generation != lifecycle->marks[index].made_generation + 1 ||
        now - slot->made_ns >= FIRST_USE_NS)
        return SB_END_DISCARDED;
    explain(&lifecycle->kind, &(struct sb_error){"the server closes new connections, or writes to "
                                                 "them unasked; is a handshake missing?"});
    lifecycle->cause_is_unclaimed = false;
    return SB_END_FAILED_ON_FIRST_USE;
}

/* Tells the policy what the words say. Gives how many slots are free. */
static uint32_t observe(struct lifecycle *lifecycle, int64_t now)
{
    uint32_t free_slots = 0;
    for (uint32_t index = 0; index < lifecycle->policy.count; index++) {
        struct slot_state *slot = &lifecycle->policy.slots[index];
        slot->is_slow =
            slot->stage >= STAGE_MAKING && now - lifecycle->marks[index].op_started_ns >
                                               LEAST_HUNG_CHECK_NS + 2 * lifecycle->last_check_ns;
        if (slot->stage != STAGE_CIRCULATING && slot->stage != STAGE_STANDBY)
            continue;
        struct sb_word word = word_of(lifecycle, index);
        if (!word.is_out && lifecycle->ops->is_broken && now - slot->checked_ns >= FIRST_USE_NS)
            slot->must_destroy |= lifecycle->ops->is_broken(&lifecycle->kind, index);
        if (slot->stage == STAGE_STANDBY)
            continue;
        if (word.state == SB_PARKED) {
            policy_lease_ended(&lifecycle->policy, index,
                               return_reason(lifecycle, index, word, now), now);
            continue;
        }
        policy_observe(&lifecycle->policy, index, word.is_out, word.generation, now);
        free_slots += !word.is_out;
    }
    return free_slots;
}

static uint32_t demand_of(struct lifecycle *lifecycle, uint32_t free_slots, int64_t now)
{
    const struct sb_bag *bag = bag_of(lifecycle);
    uint32_t unmet_demand = sb_min(atomic_exchange(&sb_header(bag)->unmet_demand, 0), SB_MAX_SLOTS);
    if (unmet_demand) {
        lifecycle->unmet_demand = unmet_demand;
        lifecycle->policy.has_pollers = true;
        lifecycle->unmet_until_ns = now + UNMET_DEMAND_NS;
    }
    if (now >= lifecycle->unmet_until_ns || free_slots >= lifecycle->unmet_demand)
        lifecycle->unmet_demand = 0;
    uint32_t waiting = sharing_demand(bag, &lifecycle->policy, lifecycle->unmet_demand);
    return waiting > lifecycle->unmet_demand ? waiting : lifecycle->unmet_demand;
}

/* How many of the slots in service cannot be lent for now. */
struct shortage {
    uint32_t working; /* all the others */
    uint32_t missing;
    bool any_stuck;
};

static struct shortage find_shortage(struct lifecycle *lifecycle)
{
    struct shortage shortage = {0};
    for (uint32_t index = 0; index < lifecycle->policy.count; index++) {
        const struct slot_state *slot = &lifecycle->policy.slots[index];
        struct slot_marks *marks = &lifecycle->marks[index];
        marks->is_stuck |= lifecycle->cause_is_unclaimed && slot->stage == STAGE_DESTROYING;
        shortage.any_stuck |= marks->is_stuck;
        bool hangs = slot->stage == STAGE_CHECKING && slot->is_slow;
        bool fails = marks->is_stuck || hangs || policy_slot_is_failing(&lifecycle->policy, index);
        shortage.missing += slot->in_service && fails;
        shortage.working += slot->in_service && !fails;
        sharing_mark_slot(bag_of(lifecycle), index, slot->in_service && !fails);
    }
    lifecycle->cause_is_unclaimed = false;
    return shortage;
}

static void publish(struct lifecycle *lifecycle, uint32_t demand, bool was_failing)
{
    const struct sb_bag *bag = bag_of(lifecycle);
    /* (W) with ask_for_more(): a waiter who came since the line was read is found by one more run.
     */
    bool on_demand = policy_can_supply(&lifecycle->policy) || lifecycle->lacks_claims;
    if (!atomic_exchange(&sb_header(bag)->on_demand, on_demand) && on_demand)
        timer_start(lifecycle->timer, 0);
    bool failing = policy_is_failing(&lifecycle->policy);
    struct shortage shortage = find_shortage(lifecycle);
    bool matters = failing || shortage.any_stuck ||
                   (shortage.missing && MAX(demand, sb_cells_demand(bag)) > shortage.working);
    sb_bag_set_problem(bag, matters ? lifecycle->cause.text : lifecycle->drains.text, failing);
    bool is_short = shortage.missing || *lifecycle->drains.text;
    /* A borrow of one slot holds up nobody, so the limit need never be 0. */
    sb_bag_set_working_limit(bag, !is_short ? 0 : shortage.working ? shortage.working : 1);
    atomic_store(&sb_header(bag)->nothing_works,
                 (failing || *lifecycle->drains.text) && !shortage.working);
    if (failing) {
        lifecycle->made_when_failing = lifecycle->policy.made;
    } else if (was_failing && lifecycle->policy.made != lifecycle->made_when_failing) {
        log_line("pool %s: making slots works again", lifecycle->kind.name);
        lifecycle->cause_is_logged = false;
    }
}

void lifecycle_run(struct lifecycle *lifecycle)
{
    timer_stop(lifecycle->timer);
    const struct sb_bag *bag = segment_bag(lifecycle->kind.segment);
    int64_t now = sb_now_ns();
    for (uint32_t index = 0; index < lifecycle->policy.count; index++)
        if (must_leave_alone(lifecycle, index))
            lifecycle->ops->interrupt(&lifecycle->kind, index);
    bool was_failing = atomic_load(&sb_header(bag)->failing);
    uint32_t demand = demand_of(lifecycle, observe(lifecycle, now), now);
    timer_start(lifecycle->timer, policy_run(&lifecycle->policy, demand, now) - now);
    if (policy_free_count(&lifecycle->policy) >= lifecycle->unmet_demand)
        lifecycle->unmet_demand = 0;
    publish(lifecycle, demand, was_failing);
    login_trials_poll(&lifecycle->trials);
}

bool lifecycle_is_vacant(const struct lifecycle *lifecycle, uint32_t index)
{
    return index >= lifecycle->policy.count || lifecycle->policy.slots[index].stage == STAGE_UNMADE;
}

bool lifecycle_is_made(const struct lifecycle *lifecycle, uint32_t index)
{
    return !lifecycle_is_vacant(lifecycle, index) &&
           lifecycle->policy.slots[index].stage != STAGE_MAKING &&
           lifecycle->policy.slots[index].stage != STAGE_DESTROYING;
}

uint32_t lifecycle_count_failed(const struct lifecycle *lifecycle)
{
    uint32_t count = 0;
    for (uint32_t index = 0; index < lifecycle->policy.count; index++)
        count += lifecycle->policy.slots[index].in_service && lifecycle->policy.slots[index].failed;
    return count;
}

int lifecycle_connection(const struct lifecycle *lifecycle, uint32_t index)
{
    const struct slot_state *slot = &lifecycle->policy.slots[index];
    bool is_usable = slot->stage == STAGE_CIRCULATING && !slot->must_destroy;
    return is_usable ? lifecycle->kind.resources[index].connection : -1;
}

static void adopt(struct lifecycle *lifecycle, uint32_t index)
{
    struct slot_state *slot = &lifecycle->policy.slots[index];
    struct sb_word word = word_of(lifecycle, index);
    int64_t age_ns = 0;
    lifecycle->kind.resources[index].connection = -1;
    enum adoption found = lifecycle->ops->adopt(&lifecycle->kind, index, word, &age_ns);
    if (found == ADOPTED_BUSY)
        slot->stage = STAGE_CHECKING; /* which will fail */
    if (found != ADOPTED_SOUND && found != ADOPTED_BROKEN)
        return;
    policy_adopt(&lifecycle->policy, index, age_ns, sb_now_ns());
    lifecycle->marks[index].unparked_generation =
        UINT64_MAX; /* so a parked one counts as returned */
    slot->needs_check = word.state == SB_PARKED;
    slot->must_destroy = found == ADOPTED_BROKEN;
}

/* Compares with the segment too, since a daemon may have been killed as it made the change. */
static bool begins_cleaning(const struct lifecycle *lifecycle, const struct rules *rules)
{
    uint32_t unpublished = rules->flags & ~sb_rules(bag_of(lifecycle));
    bool lacked_reset = lifecycle->policy.count && !lifecycle->policy.rules.can_reset;
    return unpublished & SB_RULES_WIPE ||
           (rules->policy.can_reset && (lacked_reset || unpublished & SB_RULES_TO_DAEMON));
}

/* Recalls held slots too, since a holder may have read the old settings on its way to returning. */
static void recall_for_cleaning(struct lifecycle *lifecycle)
{
    const struct policy_rules *rules = &lifecycle->policy.rules;
    for (uint32_t index = 0; index < lifecycle->policy.count; index++) {
        struct slot_state *slot = &lifecycle->policy.slots[index];
        if (slot->stage == STAGE_UNMADE)
            continue;
        struct slot_marks *marks = &lifecycle->marks[index];
        bool was_idle = sb_slot_recall(bag_of(lifecycle), index);
        uint64_t generation = word_of(lifecycle, index).generation;
        slot->needs_cleaning = generation != (rules->is_fixed ? 0 : marks->made_generation);
        if (was_idle)
            marks->unparked_generation = generation; /* so that it does not count as returned */
        /* A later daemon resets a token that it finds parked, and makes such a buffer anew. */
        if (slot->needs_cleaning && !rules->can_reset)
            sb_slot_mark_fresh(bag_of(lifecycle), index);
    }
}

void lifecycle_update(struct lifecycle *lifecycle, uint32_t size)
{
    struct rules rules = rules_of(lifecycle->kind.settings);
    bool must_clean = bag_of(lifecycle) && begins_cleaning(lifecycle, &rules);
    lifecycle->policy.rules = rules.policy;
    lifecycle->policy.retry_ns = 0; /* the new settings may fix the failures */
    while (lifecycle->policy.count < size) {
        lifecycle->kind.count = ++lifecycle->policy.count;
        adopt(lifecycle, lifecycle->policy.count - 1);
    }
    if (must_clean)
        recall_for_cleaning(lifecycle);
}

int lifecycle_reserve(struct lifecycle *lifecycle, uint32_t size, struct sb_error *error)
{
    if (ARRAY_GROW(lifecycle->policy.slots, lifecycle->room[0], size) &&
        ARRAY_GROW(lifecycle->kind.resources, lifecycle->room[1], size) &&
        ARRAY_GROW(lifecycle->marks, lifecycle->room[2], size))
        return 0;
    return sb_fail(error, -ENOMEM, "the daemon is out of memory");
}

int lifecycle_new(struct kind_context kind, struct members *members, struct timer *timer,
                  struct lifecycle **made, struct sb_error *error)
{
    const struct kind_ops *ops = kind_ops_of(kind.settings->kind);
    SB_AUTO_CLOSE int journal =
        ops->keeps_journal ? record_open_beside(kind.name, JOURNAL_SUFFIX, error) : -1;
    if (ops->keeps_journal && journal < 0)
        return journal;
    struct lifecycle *lifecycle = malloc(sizeof(*lifecycle));
    if (!lifecycle)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    kind.journal = sb_take_fd(&journal);
    kind.op_ended = op_ended;
    kind.explain = explain;
    kind.is_vacant = is_vacant;
    kind.has_member = has_member;
    kind.copy_socket = copy_socket;
    *lifecycle =
        (struct lifecycle){.policy.ops = {start, unpark, park, report_leak, abandon, lifecycle},
                           .policy.random = (uint64_t)sb_now_ns(),
                           .kind = kind,
                           .ops = ops,
                           .members = members,
                           .timer = timer};
    login_trials_init(&lifecycle->trials, &lifecycle->policy, timer);
    *made = lifecycle;
    return 0;
}

void lifecycle_free(struct lifecycle *lifecycle)
{
    if (lifecycle->ops->release)
        lifecycle->ops->release(&lifecycle->kind);
    login_trials_cancel(&lifecycle->trials);
    timer_stop(lifecycle->timer);
    sb_close(&lifecycle->kind.journal);
    free(lifecycle->policy.slots);
    free(lifecycle->kind.resources);
    free(lifecycle->marks);
    free(lifecycle);
}
