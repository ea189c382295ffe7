#include "client/cli/report.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/text.h"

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
    struct stat status;
    const char *start = fstat(file, &status) < 0
                            ? MAP_FAILED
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
    struct sb_call system = {.request = own.request, .never_start = true};
    int rc = query->pool ? sb_call_existing(&own, query->op, query->pool, error)
                         : sb_run_dir_own(&own.run_dir, error);
    if (rc < 0)
        return rc;
    struct reports shared = {.count = 0};
    sb_run_dir_system(&system.run_dir);
    int shared_rc = query->pool || own.run_dir.kind != SB_USER_RUN_DIR
                        ? 0
                        : fetch_one(query, system, &shared, error);
    if (shared_rc < 0 && access(SB_SYSTEM_DIR "/" SB_SUPERVISED_FILE, F_OK) == 0) {
        reports->system_outage = *error;
        if (shared_rc == -ENOENT || shared_rc == -ECONNREFUSED)
            sb_explain_absence(&system.run_dir, 0, &reports->system_outage);
    }
    /* A user who has only ever used the system's daemon is not given one. */
    struct sb_run_dir backup;
    if (!shared.count || access(own.run_dir.path, F_OK) == 0 ||
        (sb_run_dir_backup(&own.run_dir, &backup) && access(backup.path, F_OK) == 0))
        rc = fetch_one(query, own, reports, error);
    if (shared.count)
        reports->each[reports->count++] = shared.each[0];
    return rc;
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

const struct sb_report_member *report_member(const struct pool_report *part, uint32_t member)
{
    static const struct sb_report_member unknown = {.comm = "?", .label = ""};
    const struct sb_report_member *found = part->members[member % SB_MAX_MEMBERS];
    return found ? found : &unknown;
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
