#include "client/cli/find_pool.h"

#include <string.h>

#include "client/cli/cli.h"
#include "client/cli/report.h"
#include "common/text.h"

#define ASK_MS 1000

struct sb_guess cli_guess_pool(const char *typed)
{
    struct sb_guess guess = {""};
    struct reports reports;
    reports_fetch(&(struct query){.op = SB_OP_STATUS, .timeout_ms = ASK_MS, .never_start = true},
                  &reports, &(struct sb_error){""});
    for (size_t i = 0; i < reports.count; i++)
        for (struct pool_report part = {0}; report_next_pool(&reports.each[i], &part);)
            sb_guess(&guess, typed, strlen(typed), part.pool->name);
    reports_free(&reports);
    return guess;
}

struct sb_call cli_call_for(const char *pool, enum sb_op op)
{
    struct sb_call call;
    struct sb_error error;
    int rc = sb_call_existing(&call, op, pool, &error);
    if (rc < 0)
        cli_die("%s%s", error.text, rc == -ENOENT ? cli_guess_pool(pool).text : "");
    return call;
}
