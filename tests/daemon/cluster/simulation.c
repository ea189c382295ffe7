#include "tests/daemon/cluster/simulation.h"

#include <sys/param.h>

#include "common/clock.h"
#include "daemon/cluster/memory.h"

#define FIRST_TICK 1000000

static struct demand demand_copy(const struct demand *demand)
{
    struct demand copy = *demand;
    copy.picks = picks_copy(&demand->picks);
    copy.second_picks = picks_copy(&demand->second_picks);
    copy.all_picks = picks_copy(&demand->all_picks);
    return copy;
}

struct simulation *sim_new(struct rng *rng, uint32_t host_count, uint32_t slot_count)
{
    struct simulation *sim = allocated(calloc(1, sizeof(*sim)));
    sim->rng = rng;
    sim->tick = FIRST_TICK;
    sim->host_count = host_count;
    sim->slot_count = sim->value_count = slot_count;
    sim->store.revision = 1;
    for (uint32_t slot = 0; slot < slot_count; slot++)
        sim->store.owners[slot] = NO_HOST;
    return sim;
}

void sim_free(struct simulation *sim)
{
    for (uint32_t i = 0; i < sim->host_count; i++) {
        demand_free(&sim->store.demands[i]);
        asking_free(&sim->hosts[i].sharing.asking);
        order_free(&sim->hosts[i].order);
        for (uint32_t j = 0; j < sim->host_count; j++)
            demand_free(&sim->hosts[i].seen.demands[j]);
    }
    free(sim);
}

void sim_add_workers(struct simulation *sim, uint32_t index, uint32_t count, struct sim_job job)
{
    struct sim_host *host = &sim->hosts[index];
    job.need = job.need ?: 1;
    while (count--)
        host->workers[host->worker_count++] = (struct sim_worker){.job = job};
}

static void return_slots(struct simulation *sim, struct sim_host *host, struct sim_worker *worker)
{
    for (uint32_t i = 0; i < host->slot_count; i++) {
        if (sim->holders[host->slots[i]] != worker)
            continue;
        sim->holders[host->slots[i]] = NULL;
        sim->returned[host->slots[i]] = sim->tick;
    }
}

void sim_keep_workers(struct simulation *sim, uint32_t index, uint32_t count)
{
    for (struct sim_host *host = &sim->hosts[index]; host->worker_count > count;)
        return_slots(sim, host, &host->workers[--host->worker_count]);
}

/* `taken` has a bit for each value that the job has already, if its values must differ. */
static bool job_takes(const struct simulation *sim, const struct sim_job *job, uint32_t slot,
                      uint64_t *taken)
{
    uint32_t value = slot % sim->value_count;
    uint64_t bit = value < 64 ? UINT64_C(1) << value : 0;
    if ((job->picks && !(job->picks & bit)) || *taken & bit)
        return false;
    *taken |= job->need <= sim->value_count ? bit : 0;
    return true;
}

static int64_t some_of(struct simulation *sim, uint32_t ticks)
{
    return sim->tick + ticks - rng_below(sim->rng, ticks / 2 + 1);
}

static struct sim_worker *next_waiter(struct sim_host *host, uint64_t after)
{
    struct sim_worker *next = NULL;
    for (struct sim_worker *worker = host->workers; worker < host->workers + host->worker_count;
         worker++)
        if (worker->state == SIM_WAITING && worker->serial > after &&
            (!next || worker->serial < next->serial))
            next = worker;
    return next;
}

static bool has_enough_for(const struct simulation *sim, const struct sim_host *host,
                           const struct sim_job *job)
{
    uint32_t count = 0;
    uint64_t taken = 0;
    for (uint32_t i = 0; i < host->slot_count; i++)
        count += job_takes(sim, job, host->slots[i], &taken);
    return count >= job->need;
}

/* In order of arrival. What a waiter for several has gathered is marked as `is_reserved`. */
static void serve_waiters(struct simulation *sim, struct sim_host *host, bool *is_reserved)
{
    uint32_t idle = 0;
    for (uint32_t i = 0; i < host->slot_count; i++) {
        idle += !sim->holders[host->slots[i]];
        is_reserved[host->slots[i]] = false;
    }
    for (struct sim_worker *waiter = NULL;
         idle && (waiter = next_waiter(host, waiter ? waiter->serial : 0));) {
        if (!has_enough_for(sim, host, &waiter->job))
            continue;
        uint32_t found[64];
        uint64_t taken = 0;
        uint32_t count = 0;
        for (uint32_t i = 0; i < host->slot_count && count < waiter->job.need; i++) {
            uint32_t slot = host->slots[i];
            if (!sim->holders[slot] && !is_reserved[slot] &&
                job_takes(sim, &waiter->job, slot, &taken)) {
                is_reserved[slot] = true;
                found[count++] = slot;
            }
        }
        idle -= count;
        if (count < waiter->job.need)
            continue;
        while (count)
            sim->holders[found[--count]] = waiter;
        waiter->state = SIM_HOLDING;
        waiter->until = some_of(sim, waiter->job.hold);
        waiter->served++;
        sim->longest_wait = MAX(sim->longest_wait, sim->tick - waiter->since);
    }
}

/* With `is_reserved`, the waiters have been served. */
static void obey_order(struct simulation *sim, struct sim_host *host, const bool *is_reserved)
{
    bool gave_up = false;
    for (uint32_t i = 0; i < host->order.part_count; i++) {
        const struct order_part *part = &host->order.parts[i];
        if ((part->when == CLUSTER_BUSY) == (is_reserved != NULL))
            continue;
        for (uint32_t at = host->slot_count, left = part->count; at-- > 0 && left;) {
            uint32_t slot = host->slots[at];
            if (sim->holders[slot] || (is_reserved && is_reserved[slot]) ||
                !picks_allow(&part->picks, slot % sim->value_count) ||
                (part->when == CLUSTER_UNUSED &&
                 (sim->tick - sim->returned[slot]) * SB_MS < host->order.unused_ns))
                continue;
            host->slots[at] = host->slots[--host->slot_count];
            host->is_given_up[slot] = host->has_news = gave_up = true;
            left--;
        }
    }
    if (gave_up)
        order_free(&host->order);
}

static void add_picks(struct picks *picks, uint64_t bits)
{
    for (uint32_t slot = 0; bits; slot++, bits >>= 1)
        if (bits & 1)
            picks_add(picks, slot);
}

static void report_demand(struct simulation *sim, struct sim_host *host)
{
    struct cluster_demand report = {0};
    uint64_t all_bits = 0;
    for (const struct sim_worker *worker = host->workers;
         worker < host->workers + host->worker_count; worker++) {
        if (worker->state == SIM_HOLDING)
            report.held += worker->job.need;
        if (worker->state != SIM_WAITING)
            continue;
        *(worker->job.picks ? &report.picking : &report.waiting) += worker->job.need;
        all_bits |= worker->job.picks;
    }
    const struct sim_worker *oldest = next_waiter(host, 0);
    report.need = oldest ? oldest->job.need : 0;
    report.waiter = oldest ? oldest->serial : 0;
    report.all_pick_count = (uint32_t)__builtin_popcountll(all_bits);
    if (!memcmp(&report, &host->sharing.asking.report, sizeof(report)))
        return;
    struct picks picks = {0};
    struct picks all_picks = {0};
    add_picks(&picks, oldest ? oldest->job.picks : 0);
    add_picks(&all_picks, all_bits);
    asking_report(&host->sharing.asking, &report, picks, all_picks, sim->tick * SB_MS);
    host->has_news = true;
}

static void run_daemon(struct simulation *sim, struct sim_host *host)
{
    for (struct sim_worker *worker = host->workers; worker < host->workers + host->worker_count;
         worker++) {
        if (worker->state == SIM_HOLDING && sim->tick >= worker->until) {
            return_slots(sim, host, worker);
            worker->state = SIM_RESTING;
            worker->until = some_of(sim, worker->job.rest);
        }
        if (worker->state == SIM_RESTING && sim->tick >= worker->until) {
            worker->state = SIM_WAITING;
            worker->since = sim->tick;
            worker->serial = ++sim->serial;
        }
    }
    static bool is_reserved[SIM_MAX_SLOTS];
    obey_order(sim, host, NULL);
    serve_waiters(sim, host, is_reserved);
    obey_order(sim, host, is_reserved);
    report_demand(sim, host);
}

static void catch_up(struct simulation *sim, uint32_t self)
{
    struct sim_host *host = &sim->hosts[self];
    const struct sim_store *store = &sim->store;
    struct sim_store *seen = &host->seen;
    for (uint32_t slot = 0; slot < sim->slot_count; slot++) {
        seen->owners[slot] = store->owners[slot];
        seen->claim_revisions[slot] = store->claim_revisions[slot];
        if (store->owners[slot] == self && !sim->is_adopted[slot]) {
            sim->is_adopted[slot] = true;
            host->slots[host->slot_count++] = slot;
        }
    }
    for (uint32_t i = 0; i < sim->host_count; i++) {
        if (seen->demand_revisions[i] == store->demand_revisions[i])
            continue;
        demand_free(&seen->demands[i]);
        seen->demands[i] = demand_copy(&store->demands[i]);
        seen->demand_revisions[i] = store->demand_revisions[i];
    }
    seen->revision = store->revision;
    seen->last_move = store->last_move;
    host->has_news = true;
}

static bool conditions_hold(const struct simulation *sim, uint32_t self,
                            const struct decision *decision)
{
    const struct sim_store *seen = &sim->hosts[self].seen;
    const struct sim_store *store = &sim->store;
    bool hold = !decision->is_backup || seen->last_move == store->last_move;
    for (uint32_t i = 0; i < decision->transfer_count; i++) {
        struct transfer transfer = decision->transfers[i];
        hold &= seen->claim_revisions[transfer.slot] == store->claim_revisions[transfer.slot] &&
                (transfer.to == NO_HOST ||
                 seen->demand_revisions[transfer.to] == store->demand_revisions[transfer.to]);
    }
    return hold;
}

static void write_to_store(struct simulation *sim, uint32_t self, const struct decision *decision)
{
    struct sim_host *host = &sim->hosts[self];
    struct sim_store *store = &sim->store;
    sim->writes++;
    if (!conditions_hold(sim, self, decision)) {
        host->first_slot = rng_below(sim->rng, SIM_MAX_SLOTS);
        return;
    }
    store->revision++;
    for (uint32_t i = 0; i < decision->transfer_count; i++) {
        uint32_t slot = decision->transfers[i].slot;
        store->owners[slot] = decision->transfers[i].to;
        store->claim_revisions[slot] = store->last_move = store->revision;
        host->is_given_up[slot] = sim->is_adopted[slot] = false;
        sim->moves++;
    }
    if (demands_are_same(&store->demands[self], &decision->demand))
        return;
    demand_free(&store->demands[self]);
    store->demands[self] = demand_copy(&decision->demand);
    store->demand_revisions[self] = store->revision;
    if (decision->demand.ticket == NEW_TICKET)
        store->demands[self].ticket = store->revision;
    if (decision->demand.second_ticket == NEW_TICKET)
        store->demands[self].second_ticket = store->revision;
}

static void run_helper(struct simulation *sim, uint32_t self)
{
    static struct plan_slot slots[SIM_MAX_SLOTS];
    static struct plan_host hosts[SIM_MAX_HOSTS];
    struct sim_host *host = &sim->hosts[self];
    for (uint32_t slot = 0; slot < sim->slot_count; slot++)
        slots[slot] =
            (struct plan_slot){.owner = host->seen.owners[slot], .value = slot % sim->value_count};
    for (uint32_t i = 0; i < sim->host_count; i++)
        hosts[i] = (struct plan_host){!sim->hosts[i].is_silent, &host->seen.demands[i]};
    struct situation situation = {.input = {slots, sim->slot_count, hosts, sim->host_count,
                                            host->first_slot, sim->value_count < sim->slot_count},
                                  .self = self,
                                  .is_given_up = host->is_given_up,
                                  .now_ns = sim->tick * SB_MS,
                                  .wake_ns = INT64_MAX};
    struct decision decision = sharing_decide(&host->sharing, &situation);
    host->wake_ns = situation.wake_ns;
    host->has_news = false;
    order_free(&host->order);
    host->order = decision.order;
    decision.order = (struct order){0};
    if (decision.transfer_count || decision.must_publish) {
        write_to_store(sim, self, &decision);
        host->seen.revision = 0; /* it waits for its mirror */
    }
    decision_free(&decision);
}

void sim_run(struct simulation *sim, int64_t ticks)
{
    sim->writes = sim->moves = 0;
    sim->longest_wait = 0;
    for (uint32_t i = 0; i < sim->host_count; i++)
        for (uint32_t j = 0; j < sim->hosts[i].worker_count; j++)
            sim->hosts[i].workers[j].served = 0;
    for (; ticks--; sim->tick++) {
        for (uint32_t i = 0; i < sim->host_count; i++)
            if (!sim->hosts[i].is_silent && sim->hosts[i].seen.revision != sim->store.revision &&
                rng_below(sim->rng, 4))
                catch_up(sim, i);
        for (uint32_t i = 0; i < sim->host_count; i++) {
            struct sim_host *host = &sim->hosts[i];
            if (host->is_silent)
                continue;
            run_daemon(sim, host);
            if (host->seen.revision && (host->has_news || sim->tick * SB_MS >= host->wake_ns))
                run_helper(sim, i);
        }
    }
    for (uint32_t i = 0; i < sim->host_count; i++) {
        const struct sim_worker *oldest = next_waiter(&sim->hosts[i], 0);
        if (oldest)
            sim->longest_wait = MAX(sim->longest_wait, sim->tick - oldest->since);
    }
}
