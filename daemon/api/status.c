#include "daemon/api/status.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/api/access.h"
#include "daemon/api/events.h"
#include "daemon/api/job_history.h"
#include "daemon/api/status_cluster.h"
#include "daemon/api/status_waiters.h"
#include "daemon/kind/value.h"
#include "daemon/os/probes.h"
#include "daemon/os/user_names.h"
#include "daemon/pool/job.h"
#include "daemon/pool/redelivery.h"
#include "daemon/store/history.h"

#define HOLDERS_NAMED 3u

struct sb_report_member status_describe_member(struct member *member)
{
    if (!member_is_job(member))
        process_refresh(member->process.process);
    struct identity shown = member_shown_as(member);
    struct sb_report_member body = {.member = member->index,
                                    .pid = (uint32_t)shown.pid,
                                    .uid = member->entry.uid,
                                    .is_stopped = member_main_process(member)->is_stopped};
    memcpy(body.user, user_text(body.uid).text, sizeof(body.user));
    if (member_is_job(member))
        body.keeper = (uint32_t)member->process.process->identity.pid;
    memcpy(body.comm, shown.comm, SB_COMM_SIZE - 1);
    return body;
}

static void put_member(struct entry_sink *out, struct member *member)
{
    struct sb_report_member body = status_describe_member(member);
    out->take(out, SB_ENTRY_MEMBER, &body, sizeof(body), member->entry.label);
    const struct sb_job_record *job = out->wants_jobs ? job_history_current(member) : NULL;
    if (job)
        out->take(out, SB_ENTRY_JOB, job, job->size, "");

    struct sb_descendant found[LEFTOVERS_LISTED];
    for (size_t i = 0, count = job_list_leftovers(member, found); i < count; i++) {
        struct sb_report_member leftover = body;
        leftover.pid = (uint32_t)found[i].pid;
        leftover.keeper = leftover.is_stopped = 0;
        memcpy(leftover.comm, found[i].comm, SB_COMM_SIZE);
        out->take(out, SB_ENTRY_LEFTOVER, &leftover, sizeof(leftover), "");
    }
}

static void put_holder(struct entry_sink *out, struct pool *pool, uint32_t index,
                       struct sb_word word, struct sb_report_pool *totals)
{
    const struct sb_bag *bag = &pool->segment.bag;
    struct sb_report_holder holder = {
        .held_ns = ages_held_ns(&pool->ages, index, word, pool->ages.sampled_ns),
        .index = sb_buffer_index(bag, index),
        .member = word.owner,
        .is_shared = sb_is_reference(bag, index),
        .is_exported = word.is_exported,
        .is_drained = capacity_is_drained(&pool->capacity, sb_buffer_index(bag, index))};
    totals->holders++;
    totals->overdue += totals->leak_after_ns && holder.held_ns >= totals->leak_after_ns;
    char value[SB_VALUE_SIZE];
    value_read(&pool->segment, holder.index, value);
    out->take(out, SB_ENTRY_HOLDER, &holder, sizeof(holder), value);
}

static void put_holders(struct entry_sink *out, struct pool *pool, struct sb_report_pool *totals)
{
    const struct sb_bag *bag = &pool->segment.bag;
    for (struct sb_word_walk walk = sb_walk_words(bag); sb_walk_next(&walk);) {
        struct sb_word word = sb_read_word(bag, walk.index);
        if (word.has_holder)
            put_holder(out, pool, walk.index, word, totals);
        if (sb_is_reference(bag, walk.index))
            continue;
        totals->borrows += word.generation;
        totals->held += word.has_holder;
        if (word.state != SB_QUEUED)
            continue;
        if (word.owner == SB_FANNED_OUT || word.owner == SB_TAKEN_BACK)
            totals->fanned_out++;
        else if (word.owner == SB_ORPHANED || word.owner == SB_EXPIRED)
            totals->handed_over++;
        else
            *(word.owner < SB_DEAD_LETTERS ? &totals->queued : &totals->dead_letters) += 1;
    }
}

static void put_queues(struct entry_sink *out, struct pool *pool)
{
    const struct sb_bag *bag = &pool->segment.bag;
    uint64_t depths[SB_ROOM] = {0};
    for (struct sb_word_walk walk = sb_walk_words(bag); bag->queue_count && sb_walk_next(&walk);) {
        struct sb_word word = sb_read_word(bag, walk.index);
        if (word.state == SB_QUEUED && sb_has_queue(bag, word.owner))
            depths[word.owner]++;
    }
    for (uint32_t queue = 0; queue < bag->queue_count; queue++) {
        const struct sb_queue *counts = &bag->queues[queue];
        const struct sb_queue_state *state = sb_queue_state_of(bag, queue);
        struct queue_name name = queue_name_of(pool, queue);
        struct sb_report_queue body = {
            .sent = counts->tail,
            .redelivered = counts->redelivered,
            .dropped = counts->dropped,
            .depth = depths[queue],
            .dead_letters = depths[queue + SB_DEAD_LETTERS],
            .dead_lettered = state->dead_lettered,
            .replaced = state->replaced,
            .max_depth = sb_queue_bound(&pool->settings, SB_SET_MAX_DEPTH, name.text),
            .keep_latest = sb_queue_bound(&pool->settings, SB_SET_KEEP_LATEST, name.text),
            .finished = state->finished != 0};
        out->take(out, SB_ENTRY_QUEUE, &body, sizeof(body), name.text);
    }
}

static void count_stages(struct entry_sink *out, const struct pool *pool,
                         struct sb_report_pool *totals)
{
    const struct policy *policy = &pool->capacity.lifecycle->policy;
    for (uint32_t index = 0; index < policy->count; index++) {
        const struct slot_state *slot = &policy->slots[index];
        if (capacity_is_drained(&pool->capacity, index))
            continue;
        /* A slot that is made is destroyed when it fails, but a given token is still there. */
        if (policy->rules.is_fixed && slot->in_service && slot->failed) {
            totals->failed++;
            status_put_unavailable(out, pool,
                                   &(struct sb_report_unavailable){index, SB_HAS_FAILED, SB_NONE});
            continue;
        }
        totals->unmade += slot->in_service && slot->stage == STAGE_UNMADE;
        totals->free += slot->in_service && slot->stage == STAGE_STANDBY && !totals->paused;
        totals->preparing += slot->stage >= STAGE_MAKING;
    }
    totals->made = policy->made;
    for (int reason = 0; reason < DESTROY_REASONS; reason++)
        totals->destroyed += policy->destroyed[reason];
}

static void put_drains(struct entry_sink *out, const struct pool *pool)
{
    const struct drains *drains = &pool->record.drains;
    for (uint32_t i = 0; i < drains->count; i++) {
        const struct drain *drain = &drains->list[i];
        int64_t ago_ns = sb_wall_ns() - drain->at * SB_SECOND;
        struct sb_report_drain body = {.ago_ns = ago_ns > 0 ? ago_ns : 0, .uid = drain->uid};
        memcpy(body.user, user_text(body.uid).text, sizeof(body.user));
        memcpy(body.value, drain->value, sizeof(body.value));
        out->take(out, SB_ENTRY_DRAIN, &body, sizeof(body), drain->reason);
    }
}

static void put_deaths(struct entry_sink *out, const struct pool *pool)
{
    const struct death *death = NULL;
    for (uint32_t back = 0; (death = death_history_get(pool, back)); back++) {
        struct sb_report_death body = {.ago_ns = sb_now_ns() - death->at_ns,
                                       .pid = death->pid,
                                       .reclaimed = death->reclaimed,
                                       .uid = death->uid};
        memcpy(body.user, user_text(body.uid).text, sizeof(body.user));
        memcpy(body.label, death->label, sizeof(body.label));
        memcpy(body.comm, death->comm, SB_COMM_SIZE);
        out->take(out, SB_ENTRY_DEATH, &body, sizeof(body), death->description);
    }
}

static void copy_histograms(const struct sb_header *header, struct sb_report_pool *totals)
{
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++)
        totals->wait_buckets[bucket] = header->wait_buckets[bucket];
    totals->waited_ns = header->waited_ns;
    for (uint32_t bucket = 0; bucket < SB_HOLD_BUCKETS; bucket++)
        totals->hold_buckets[bucket] = header->daemon_counters.hold_buckets[bucket];
    totals->held_us = header->daemon_counters.held_us;
}

void status_walk(struct entry_sink *out, struct pool *pool)
{
    struct sb_report_pool body = {
        .id = pool->record.pool_id,
        .size = pool->settings.number[SB_SET_SIZE],
        .kind = pool->settings.kind,
        .slots = pool_limit(pool),
        .members = pool->members.count,
        .fair = (uint32_t)pool->settings.number[SB_SET_FAIR],
        .paused = pool->record.paused,
        .temporary = pool->settings.number[SB_SET_TEMPORARY] != 0,
        .max_per_user = (uint32_t)pool->settings.number[SB_SET_MAX_PER_USER],
        .leak_after_ns = (int64_t)pool->settings.number[SB_SET_LEAK_AFTER]};
    char *const *text = pool->settings.text;
    if (text[SB_SET_DESCRIPTION])
        snprintf(body.description, sizeof(body.description), "%s", text[SB_SET_DESCRIPTION]);
    if (text[SB_SET_CONNECT])
        snprintf(body.server, sizeof(body.server), "%s", text[SB_SET_CONNECT]);
    memcpy(body.name, pool->name, sizeof(body.name));
    for (uint32_t index = 0; out->wants_members && index < pool->members.room; index++)
        if (pool->members.by_index[index])
            put_member(out, pool->members.by_index[index]);
    if (pool_is_open(pool)) {
        ages_sample(&pool->ages, &pool->segment.bag, sb_now_ns());
        reclaims_account_for_rest(pool);
        put_holders(out, pool, &body);
        status_put_waiters(out, pool, &body);
        put_queues(out, pool);
        const struct sb_counters *counters = &sb_header(&pool->segment.bag)->counters;
        body.waits = counters->waits;
        body.timeouts = counters->timeouts;
        body.reclaimed = counters->reclaimed;
        body.stalls = counters->stalls;
        body.revocations = counters->revocations;
        body.rescues = counters->rescues;
        copy_histograms(sb_header(&pool->segment.bag), &body);
    }
    put_drains(out, pool);
    put_deaths(out, pool);
    const char *trouble = pool->state == POOL_MAKING ? "it is being made" : pool->trouble.text;
    body.shut = !pool_is_open(pool);
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    if (lifecycle)
        count_stages(out, pool, &body);
    status_put_cluster(out, pool, &body);
    if (!body.shut)
        trouble = lifecycle && policy_is_failing(&lifecycle->policy) ? lifecycle->cause.text : "";
    out->take(out, SB_ENTRY_POOL, &body, sizeof(body), trouble);
}

struct oldest_leases {
    struct entry_sink sink;
    struct {
        int64_t held_ns;
        uint32_t member;
    } each[HOLDERS_NAMED + 1]; /* the last is the one that drops out */
    uint32_t seen;
};

static void keep_if_old(struct entry_sink *sink, enum sb_entry_type type, const void *body,
                        size_t size, const char *text)
{
    (void)type, (void)size, (void)text;
    struct oldest_leases *oldest = CONTAINER_OF(sink, struct oldest_leases, sink);
    const struct sb_report_holder *holder = body;
    uint32_t at = sb_min(oldest->seen++, HOLDERS_NAMED);
    for (; at && oldest->each[at - 1].held_ns < holder->held_ns; at--)
        oldest->each[at] = oldest->each[at - 1];
    oldest->each[at].held_ns = holder->held_ns;
    oldest->each[at].member = holder->member;
}

void status_name_holders(struct pool *pool, struct sb_error *words)
{
    if (!pool_is_open(pool))
        return;
    struct oldest_leases oldest = {.sink.take = keep_if_old};
    ages_sample(&pool->ages, &pool->segment.bag, sb_now_ns());
    put_holders(&oldest.sink, pool, &(struct sb_report_pool){0});
    const struct member *previous = NULL;
    for (uint32_t i = 0; i < sb_min(oldest.seen, HOLDERS_NAMED); i++) {
        struct member *member = member_at(&pool->members, oldest.each[i].member);
        if (!member || (member_is_job(member) && member == previous))
            continue;
        previous = member;
        status_describe_member(member); /* for its name as it is now */
        int64_t held_ns = oldest.each[i].held_ns;
        bool is_another_user = member->entry.uid != geteuid();
        sb_fail(words, 0, "%s%s%s%s%s for %s", words->text, *words->text ? ", " : "held by ",
                member_name(member).text, is_another_user ? " of " : "",
                is_another_user ? user_text(member->entry.uid).text : "",
                held_ns < SB_SECOND ? "<1s" : sb_time_text(held_ns).text);
    }
    if (oldest.seen > HOLDERS_NAMED)
        sb_fail(words, 0, "%s, and %u more", words->text, oldest.seen - HOLDERS_NAMED);
}

struct file_sink {
    struct entry_sink sink;
    FILE *file;
};

static void write_entry(struct entry_sink *sink, enum sb_entry_type type, const void *body,
                        size_t size, const char *text)
{
    static const char padding[8];
    FILE *out = CONTAINER_OF(sink, struct file_sink, sink)->file;
    size_t length = strlen(text);
    size_t pad = 8 - (size + length) % 8; /* at least the text's NUL */
    struct sb_entry entry = {type, (uint32_t)(sizeof(entry) + size + length + pad)};
    fwrite_unlocked(&entry, sizeof(entry), 1, out);
    fwrite_unlocked(body, size, 1, out);
    fwrite_unlocked(text, 1, length, out);
    fwrite_unlocked(padding, 1, pad, out);
}

bool status_is_visible(const struct viewer *viewer, const struct pool *pool)
{
    return viewer->only ? pool == viewer->only : peer_may(viewer->peer, pool, MAY_SEE);
}

bool status_write(FILE *file, const struct viewer *viewer)
{
    struct file_sink out = {
        {.take = write_entry, .wants_members = true, .wants_jobs = viewer->wants_jobs}, file};
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    struct sb_report_daemon body = {
        .dropped_events = probes_dropped(),
        .pid = (uint32_t)getpid(),
        .bpf = probes.are_on,
        .descriptors = (uint32_t)fileno(file), /* it got the lowest number that was free */
        .descriptor_limit = limit.rlim_cur < INT32_MAX ? (uint32_t)limit.rlim_cur : INT32_MAX,
        .history_trouble = history_trouble(),
        .version = SB_VERSION};
    snprintf(body.loop, sizeof(body.loop), "%s", loop_name());
    write_entry(&out.sink, SB_ENTRY_DAEMON, &body, sizeof(body), probes.detail);
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link)
        if (status_is_visible(viewer, pool))
            status_walk(&out.sink, pool);
    return true;
}

int status_file(bool (*write)(FILE *file, const struct viewer *viewer), const struct viewer *viewer,
                struct sb_error *error)
{
    SB_AUTO_CLOSE int fd = memfd_create("slotbag-status", MFD_CLOEXEC);
    SB_AUTO_CLOSE int copy = fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    FILE *out = copy < 0 ? NULL : fdopen(copy, "w");
    if (!out)
        return sb_fail_errno(error, "the daemon cannot write a report");
    sb_take_fd(&copy);
    bool failed = !write(out, viewer) || ferror(out);
    if (fclose(out) != 0 || failed)
        return sb_fail_errno(error, "the daemon cannot write a report");
    return sb_take_fd(&fd);
}
