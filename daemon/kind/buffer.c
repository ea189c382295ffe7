#include "daemon/kind/buffer.h"

#include <fcntl.h>

#include "common/cleanup.h"
#include "daemon/os/task.h"
#include "shm/slot.h"
#include "shm/spare.h"

struct buffer_op {
    struct task task;
    struct kind_context *context;
    struct segment segment; /* a copy with its own descriptor, since the original may be closed */
    uint32_t index;
    bool making;
    int rc;
    struct sb_error error;
};

/* Making also frees the old pages, since the last daemon may have died before it did. */
static void work(struct task *task)
{
    struct buffer_op *op = CONTAINER_OF(task, struct buffer_op, task);
    segment_punch(&op->segment, op->index, 1);
    if (op->making)
        op->rc = segment_check_room(op->segment.stride, &op->error);
}

static enum slot_op_result result_of(const struct buffer_op *op)
{
    return op->rc < 0 ? op->context->explain(op->context, &op->error) : SLOT_OP_DONE;
}

static void on_done(struct task *task)
{
    SB_AUTO_FREE struct buffer_op *op = CONTAINER_OF(task, struct buffer_op, task);
    close(op->segment.data_fd);
    op->context->op_ended(op->context, op->index, result_of(op) == SLOT_OP_DONE);
}

static enum slot_op_result start(struct kind_context *context, uint32_t index, enum slot_op type,
                                 bool revoked)
{
    (void)revoked;
    if (!kind_bag(context))
        return SLOT_OP_DONE;
    sb_slot_mark_fresh(kind_bag(context), index); /* how a later daemon knows that it is gone */
    sb_pages_set(kind_bag(context), index, SB_PAGES_UNRESERVED);
    struct buffer_op op = {.task = {.work = work, .on_done = on_done},
                           .context = context,
                           .segment = *context->segment,
                           .index = index,
                           .making = type == SLOT_OP_MAKE};
    struct buffer_op *in_thread =
        context->segment->stride > RESERVE_IN_LOOP ? malloc(sizeof(op)) : NULL;
    if (in_thread) {
        *in_thread = op;
        in_thread->segment.data_fd = fcntl(context->segment->data_fd, F_DUPFD_CLOEXEC, 0);
        if (in_thread->segment.data_fd >= 0 && task_try_start(&in_thread->task))
            return SLOT_OP_STARTED;
        sb_close(&in_thread->segment.data_fd);
        free(in_thread);
    }
    work(&op.task);
    return result_of(&op);
}

static enum adoption adopt(struct kind_context *context, uint32_t index, struct sb_word word,
                           int64_t *age_ns)
{
    (void)index, (void)age_ns;
    bool gone = !kind_bag(context) || (word.state == SB_PARKED && word.is_fresh);
    return gone ? ADOPTED_NOTHING : ADOPTED_SOUND;
}

const struct kind_ops buffer_ops = {.start = start, .adopt = adopt};
