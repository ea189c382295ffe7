/*
 * A buffer is destroyed by giving its memory back. Making it only checks that there is room: its
 * first holder reserves the memory, and so is the one that is charged for it.
 */
#include <fcntl.h>

#include "common/cleanup.h"
#include "daemon/os/task.h"
#include "daemon/pool/lifecycle.h"
#include "shm/spare.h"

struct buffer_chore {
    struct task task;
    struct lifecycle *life;
    struct segment segment; /* a copy with its own descriptor, since the pool may be shut */
    uint32_t index;
    bool making;
    int rc;
    struct sb_error error;
};

/* Making punches too: a daemon may have been killed between the two. */
static void work(struct task *task)
{
    struct buffer_chore *chore = CONTAINER_OF(task, struct buffer_chore, task);
    segment_punch(&chore->segment, chore->index, 1);
    if (chore->making)
        chore->rc = segment_check_room(chore->segment.stride, &chore->error);
}

static enum chore_result result_of(const struct buffer_chore *chore)
{
    return chore->rc < 0 ? lifecycle_explain(chore->life, &chore->error) : CHORE_DONE;
}

static void on_done(struct task *task)
{
    SB_AUTO_FREE struct buffer_chore *chore = CONTAINER_OF(task, struct buffer_chore, task);
    close(chore->segment.data_fd);
    lifecycle_chore_done(chore->life, chore->index, result_of(chore) == CHORE_DONE);
}

static enum chore_result start(struct lifecycle *life, uint32_t index, enum stage stage)
{
    struct pool *pool = life->pool;
    if (!pool_is_open(pool))
        return CHORE_DONE;
    sb_slot_refresh(&pool->segment.bag, index); /* how a later daemon knows that it is gone */
    sb_pages_mark_unreserved(&pool->segment.bag, index);
    struct buffer_chore chore = {.task = {.work = work, .on_done = on_done},
                                 .life = life,
                                 .segment = pool->segment,
                                 .index = index,
                                 .making = stage == STAGE_MAKING};
    struct buffer_chore *apart =
        pool->segment.stride > RESERVE_IN_LOOP ? malloc(sizeof(chore)) : NULL;
    if (apart) {
        *apart = chore;
        apart->segment.data_fd = fcntl(pool->segment.data_fd, F_DUPFD_CLOEXEC, 0);
        if (apart->segment.data_fd >= 0 && task_try_start(&apart->task))
            return CHORE_STARTED;
        sb_close(&apart->segment.data_fd);
        free(apart);
    }
    work(&chore.task);
    return result_of(&chore);
}

static void adopt(struct lifecycle *life, uint32_t index, uint64_t word)
{
    bool gone = sb_word_state(word) == SB_PARKED && word & SB_FRESH;
    if (pool_is_open(life->pool) && !gone)
        lifecycle_adopt_sound(life, index, word, 0);
}

const struct maker buffer_maker = {.start = start, .adopt = adopt};
