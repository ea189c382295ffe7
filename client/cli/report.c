#include "client/cli/report.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "client/cli/cli.h"
#include "common/text.h"

#define MOST_ROWS_OF_A_JOB 4u

static const struct sb_entry *entry_at(const char *at)
{
    return (const struct sb_entry *)(const void *)at;
}

int report_fetch(const struct sb_call *call, struct report *report, struct sb_error *error)
{
    struct sb_answer answer;
    int rc = sb_call(call, &answer, error);
    if (rc < 0)
        return rc;
    SB_AUTO_CLOSE int file = answer.fds[0];
    static const struct sb_entry nothing[1]; /* for an empty file, which cannot be mapped */
    struct stat status;
    const char *start = fstat(file, &status) < 0 ? MAP_FAILED
                        : !status.st_size
                            ? (const char *)nothing
                            : mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (start == MAP_FAILED)
        return sb_fail_errno(error, "cannot read the daemon's report");
    *report = (struct report){.run_dir = call->run_dir,
                              .daemon = (const void *)(entry_at(start) + 1),
                              .start = start,
                              .end = start + status.st_size};
    return 0;
}

void report_free(struct report *report)
{
    if (report->start != report->end)
        munmap((void *)report->start, (size_t)(report->end - report->start));
}

static int fetch_one(const struct query *query, struct sb_call call, struct reports *reports,
                     struct sb_error *error)
{
    call.timeout_ms = query->timeout_ms;
    call.interactive = true;
    call.never_start |= query->never_start;
    int rc = report_fetch(&call, &reports->each[reports->count], error);
    reports->count += rc == 0;
    return rc;
}

int reports_fetch(const struct query *query, struct reports *reports, struct sb_error *error)
{
    *reports = (struct reports){.count = 0};
    struct sb_call own = {.request = {.protocol = SB_PROTOCOL, .op = (uint16_t)query->op}};
    /* A pool that has gone still has a history, with either daemon. */
    bool locates = query->pool && query->op != SB_OP_HISTORY;
    int rc = locates ? sb_call_existing(&own, query->op, query->pool, error)
                     : sb_run_dir_own(&own.run_dir, error);
    if (rc < 0 || (query->pool && (rc = sb_check_name(query->pool, error)) < 0))
        return rc;
    snprintf(own.request.name, sizeof(own.request.name), "%s", query->pool ? query->pool : "");
    own.request.index = query->with_jobs ? SB_REPORT_WITH_JOBS : 0;
    struct sb_call system = {.request = own.request, .never_start = true};
    struct reports shared = {.count = 0};
    sb_run_dir_system(&system.run_dir);
    int shared_rc = locates || own.run_dir.kind != SB_USER_RUN_DIR
                        ? 0
                        : fetch_one(query, system, &shared, error);
    if (shared_rc < 0 && access(SB_SYSTEM_DIR "/" SB_SUPERVISED_FILE, F_OK) == 0) {
        reports->system_outage = *error;
        if (shared_rc == -ENOENT || shared_rc == -ECONNREFUSED)
            sb_explain_absence(&system.run_dir, 0, &reports->system_outage);
    }
    /* A user who has only ever used the system's daemon is not given one. */
    struct sb_run_dir backup;
    if ((!shared.count && !*reports->system_outage.text) || access(own.run_dir.path, F_OK) == 0 ||
        (sb_run_dir_backup(&own.run_dir, &backup) && access(backup.path, F_OK) == 0))
        rc = fetch_one(query, own, reports, error);
    if (shared.count)
        reports->each[reports->count++] = shared.each[0];
    return rc;
}

struct reports reports_fetch_or_die(const struct query *query)
{
    struct reports reports;
    struct sb_error error;
    if (reports_fetch(query, &reports, &error) < 0)
        cli_die("%s", error.text);
    if (*reports.system_outage.text)
        cli_say("%s", reports.system_outage.text);
    if (!reports.count)
        exit(EXIT_FAILURE);
    return reports;
}

void reports_free(struct reports *reports)
{
    while (reports->count)
        report_free(&reports->each[--reports->count]);
}

bool report_next_pool(const struct report *report, struct pool_report *part)
{
    part->start = part->end ? part->end : report->start + entry_at(report->start)->size;
    memset(part->members, 0, sizeof(part->members));
    for (const char *at = part->start; at < report->end; at += entry_at(at)->size) {
        const void *body = entry_at(at) + 1;
        if (entry_at(at)->type == SB_ENTRY_MEMBER) {
            const struct sb_report_member *member = body;
            part->members[member->member % SB_MAX_MEMBERS] = member;
        } else if (entry_at(at)->type == SB_ENTRY_POOL) {
            part->pool = body;
            part->end = at + entry_at(at)->size;
            return true;
        }
    }
    return false;
}

const void *report_next(const struct pool_report *part, enum sb_entry_type type, const void *body)
{
    const char *at = part->start;
    if (body) {
        at = (const char *)body - sizeof(struct sb_entry);
        at += entry_at(at)->size;
    }
    for (; at < part->end; at += entry_at(at)->size)
        if (entry_at(at)->type == type)
            return entry_at(at) + 1;
    return NULL;
}

static const struct sb_report_member unknown = {
    .uid = SB_NONE, .user = "?", .comm = "?", .label = ""};

const struct sb_report_member *report_member(const struct pool_report *part, uint32_t member)
{
    const struct sb_report_member *found = part->members[member % SB_MAX_MEMBERS];
    return found ? found : &unknown;
}

struct member_title report_title(const struct sb_report_member *member)
{
    size_t length = strlen(member->comm);
    if (!strncmp(member->label, member->comm, length) && strchr(" ", member->label[length]))
        return (struct member_title){member->label, ""};
    return (struct member_title){member->comm, member->label};
}

struct kind_text report_kind(const struct sb_report_pool *pool)
{
    const struct sb_kind_traits *traits = sb_kind_traits((enum sb_kind)pool->kind);
    struct kind_text kind;
    snprintf(kind.text, sizeof(kind.text), "%s%s%s",
             traits->has_buffers ? sb_size_text(pool->size).text : "",
             traits->has_buffers ? " " : "", traits->name);
    return kind;
}

const void *report_following(const void *body, enum sb_entry_type type)
{
    const char *at = (const char *)body - sizeof(struct sb_entry);
    const struct sb_entry *next = entry_at(at + entry_at(at)->size); /* the pool's, at the latest */
    return next->type == type ? next + 1 : NULL;
}

const struct sb_job_record *report_job(const struct sb_report_member *member)
{
    return member == &unknown ? NULL : report_following(member, SB_ENTRY_JOB);
}

struct waiter_remarks report_waiter_remarks(const struct sb_report_waiter *waiter)
{
    struct waiter_remarks remarks = {""};
    FILE *out = or_die(fmemopen(remarks.text, sizeof(remarks.text) - 1, "w"));
    if (*waiter->queue)
        fprintf(out, ", %s %s", waiter->is_sender ? "for room in" : "to receive from",
                waiter->queue);
    else if (waiter->need > 1)
        fprintf(out, ", for %u slots", waiter->need);
    fputs(waiter->wants_more ? ", for more while it runs" : "", out);
    fputs(waiter->is_capped ? ", held back by max_per_user" : "", out);
    fputs(waiter->lacks_slots ? ", held back by drained or failed slots" : "", out);
    fputs(waiter->stalled ? ", not answering" : "", out);
    const char *before = ", picks ";
    for (const void *pick = waiter; (pick = report_following(pick, SB_ENTRY_PICK)); before = ",")
        fprintf(out, "%s%s", before, (const char *)pick);
    fclose(out);
    return remarks;
}

struct other_slots report_other_slots(const struct sb_report_pool *pool, const char *separator)
{
    const struct sb_report_cluster *cluster = &pool->cluster;
    const struct {
        uint32_t count;
        const char *state;
    } each[] = {{pool->set_aside, "set aside"},
                {pool->failed, "failed"},
                /* Another host may still hold a drained one. */
                {pool->drained, cluster->state == SB_NO_CLUSTER ? "drained and idle" : "drained"},
                {pool->fanned_out, "fanned out"},
                {pool->handed_over, "being handed over"},
                {pool->dead_letters, "with dead letters"},
                {pool->unmade, "not made"},
                {pool->preparing, "in preparation"},
                {cluster->elsewhere,
                 cluster->state == SB_CLUSTER_JOINED ? "with other hosts" : "out of reach"},
                {cluster->unclaimed, "unclaimed"}};
    struct other_slots others = {""};
    for (size_t i = 0, used = 0; i < SB_LENGTH(each); i++)
        if (each[i].count)
            used += (size_t)snprintf(others.text + used, sizeof(others.text) - used, "%s%u %s",
                                     separator, each[i].count, each[i].state);
    return others;
}

struct holder_row *report_holder_rows(const struct pool_report *part, uint32_t *count)
{
    uint32_t slots_of_job[SB_MAX_MEMBERS] = {0};
    const struct sb_report_holder *holder = NULL;
    while ((holder = report_next(part, SB_ENTRY_HOLDER, holder)))
        if (!*holder->value && report_member(part, holder->member)->keeper)
            slots_of_job[holder->member % SB_MAX_MEMBERS]++;

    struct holder_row *rows = or_die(calloc(part->pool->holders + 1, sizeof(*rows)));
    struct holder_row *row_of_job[SB_MAX_MEMBERS] = {0};
    *count = 0;
    while ((holder = report_next(part, SB_ENTRY_HOLDER, holder))) {
        uint32_t member = holder->member % SB_MAX_MEMBERS;
        bool shares_row = slots_of_job[member] > MOST_ROWS_OF_A_JOB && !holder->is_drained;
        struct holder_row *row = shares_row ? row_of_job[member] : NULL;
        if (!row)
            row = &rows[(*count)++];
        if (shares_row)
            row_of_job[member] = row;
        if (!row->slots++ || holder->held_ns > row->holder->held_ns)
            row->holder = holder;
    }
    return rows;
}

struct holder_remarks report_holder_remarks(const struct pool_report *part, struct holder_row row)
{
    const struct sb_report_holder *holder = row.holder;
    char slots[24] = "";
    if (row.slots > 1)
        snprintf(slots, sizeof(slots), ", %u slots", row.slots);
    struct holder_remarks remarks;
    snprintf(remarks.text, sizeof(remarks.text), "%s%s%s%s%s", slots,
             report_member(part, holder->member)->is_stopped ? ", stopped" : "",
             holder->is_drained ? ", drained" : "", holder->is_shared ? ", read-only" : "",
             holder->is_exported ? ", handing it over" : "");
    return remarks;
}

struct cluster_trouble report_cluster_trouble(const struct sb_report_cluster *cluster)
{
    static const char *const headings[SB_CLUSTER_STATES] = {
        [SB_CLUSTER_JOINING] = "joining",
        [SB_CLUSTER_JOINED] = "slots cannot move",
        [SB_CLUSTER_UNREACHABLE] = "out of touch with etcd",
        [SB_CLUSTER_REFUSED] = "refused",
        [SB_CLUSTER_NO_PROGRAM] = "a program is missing"};
    struct cluster_trouble trouble = {""};
    const char *why = cluster->why.text;
    if (cluster->state != SB_NO_CLUSTER && (cluster->state != SB_CLUSTER_JOINED || *why))
        snprintf(trouble.text, sizeof(trouble.text), "%s%s%s", headings[cluster->state],
                 *why ? ": " : "", why);
    return trouble;
}

struct host_remark report_host_remark(const struct sb_report_host *host)
{
    struct host_remark remark = {""};
    if (host->is_this_host)
        snprintf(remark.text, sizeof(remark.text), "this host");
    else if (host->silent_ns)
        snprintf(remark.text, sizeof(remark.text), "silent for %s",
                 sb_time_text(host->silent_ns).text);
    return remark;
}

struct host_argument report_host_argument(const struct pool_report *part,
                                          const struct sb_report_host *host)
{
    const char *name = host->name;
    bool will_do = *name && *name != '-' && !name[strspn(name, SB_ALPHANUMERIC "_-.")];
    for (const struct sb_report_host *other = NULL;
         will_do && (other = report_next(part, SB_ENTRY_HOST, other));)
        will_do = other == host || strcmp(other->name, name) != 0;
    struct host_argument argument;
    snprintf(argument.text, sizeof(argument.text), "%s",
             will_do ? name : sb_host_id_text(host->id).text);
    return argument;
}
