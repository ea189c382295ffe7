/* slotbag status and slotbag metrics, which print what the daemons report. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "client/cli/columns.h"
#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "client/cli/status_json.h"
#include "common/clock.h"
#include "common/text.h"

#define ROWS_IN_OVERVIEW 16u

/* Ages come from sweeps, so they are no finer than that. */
static struct sb_short_text age_text(int64_t ns)
{
    return ns < 0           ? (struct sb_short_text){""}
           : ns < SB_SECOND ? (struct sb_short_text){"<1s"}
                            : sb_time_text(ns);
}

static void print_daemon(const struct report *report)
{
    const struct sb_report_daemon *daemon = report->daemon;
    char path[sizeof(report->run_dir.path)];
    printf("slotbagd %s (pid %u) in %s\nDeaths are seen by %s: %s\n", daemon->version, daemon->pid,
           sb_printable(path, sizeof(path), report->run_dir.path),
           daemon->bpf ? "eBPF" : "pidfd, without eBPF", daemon->detail);
}

static void print_queue(const struct sb_report_queue *queue, int indent)
{
    printf("%*s    queue %s: %" PRIu64 " deep, %" PRIu64 " redelivered, %" PRIu64 " dropped",
           indent, "", queue->name, queue->depth, queue->redelivered, queue->dropped);
    if (queue->dead_letters)
        printf(", %" PRIu64 " dead letter%s", queue->dead_letters, sb_plural(queue->dead_letters));
    if (queue->max_depth)
        printf("; at most %u", queue->max_depth);
    if (queue->keep_latest)
        printf("; keeps the latest %u, %" PRIu64 " replaced", queue->keep_latest, queue->replaced);
    puts(queue->finished ? "; finished" : "");
}

static void print_cluster(const struct sb_report_cluster *cluster, int indent)
{
    char text[SB_PRINTABLE_SIZE(sizeof(struct cluster_trouble))];
    printf("%*s    cluster %s", indent, "", sb_printable(text, sizeof(text), cluster->address));
    if (cluster->host_timeout_ns)
        printf(", host_timeout %s", sb_time_text(cluster->host_timeout_ns).text);
    struct cluster_trouble trouble = report_cluster_trouble(cluster);
    puts(*trouble.text ? "" : ", joined");
    if (*trouble.text)
        printf("%*s    %s\n", indent, "", sb_printable(text, sizeof(text), trouble.text));
    if (cluster->is_past_timeout)
        printf("%*s    " PAST_TIMEOUT_TEXT "\n", indent, "");
}

static void print_summary(const struct pool_report *part, int name_width)
{
    const struct sb_report_pool *pool = part->pool;
    printf("%-*s  %-17s %7u %7u %7u %8u %10" PRIu64 "%s", name_width, pool->name,
           report_kind(pool).text, pool->slots, pool->free, pool->held, pool->waiting,
           pool->reclaimed, pool->paused ? "  paused" : "");
    printf("%s%s", pool->temporary ? "  temporary" : "", report_other_slots(pool, "  ").text);
    if (pool->overdue)
        printf("  %u held for over %s", pool->overdue, sb_time_text(pool->leak_after_ns).text);
    if (*pool->trouble)
        printf("  %s: %s", pool->shut ? "shut" : "failing", pool->trouble);
    putchar('\n');
    char text[SB_PRINTABLE_SIZE(SB_DESCRIPTION_SIZE)];
    if (*pool->description)
        printf("%*s    %s\n", name_width, "", sb_printable(text, sizeof(text), pool->description));
    if (*pool->server)
        printf("%*s    to %s\n", name_width, "", sb_printable(text, sizeof(text), pool->server));
    if (pool->cluster.state != SB_NO_CLUSTER)
        print_cluster(&pool->cluster, name_width);
    for (const struct sb_report_drain *drain = NULL;
         (drain = report_next(part, SB_ENTRY_DRAIN, drain));) {
        printf("%*s    %s", name_width, "", sb_printable(text, sizeof(text), drain->value));
        printf(" was drained by %s %s ago", sb_printable(text, sizeof(text), drain->user),
               age_text(drain->ago_ns).text);
        printf("%s%s\n", *drain->reason ? ": " : "",
               sb_printable(text, sizeof(text), drain->reason));
    }
    const struct sb_report_queue *queue = NULL;
    while ((queue = report_next(part, SB_ENTRY_QUEUE, queue)))
        print_queue(queue, name_width);
}

struct widths {
    int value; /* 0 if the pool has none */
    int user;
};

struct row {
    const char *state;
    uint32_t index; /* or SB_NONE */
    const char *value;
    int64_t age_ns;                        /* or -1 */
    const struct sb_report_member *member; /* or NULL */
};

/* Leaves the line open, for remarks. */
static void print_row(struct widths widths, struct row row)
{
    char text[SB_PRINTABLE_SIZE(SB_VALUE_SIZE)] = "";
    if (row.index != SB_NONE)
        snprintf(text, sizeof(text), "%u", row.index);
    printf("  %-9s %6s", row.state, text);
    if (widths.value)
        cli_print_column(row.value, row.member ? widths.value : 0);
    const struct sb_report_member *member = row.member;
    if (!member)
        return;
    printf(" %7s", age_text(row.age_ns).text);
    cli_print_column(member->user, widths.user);
    struct member_title title = report_title(member);
    printf(" %8u  %s", member->pid, sb_printable(text, sizeof(text), title.name));
    if (*title.label)
        printf(" (%s)", sb_printable(text, sizeof(text), title.label));
}

static void print_rest(uint32_t count, uint32_t rows, const char *what, const char *pool)
{
    if (count > rows)
        printf("  ... and %u more %s; `slotbag status %s` lists them all\n", count - rows, what,
               pool);
}

static struct widths widths_of(const struct pool_report *part)
{
    struct widths widths = {.user = (int)strlen("USER")};
    for (const struct sb_report_member *member = NULL;
         (member = report_next(part, SB_ENTRY_MEMBER, member));)
        widths.user = cli_widen_column(widths.user, member->user);
    if (!sb_kind_traits((enum sb_kind)part->pool->kind)->has_values)
        return widths;
    widths.value = (int)strlen("VALUE");
    for (const struct sb_report_holder *holder = NULL;
         (holder = report_next(part, SB_ENTRY_HOLDER, holder));)
        widths.value = cli_widen_column(widths.value, holder->value);
    for (const struct sb_report_unavailable *slot = NULL;
         (slot = report_next(part, SB_ENTRY_UNAVAILABLE, slot));)
        widths.value = cli_widen_column(widths.value, slot->value);
    return widths;
}

static void print_holders(const struct pool_report *part, struct widths widths, uint32_t rows)
{
    uint32_t count = 0;
    SB_AUTO_FREE struct holder_row *holders = report_holder_rows(part, &count);
    for (uint32_t row = 0; row < sb_min(count, rows); row++) {
        const struct sb_report_holder *holder = holders[row].holder;
        print_row(widths, (struct row){"holds", holders[row].slots > 1 ? SB_NONE : holder->index,
                                       holder->value, holder->held_ns,
                                       report_member(part, holder->member)});
        puts(report_holder_remarks(part, holders[row]).text);
    }
    print_rest(count, rows, "held", part->pool->name);

    const struct sb_report_member *leftover = NULL;
    while ((leftover = report_next(part, SB_ENTRY_LEFTOVER, leftover))) {
        print_row(widths, (struct row){"leftover", SB_NONE, "", -1, leftover});
        printf(", left behind by pid %u\n", report_member(part, leftover->member)->pid);
    }
}

static void print_unavailable(const struct pool_report *part, struct widths widths, uint32_t rows)
{
    const struct sb_report_unavailable *slot = NULL;
    for (uint32_t row = 0; row < rows && (slot = report_next(part, SB_ENTRY_UNAVAILABLE, slot));
         row++) {
        bool failed = slot->why == SB_HAS_FAILED;
        print_row(widths, (struct row){failed ? "failed" : "set aside", slot->index, slot->value,
                                       -1, failed ? NULL : report_member(part, slot->member)});
        putchar('\n');
    }
    print_rest(part->pool->set_aside + part->pool->failed, rows, "set aside or failed",
               part->pool->name);
}

static void print_waiters(const struct pool_report *part, struct widths widths, uint32_t rows)
{
    const struct sb_report_waiter *waiter = NULL;
    for (uint32_t row = 0; row < rows && (waiter = report_next(part, SB_ENTRY_WAITER, waiter));
         row++) {
        print_row(widths, (struct row){"waits", SB_NONE, "", waiter->waited_ns,
                                       report_member(part, waiter->member)});
        char text[SB_PRINTABLE_SIZE(sizeof(struct waiter_remarks))];
        puts(sb_printable(text, sizeof(text), report_waiter_remarks(waiter).text));
    }
    print_rest(part->pool->waiting, rows, "waiting", part->pool->name);
}

static void print_users(const struct pool_report *part, uint32_t rows)
{
    struct widths widths = widths_of(part);
    printf("\n%s\n  %-9s %6s", part->pool->name, "STATE", "SLOT");
    if (widths.value)
        cli_print_column("VALUE", widths.value);
    printf(" %7s  %-*s %8s  %s\n", "FOR", widths.user, "USER", "PID", "COMMAND");
    print_holders(part, widths, rows);
    print_unavailable(part, widths, rows);
    print_waiters(part, widths, rows);
}

/* Where there are too many to list, the silent ones must not be among those left out. */
static void print_hosts(const struct pool_report *part, uint32_t rows)
{
    const struct sb_report_pool *pool = part->pool;
    int width = (int)strlen("HOST");
    const struct sb_report_host *host = NULL;
    while ((host = report_next(part, SB_ENTRY_HOST, host)))
        width = cli_widen_column(width, host->name);
    printf("\nHosts of %s%s\n  %-*s  %-16s %6s %7s\n", pool->name,
           pool->cluster.state == SB_CLUSTER_JOINED ? "" : ", as last heard from etcd", width,
           "HOST", "ID", "SHARE", "DEMAND");
    uint32_t count = 0;
    uint32_t listed = 0;
    for (; (host = report_next(part, SB_ENTRY_HOST, host)); count++) {
        if (count >= rows && !host->silent_ns)
            continue;
        struct host_remark remark = report_host_remark(host);
        cli_print_column(host->name, width);
        printf("  %s %6u %7u%s%s\n", sb_host_id_text(host->id).text, host->share, host->demand,
               *remark.text ? "  " : "", remark.text);
        listed++;
    }
    print_rest(count, listed, "hosts", pool->name);
}

/* For people. What others have named comes last in a row, or is padded to fit. */
static void print_table(const struct report *report, bool whole)
{
    print_daemon(report);
    int name_width = 0;
    for (struct pool_report part = {0}; report_next_pool(report, &part);)
        name_width = cli_widen_column(cli_widen_column(name_width, "POOL"), part.pool->name);
    if (!name_width) {
        puts("\nThere are no pools; `slotbag create` makes one.");
        return;
    }
    printf("\n%-*s  %-17s %7s %7s %7s %8s %10s\n", name_width, "POOL", "KIND", "SLOTS", "FREE",
           "HELD", "WAITING", "RECLAIMED");
    for (struct pool_report part = {0}; report_next_pool(report, &part);)
        print_summary(&part, name_width);
    uint32_t rows = whole ? UINT32_MAX : ROWS_IN_OVERVIEW;
    for (struct pool_report part = {0}; report_next_pool(report, &part);) {
        if (part.pool->holders || part.pool->waiting || part.pool->failed)
            print_users(&part, rows);
        if (part.pool->cluster.state != SB_NO_CLUSTER)
            print_hosts(&part, rows);
    }
}

static int command_status(char **argv)
{
    bool json = false;
    const struct cli_option options[] = {{"json", 0, &json, NULL}, {0}};
    const char *name = cli_parse(
        &status_command, argv, &(struct cli_syntax){.options = options, .pool_is_optional = true});
    struct reports reports =
        reports_fetch_or_die(&(struct query){.op = SB_OP_STATUS, .pool = name, .with_jobs = json});
    if (json)
        status_print_json(reports.each, reports.count);
    for (size_t i = 0; !json && i < reports.count; i++) {
        fputs(i ? "\n" : "", stdout);
        print_table(&reports.each[i], name);
    }
    return EXIT_SUCCESS;
}

const struct cli_command status_command = {
    "status", command_status, "[POOL] [--json]", "show who holds what, and who waits", NULL, false};

/* The start of the next line that begins so, or the end. */
static const char *next_line(const char *at, const char *end, const char *beginning)
{
    const char *found = memmem(at, (size_t)(end - at), beginning, strlen(beginning));
    return found ? found + 1 : end;
}

/* Prints the family at the start of what is left of the text, and leaves the rest. */
static void print_family(struct report *text, bool with_heading)
{
    const char *end = next_line(text->start, text->end, "\n# HELP ");
    const char *start = with_heading ? text->start : next_line(text->start, end, "\nslotbag_");
    fwrite(start, 1, (size_t)(end - start), stdout);
    text->start = end;
}

static int command_metrics(char **argv)
{
    cli_parse(&metrics_command, argv, &(struct cli_syntax){.takes_no_pool = true});
    /* Each daemon writes its own text; this only interleaves their families. */
    struct reports texts = reports_fetch_or_die(&(struct query){.op = SB_OP_METRICS});
    while (texts.each[0].start < texts.each[0].end)
        for (size_t i = 0; i < texts.count; i++)
            print_family(&texts.each[i], i == 0);
    return EXIT_SUCCESS;
}

const struct cli_command metrics_command = {
    "metrics", command_metrics, "", "print counters in the Prometheus text format", NULL, false};
