#include "daemon/api/job_history.h"

#include <string.h>
#include <sys/wait.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/job_note.h"
#include "daemon/kind/value.h"
#include "daemon/os/user_names.h"
#include "daemon/store/history.h"
#include "daemon/store/job_file.h"

#define MOMENT_NS (200 * SB_MS)
#define FIRST_ALIVE_NS SB_SECOND
#define LONGEST_ALIVE_NS (60 * SB_SECOND)

/* A job's observer_data. */
struct job {
    struct member *member;
    struct sb_job_record *record;
    struct timer saving;
    bool has_saved_start;
    int64_t last_seen_ns; /* if it ended while there was no daemon; else 0 */
};

static size_t job_count;

static int64_t last_arrival_ns;

static int64_t within(int64_t ns, int64_t least, int64_t most)
{
    ns = ns < most ? ns : most;
    return ns > least ? ns : least;
}

/* Less often as the newest job ages, so that even a short one is known to have run for a while. */
static void note_alive(struct timer *timer)
{
    if (!job_count)
        return;
    history_note_alive();
    timer_start(timer,
                within((sb_now_ns() - last_arrival_ns) / 2, FIRST_ALIVE_NS, LONGEST_ALIVE_NS));
}

static struct timer noting_alive = {.on_time = note_alive};

/* Not through the mapping, where reading a page that was never reserved could fail. */
static void read_note(const struct member *member, struct sb_job_note *note)
{
    off_t at = (off_t)(offsetof(struct sb_segment, job_notes) + member->index * sizeof(*note));
    if (pread(member->all->segment->fd, note, sizeof(*note), at) != sizeof(*note) ||
        note->incarnation != member->entry.incarnation)
        memset(note, 0, sizeof(*note));
}

struct values {
    uint32_t count;
    uint32_t length;
    char text[SB_MAX_JOB_VALUES];
};

/* As the job's SLOTBAG_VALUE has it. */
static void add_value(struct values *values, const struct pool *pool, uint32_t index)
{
    char value[SB_VALUE_SIZE];
    if (!sb_kind_traits(pool->settings.kind)->has_values)
        snprintf(value, sizeof(value), "%u", index);
    else
        value_read(&pool->segment, index, value);
    uint32_t size = (uint32_t)strlen(value) + 1;
    values->count++;
    if (values->length + size > sizeof(values->text))
        return;
    memcpy(values->text + values->length, value, size);
    values->length += size;
}

/* The words know best, but once the job has returned its slots only its note can say. */
static void list_values(struct values *values, const struct member *member,
                        const struct sb_job_note *note)
{
    struct pool *pool = pool_of(member);
    if (!pool_is_open(pool))
        return;
    const struct sb_bag *bag = pool_bag(pool);
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        if (word.has_holder && word.owner == member->index)
            add_value(values, pool, index);
    }
    uint32_t noted = sb_min(note->first_slots, SB_NOTED_SLOTS);
    if (values->count >= noted)
        return;
    values->count = values->length = 0;
    for (uint32_t i = 0; i < noted; i++)
        if (note->indexes[i] < capacity_size(&pool->capacity))
            add_value(values, pool, note->indexes[i]);
}

static void record_start(struct job *job, const struct sb_job_note *note, int64_t now)
{
    static struct values values;
    values.count = values.length = 0;
    list_values(&values, job->member, note);
    uint32_t size = job_record_size(job->record->command_length, values.length);
    struct sb_job_record *record = calloc(1, size);
    if (record) {
        memcpy(record, job->record, sizeof(*record) + job->record->command_length);
        memcpy(record->text + record->command_length, values.text, values.length);
        record->values_length = values.length;
        record->size = size;
        free(job->record);
        job->record = record;
    }
    record = job->record;
    record->state = SB_JOB_IS_RUNNING;
    record->slots = values.count;
    record->started_ns = note->stage ? within(note->wait_ended_ns, record->asked_ns, now) : now;
}

static void record_use(struct job *job, const struct sb_job_note *note)
{
    struct sb_job_record *record = job->record;
    uint32_t size = capacity_size(&pool_of(job->member)->capacity);
    record->slots =
        sb_min(note->most_slots > record->slots ? note->most_slots : record->slots, size);
    double most = record->slots * (double)(record->until_ns - record->started_ns) / SB_SECOND;
    int64_t since_ns =
        record->until_ns - within(note->changed_ns, record->started_ns, record->until_ns);
    double noted = note->slot_seconds + note->slots * (double)since_ns / SB_SECOND;
    record->slot_seconds = note->stage && noted >= 0 && noted < most ? noted : most;
}

static void update(struct job *job, const struct sb_job_note *note)
{
    struct member *member = job->member;
    int64_t now = sb_wall_ns();
    if (!job->record->started_ns &&
        (note->stage == SB_JOB_HOLDS || note->stage == SB_JOB_RETURNED || member->command.process))
        record_start(job, note, now);
    struct sb_job_record *record = job->record;
    int64_t until_ns = note->stage == SB_JOB_RETURNED  ? note->changed_ns
                       : note->stage > SB_JOB_RETURNED ? note->wait_ended_ns
                       : job->last_seen_ns             ? job->last_seen_ns
                                                       : now;
    record->until_ns =
        within(until_ns, record->started_ns ? record->started_ns : record->asked_ns, now);
    if (record->started_ns)
        record_use(job, note);
    const struct identity *shown = &member_main_process(member)->identity;
    record->pid =
        (uint32_t)(member->command.process || !shown->parent ? shown->pid : shown->parent);
    if (!*record->user)
        memcpy(record->user, user_name(record->uid).text, sizeof(record->user));
}

const struct sb_job_record *job_history_current(struct member *member)
{
    struct job *job = member->observer_data;
    if (!job || sb_job_is_final(job->record))
        return job ? job->record : NULL;
    struct sb_job_note note;
    read_note(member, &note);
    update(job, &note);
    if (job->record->started_ns && !job->has_saved_start)
        timer_start(&job->saving, 0);
    return job->record;
}

static void save(struct timer *timer)
{
    struct job *job = CONTAINER_OF(timer, struct job, saving);
    job->has_saved_start = job_history_current(job->member)->started_ns;
    timer_stop(timer);
    job_record_seal(job->record);
    job_file_write(job->member->index, job->record);
    history_append(job->record);
}

/* Takes over the record, which may be NULL. Without memory, a job has no history. */
static struct job *track(struct member *member, struct sb_job_record *record)
{
    struct job *job = record ? malloc(sizeof(*job)) : NULL;
    if (!job) {
        free(record);
        return NULL;
    }
    *job = (struct job){.member = member, .record = record, .saving.on_time = save};
    member->observer_data = job;
    job_count++;
    timer_start(&job->saving, MOMENT_NS);
    last_arrival_ns = sb_now_ns();
    timer_start(&noting_alive, FIRST_ALIVE_NS);
    return job;
}

static struct sb_job_record *new_record(const struct member *member, const char *command,
                                        uint32_t length)
{
    const struct pool *pool = pool_of(member);
    uint32_t flags = command && !command[length - 1] ? 0 : SB_JOB_COMMAND_IS_CUT;
    if (!command) {
        command = *member_own_label(member) ? member->entry.program : member->entry.label;
        length = (uint32_t)strlen(command) + 1;
    }
    struct sb_job_record *record = calloc(1, job_record_size(length, 0));
    if (!record)
        return NULL;
    *record = (struct sb_job_record){.size = job_record_size(length, 0),
                                     .asked_ns = sb_wall_ns(),
                                     .incarnation = member->entry.incarnation,
                                     .boot = job_boot(),
                                     .run_dir = job_run_dir(),
                                     .flags = flags,
                                     .uid = member->entry.uid,
                                     .pool_uid = pool->record.uid,
                                     .pool_gid = pool->record.gid,
                                     .pool_mode = (uint32_t)pool->settings.number[SB_SET_MODE],
                                     .command_length = length};
    memcpy(record->pool, pool->name, sizeof(record->pool));
    snprintf(record->label, sizeof(record->label), "%s", member_own_label(member));
    memcpy(record->text, command, length - 1);
    return record;
}

void job_history_begin(struct member *member, const char *command, uint32_t length)
{
    struct job *job =
        member_is_job(member) ? track(member, new_record(member, command, length)) : NULL;
    if (!job)
        return;
    job_record_seal(job->record);
    job_file_write(member->index, job->record);
}

void job_history_adopt(struct member *member)
{
    if (!member_is_job(member))
        return;
    struct sb_job_record *stored =
        job_file_read(member->all->pool_name, member->index, member->entry.incarnation);
    struct job *job = track(member, stored ? stored : new_record(member, NULL, 0));
    if (!job || member->process.process->state != PROCESS_EXITED ||
        member_main_process(member)->state != PROCESS_EXITED ||
        member_table_lock_is_held(member->all->table, member->index))
        return;
    SB_AUTO_CLOSE int directory = history_open();
    job->last_seen_ns =
        within(history_last_alive_ns(directory, job_run_dir()), job->record->written_ns, INT64_MAX);
}

/* A job that ends within a moment is written only once. Until then, its note has its start. */
void job_history_start(struct member *member)
{
    struct job *job = member->observer_data;
    if (job && member->command.process)
        timer_start(&job->saving, MOMENT_NS);
}

static void record_status(struct sb_job_record *record, const struct member *member,
                          const struct sb_job_note *note)
{
    struct process *command = member->command.process;
    if (note->has_status)
        record->status = note->status;
    else if (command && process_refresh(command) && command->status != SB_STATUS_UNKNOWN)
        record->status = command->status;
    else
        return;
    record->flags |= SB_JOB_HAS_STATUS;
}

static enum sb_job_state final_state(const struct member *member,
                                     const struct sb_job_record *record,
                                     const struct sb_job_note *note)
{
    if (member->entry.cancellation.is_cancelled)
        return SB_JOB_WAS_CANCELLED;
    if (member->entry.flags & MEMBER_WAS_CUT_OFF)
        return SB_JOB_PASSED_HOST_TIMEOUT;
    if (member->entry.flags & MEMBER_WAS_KILLED)
        return SB_JOB_WAS_ABANDONED;
    if (record->flags & SB_JOB_HAS_STATUS)
        return WIFSIGNALED(record->status) ? SB_JOB_WAS_KILLED : SB_JOB_HAS_EXITED;
    if (pool_of(member)->record.destroying)
        return SB_JOB_LOST_ITS_POOL;
    if (note->stage >= SB_JOB_RETURNED || (member_has_left(member) && !record->started_ns))
        return note->stage == SB_JOB_TIMED_OUT ? SB_JOB_HAS_TIMED_OUT : SB_JOB_WAS_REFUSED;
    return record->started_ns ? SB_JOB_LOST_ITS_KEEPER : SB_JOB_LEFT_THE_LINE;
}

const struct sb_job_record *job_history_end(struct member *member)
{
    struct job *job = member->observer_data;
    if (!job || sb_job_is_final(job->record))
        return job ? job->record : NULL;
    struct sb_job_note note;
    read_note(member, &note);
    update(job, &note);
    struct sb_job_record *record = job->record;
    record_status(record, member, &note);
    record->state = final_state(member, record, &note);
    if (record->state == SB_JOB_WAS_REFUSED)
        record->failure = note.failure;
    record->cancelled_by = member->entry.cancellation.uid;
    if ((job->last_seen_ns && note.stage < SB_JOB_RETURNED) ||
        (record->state == SB_JOB_LOST_ITS_POOL && record->started_ns))
        record->flags |= SB_JOB_END_IS_ESTIMATED;
    timer_stop(&job->saving);
    job_record_seal(record);
    history_append(record);
    return record;
}

void job_history_forget(struct member *member)
{
    struct job *job = member->observer_data;
    if (!job)
        return;
    if (pool_of(member)->record.destroying)
        job_history_end(member);
    if (job->saving.pending)
        save(&job->saving);
    if (!sb_job_is_final(job->record))
        history_note_alive(); /* the daemon is stopping, as it does before a reboot */
    if (--job_count == 0)
        timer_stop(&noting_alive);
    free(job->record);
    free(job);
}

uint32_t job_slots_returned_dead(const struct member *member)
{
    struct sb_job_note note;
    if (!member_is_job(member))
        return 0;
    read_note(member, &note);
    return note.stage == SB_JOB_RETURNED && note.has_status && WIFSIGNALED(note.status) ? note.slots
                                                                                        : 0;
}
