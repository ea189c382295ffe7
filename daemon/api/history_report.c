#include "daemon/api/history_report.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/job_note.h"
#include "daemon/api/job_history.h"
#include "daemon/os/task.h"
#include "daemon/os/user_names.h"
#include "daemon/store/history.h"
#include "daemon/store/job_file.h"

#define MOST_READERS 4u /* each may take as much memory as the history has bytes */
#define MOST_NAMELESS 256u
#define SLOW_DISK_NS (60 * SB_SECOND)

struct pool_access {
    char name[SB_NAME_SIZE];
    bool may_see;
};

/* All that the thread touches, since it may outlive the request. */
struct reader {
    struct blocking_task task;
    struct request *request; /* only for the loop */
    struct peer peer;        /* with a socket of its own */
    char only[SB_NAME_SIZE];
    int directory;
    FILE *out;
    int rc;
    int64_t began_ns;
    uint32_t run_dir;
    struct sb_history_head head;
    bool has_last_access; /* most records are like the one before */
    bool last_could_see;
    uint32_t last_access[3];
    uint32_t nameless_count;
    uid_t nameless[MOST_NAMELESS];
    LIST_ENTRY(reader) link;
    size_t pool_count;
    struct pool_access pools[]; /* by name */
};

static LIST_HEAD(, reader) readers;

static int compare_names(const void *name, const void *pool)
{
    return strcmp(name, ((const struct pool_access *)pool)->name);
}

static const struct pool_access *find_pool(const struct reader *reader, const char *name)
{
    return bsearch(name, reader->pools, reader->pool_count, sizeof(reader->pools[0]),
                   compare_names);
}

static bool may_see(struct reader *reader, const struct sb_job_record *job)
{
    const uint32_t access[] = {job->pool_uid, job->pool_gid, job->pool_mode};
    if (!reader->has_last_access || memcmp(access, reader->last_access, sizeof(access)) != 0)
        reader->last_could_see =
            peer_has_access(&reader->peer, job->pool_uid, job->pool_gid, job->pool_mode, MAY_SEE);
    memcpy(reader->last_access, access, sizeof(access));
    reader->has_last_access = true;
    const struct pool_access *now = find_pool(reader, job->pool);
    return reader->last_could_see &&
           (now ? now->may_see : job->uid == reader->peer.uid || peer_owns_daemon(&reader->peer));
}

static void note_nameless(struct reader *reader, uid_t uid)
{
    for (uint32_t i = 0; i < reader->nameless_count; i++)
        if (reader->nameless[i] == uid)
            return;
    if (reader->nameless_count < MOST_NAMELESS)
        reader->nameless[reader->nameless_count++] = uid;
}

static void put(struct reader *reader, const struct sb_job_record *job)
{
    if ((*reader->only && strcmp(reader->only, job->pool) != 0) || !may_see(reader, job))
        return;
    fwrite(job, job->size, 1, reader->out);
    reader->head.record_bytes += job->size;
    if (!*job->user)
        note_nameless(reader, job->uid);
    if (job->state == SB_JOB_WAS_CANCELLED)
        note_nameless(reader, job->cancelled_by);
}

/* If the job has a better record, live or final, the client takes that. */
static void put_stored(struct sb_job_record *job, void *context)
{
    struct reader *reader = context;
    bool is_of_this_boot = job->boot == job_boot();
    if (!sb_job_is_final(job) && !(is_of_this_boot && job->written_ns >= reader->began_ns)) {
        int64_t alive_ns = job->run_dir == reader->run_dir
                               ? 0
                               : history_last_alive_ns(reader->directory, job->run_dir);
        if (alive_ns > job->until_ns) {
            job->slot_seconds += job->slots * (double)(alive_ns - job->until_ns) / SB_SECOND;
            job->until_ns = alive_ns;
        }
        job->state = is_of_this_boot ? SB_JOB_WAS_LOST : SB_JOB_WAS_CUT_OFF;
        job->flags |= SB_JOB_END_IS_ESTIMATED;
    }
    put(reader, job);
}

static void put_what_is_in_memory(struct reader *reader)
{
    for (const struct sb_job_record *job = NULL; (job = history_next_unwritten(job));)
        if (sb_job_is_final(job))
            put(reader, job);
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        for (struct member *member = member_next(&pool->members, 0); member;
             member = member_next(member->all, member->index + 1)) {
            const struct sb_job_record *job = job_history_current(member);
            if (job)
                put(reader, job);
        }
    }
}

static void read_files(struct blocking_task *task)
{
    struct reader *reader = CONTAINER_OF(task, struct reader, task);
    if (reader->directory >= 0)
        reader->rc = history_read(reader->directory, reader->only, put_stored, reader);
    else if (reader->directory != -ENOENT)
        reader->rc = reader->directory;
}

static int answer(struct reader *reader)
{
    struct request *request = reader->request;
    if (reader->rc < 0)
        sb_fail(&reader->head.trouble, 0, "cannot read all of the history: %s",
                strerrordesc_np(-reader->rc));
    for (uint32_t i = 0; i < reader->nameless_count; i++) {
        struct sb_history_user user = {.uid = reader->nameless[i]};
        memcpy(user.name, user_name(user.uid).text, sizeof(user.name));
        fwrite(&user, sizeof(user), 1, reader->out);
    }
    if (user_names_are_coming())
        return REFUSE(request, SB_TRY_AGAIN, "the daemon is looking up users' names");
    if (fseek(reader->out, 0, SEEK_SET) < 0 ||
        fwrite(&reader->head, sizeof(reader->head), 1, reader->out) != 1 ||
        fflush(reader->out) != 0 || ferror(reader->out))
        return sb_fail_errno(&request->reply.message, "the daemon cannot write a report");
    return request_answer_with(request, (int[]){fileno(reader->out), -1, -1, -1});
}

static void on_read(struct blocking_task *task, bool timed_out)
{
    struct reader *reader = CONTAINER_OF(task, struct reader, task);
    struct request *request = reader->request;
    request_finish(request, timed_out ? REFUSE(request, -ETIMEDOUT,
                                               "reading the history from disk took too long")
                                      : answer(reader));
}

static void free_reader(struct blocking_task *task)
{
    SB_AUTO_FREE struct reader *reader = CONTAINER_OF(task, struct reader, task);
    if (reader->out)
        fclose(reader->out);
    sb_close(&reader->directory);
    sb_close(&reader->peer.socket);
    LIST_REMOVE(reader, link);
    history_end_reading();
}

/* One at a time for each user, so that one cannot keep out the rest. */
static bool has_room_for(const struct peer *peer)
{
    unsigned count = 0;
    const struct reader *reader = NULL;
    LIST_FOREACH (reader, &readers, link)
        count += reader->peer.uid == peer->uid ? MOST_READERS : 1;
    return count < MOST_READERS;
}

static struct reader *new_reader(struct request *request)
{
    struct reader *reader = calloc(1, sizeof(*reader) + pool_count * sizeof(reader->pools[0]));
    if (!reader)
        return NULL;
    reader->task =
        (struct blocking_task){.work = read_files, .on_done = on_read, .release = free_reader};
    reader->request = request;
    reader->peer = request->peer;
    reader->peer.socket = fcntl(request->peer.socket, F_DUPFD_CLOEXEC, 0);
    memcpy(reader->only, request->head.name, sizeof(reader->only));
    reader->directory = history_open();
    reader->began_ns = sb_wall_ns();
    reader->run_dir = job_run_dir();
    const struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        if (pool_is_destroyed(pool))
            continue;
        struct pool_access *access = &reader->pools[reader->pool_count++];
        memcpy(access->name, pool->name, sizeof(access->name));
        access->may_see = peer_may(&request->peer, pool, MAY_SEE);
    }
    const struct pool_access *named = find_pool(reader, reader->only);
    reader->head = (struct sb_history_head){.knows_pool = named && named->may_see,
                                            .trouble = history_trouble()};
    LIST_INSERT_HEAD(&readers, reader, link);
    history_begin_reading();
    return reader;
}

int serve_history(struct request *request)
{
    if (!has_room_for(&request->peer) || user_names_are_coming())
        return REFUSE(request, SB_TRY_AGAIN, "the daemon is busy reading the history");
    struct reader *reader = new_reader(request);
    if (!reader)
        return REFUSE(request, -ENOMEM, "the daemon is out of memory");
    SB_AUTO_CLOSE int file = memfd_create("slotbag-history", MFD_CLOEXEC);
    if (reader->peer.socket >= 0 && file >= 0 && (reader->out = fdopen(file, "w"))) {
        sb_take_fd(&file);
        fwrite(&reader->head, sizeof(reader->head), 1, reader->out);
        put_what_is_in_memory(reader);
        if (blocking_task_start(&reader->task, SLOW_DISK_NS))
            return ANSWERED;
    }
    int rc = sb_fail_errno(&request->reply.message, "the daemon cannot read the history");
    free_reader(&reader->task);
    return rc;
}
