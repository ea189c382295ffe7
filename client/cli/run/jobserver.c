#include "client/cli/run/jobserver.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/param.h>

#include "client/cli/cli.h"
#include "client/cli/run/build_tools.h"
#include "client/cli/run/command.h"
#include "client/cli/run/note.h"
#include "client/cli/run/token_feed.h"

static struct {
    struct job *job; /* NULL unless this is a keeper that has made the FIFOs */
    char pool[PATH_MAX + SB_NAME_SIZE];
    pthread_t feeder;
    bool is_feeding;
} jobserver;

static void export_or_die(const struct job *job, unsigned slots)
{
    if (!token_pipes_export(&job->pipes, jobserver.pool, slots))
        cli_die("cannot give '%s' the jobserver at %s: %m", job->command[0], job->pipes.path);
}

static _Noreturn void run_on_recipes_slot(const struct job *job)
{
    if (job->lease_count > 1)
        cli_die("this runs inside a --jobserver build of '%s', which may hold every slot, so "
                "waiting for %zu might never end",
                job->join.request.name, job->lease_count);
    if (job->has_jobserver) /* make may have closed its descriptors for this recipe */
        export_or_die(job, 1);
    execvp(job->command[0], job->command);
    _exit(command_explain(job->command[0], errno));
}

void jobserver_prepare(struct job *job)
{
    job->pipes.offered = job->pipes.returned = -1;
    snprintf(jobserver.pool, sizeof(jobserver.pool), "%s/%s", job->join.run_dir.path,
             job->join.request.name);
    if (job->has_jobserver && job->lease_count > MAX_TOKENS)
        cli_die_of_usage("--take: a build can have at most %u slots", MAX_TOKENS);
    if (job->has_jobserver)
        check_build_tool(job->command);
    if (token_pipes_inherit(&job->pipes, jobserver.pool))
        run_on_recipes_slot(job);
    if (job->has_jobserver)
        token_pipes_name(&job->pipes);
}

void jobserver_check_pool(const struct job *job)
{
    const struct sb_kind_traits *kind = sb_kind_traits((enum sb_kind)job->membership.kind);
    if (!job->has_jobserver || !(kind->has_values || kind->has_buffers || kind->has_connections))
        return;
    job_note_failure(SB_JOB_NO_JOBSERVER);
    slotbag_close(job->pool);
    cli_die("--jobserver needs a pool that has only `slots`, since a recipe is not told which slot "
            "it has; '%s' has %s",
            job->join.request.name,
            kind->has_values    ? "values"
            : kind->has_buffers ? "buffers"
                                : "connections");
}

bool jobserver_open(struct job *job)
{
    if (!job->has_jobserver)
        return true;
    jobserver.job = job;
    if (token_pipes_make(&job->pipes)) {
        token_feed_init(job);
        return true;
    }
    cli_say("cannot make the jobserver's FIFO %s: %m; set TMPDIR to another directory",
            job->pipes.path);
    return false;
}

void jobserver_export(const struct job *job)
{
    if (job->has_jobserver)
        export_or_die(job, MIN(sb_pool_slot_limit(job->pool), MAX_TOKENS));
}

void jobserver_start(void)
{
    if (!jobserver.job)
        return;
    errno = pthread_create(&jobserver.feeder, NULL, token_feed_run, NULL);
    jobserver.is_feeding = errno == 0;
    if (!jobserver.is_feeding)
        cli_say("the build will run one job at a time, as the jobserver cannot start: %m");
}

void jobserver_note_command_ended(void)
{
    if (jobserver.is_feeding)
        token_feed_set_stage(jobserver.feeder, FEED_LEFTOVERS);
}

void jobserver_close(void)
{
    if (!jobserver.job)
        return;
    if (jobserver.is_feeding) {
        token_feed_set_stage(jobserver.feeder, FEED_FINISHED);
        pthread_join(jobserver.feeder, NULL);
    }
    token_feed_return_all();
    token_pipes_remove(&jobserver.job->pipes);
}

static void *pass_tokens_round(void *argument)
{
    const struct token_pipes *pipes = argument;
    for (;;)
        if (is_readable(pipes->returned, -1))
            tokens_write(pipes->offered, tokens_read(pipes->returned, MAX_TOKENS));
    return NULL;
}

void jobserver_take_over(struct job *job)
{
    if (job->has_jobserver && token_pipes_open(&job->pipes))
        pthread_create(&jobserver.feeder, NULL, pass_tokens_round, &job->pipes);
}

void jobserver_remove(const struct job *job)
{
    if (job->has_jobserver)
        token_pipes_remove(&job->pipes);
}
