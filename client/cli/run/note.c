#include "client/cli/run/note.h"

#include <string.h>

#include "client/cli/cli.h"
#include "common/clock.h"

static struct sb_job_note unshared; /* until the join, or if the segment has no room */
static struct sb_job_note *note = &unshared;

void job_describe(struct job *job, const char *label)
{
    char *room = job->join.request.label;
    if (strlen(label) >= SB_NAME_SIZE)
        cli_die_of_usage("--label: it has %zu bytes, and the limit is %u", strlen(label),
                         SB_NAME_SIZE - 1);
    memcpy(room, label, strlen(label) + 1);

    static char words[SB_MAX_COMMAND];
    size_t used = 0;
    for (char **word = job->command; *word; word++) {
        char *end = memccpy(words + used, *word, '\0', sizeof(words) - used);
        used = end ? (size_t)(end - words) : sizeof(words);
        if (!end) {
            words[used - 1] = '.'; /* the lack of a last NUL says that it was cut */
            break;
        }
    }
    job->join.command = (struct iovec){words, used};
}

void job_note_joined(const struct job *job)
{
    struct sb_job_note *shared = sb_job_note(job->pool);
    if (!shared)
        return;
    note = shared;
    note->incarnation = job->membership.incarnation;
}

void job_note_timed_out(void)
{
    note->wait_ended_ns = sb_wall_ns();
    note->stage = SB_JOB_TIMED_OUT;
}

void job_note_failure(enum sb_job_failure failure)
{
    note->failure = failure;
}

void job_note_started(const struct job *job)
{
    note->wait_ended_ns = note->changed_ns = sb_wall_ns();
    note->slots = note->most_slots = note->first_slots = (uint32_t)job->lease_count;
    for (uint32_t i = 0; i < sb_min(note->slots, SB_NOTED_SLOTS); i++)
        note->indexes[i] = job->leases[i].index;
    note->stage = SB_JOB_HOLDS;
}

void job_note_holding(size_t count)
{
    int64_t now = sb_wall_ns();
    note->slot_seconds += note->slots * (double)(now - note->changed_ns) / SB_SECOND;
    note->changed_ns = now;
    note->slots = (uint32_t)count;
    if (note->slots > note->most_slots)
        note->most_slots = note->slots;
}

void job_note_status(int status)
{
    note->status = status;
    note->has_status = true;
}

void job_note_returning(void)
{
    job_note_holding(note->slots);
    note->stage = SB_JOB_RETURNED;
}
