#include "tests/support/deliveries.h"

#include <stdatomic.h>

#include "shm/layout.h"

/* A delivery's state is its number times PHASES, plus one of these; or 0. */
enum phase {
    SENDING, /* may vanish with its sender */
    IN_TRANSIT,
    PUT_BACK,
    RECEIVED,
    SENT_ON, /* these two may still come again, if the receiver dies short of the end */
    FINISHED,
    PHASES,
};

/* The user's header of each send but the simplest. */
struct label {
    uint64_t number;
    uint64_t from;
};

// NOLINTBEGIN(bugprone-macro-parentheses): `queue` is a name that it declares
#define EACH_QUEUE(queue, queues)                                                                  \
    for (int queue = 0; queue < DELIVERY_QUEUES; queue++)                                          \
        if ((queues)&TO(queue))
// NOLINTEND(bugprone-macro-parentheses)

static struct delivered_buffer *buffer_of(struct deliveries *all, uint32_t index)
{
    assert_in_range(index, 0, DELIVERY_BUFFERS - 1);
    return &all->buffers[index];
}

/* A message has its number in each block, so that the loss of any page shows. */
static uint64_t *number_in(const struct slotbag_lease *lease, size_t block)
{
    return (uint64_t *)lease->data + block * (SB_BLOCK / sizeof(uint64_t)) + 1;
}

static size_t blocks_in(const struct slotbag_lease *lease)
{
    return lease->size < SB_BLOCK ? 1 : lease->size / SB_BLOCK;
}

static void write_number(const struct slotbag_lease *lease, uint64_t number)
{
    for (size_t block = 0; block < blocks_in(lease); block++)
        *number_in(lease, block) = number;
}

static uint64_t read_number(const struct slotbag_lease *lease)
{
    uint64_t number = *number_in(lease, 0);
    for (size_t block = 0; block < blocks_in(lease); block++)
        if (!number || *number_in(lease, block) != number)
            fail_msg("the message in slot %u has lost some of its bytes", lease->index);
    return number;
}

/* Gives the phase that it had. */
static enum phase enter(struct deliveries *all, const struct slotbag_lease *lease, int queue,
                        enum phase phase)
{
    uint64_t number = read_number(lease);
    uint64_t was =
        atomic_exchange(&buffer_of(all, lease->index)->states[queue], number * PHASES + phase);
    if (was / PHASES != number)
        fail_msg("slot %u is in queue %d as a message that nobody sent", lease->index, queue);
    return was % PHASES;
}

static bool is_sending(struct delivered_buffer *buffer, int queue)
{
    return buffer->states[queue] % PHASES == SENDING;
}

/* The masks go last, so that the next borrower can finish this after a kill. */
void deliveries_note_borrow(struct deliveries *all, const struct slotbag_lease *lease)
{
    struct delivered_buffer *buffer = buffer_of(all, lease->index);
    uint32_t never_sent = buffer->sent_to[NO_QUEUE];
    EACH_QUEUE (queue, buffer->sent_to[NO_QUEUE]) {
        never_sent = is_sending(buffer, queue) ? never_sent : 0;
    }
    EACH_QUEUE (queue, ~0U) {
        uint64_t was = atomic_exchange(&buffer->states[queue], 0);
        all->missing += was && was % PHASES < SENT_ON && !((never_sent | all->lossy) & TO(queue));
    }
    for (int from = 0; from <= NO_QUEUE; from++)
        buffer->sent_to[from] = 0;
    write_number(lease, 0);
}

static bool is_simplest(int from, uint32_t queues)
{
    return from == NO_QUEUE && __builtin_popcount(queues) == 1;
}

static void check_label(struct delivered_buffer *buffer, struct slotbag *pool,
                        const struct slotbag_lease *lease, int queue)
{
    int from = NO_QUEUE;
    while (from > 0 && !(buffer->sent_to[from] & TO(queue)))
        from--;
    struct label label = {read_number(lease), (uint64_t)from};
    size_t size = is_simplest(from, buffer->sent_to[from]) ? 0 : sizeof(label);
    struct slotbag_message message = {.size = sizeof(message)};
    ASSERT_OK(slotbag_message_of(pool, lease, &message));
    if (message.header_size != size || (size && memcmp(message.header, &label, size) != 0))
        fail_msg("the message in slot %u came with another's header", lease->index);
}

/* A send that did not happen. */
static void withdraw(struct delivered_buffer *buffer, uint32_t index, int from)
{
    EACH_QUEUE (queue, buffer->sent_to[from]) {
        if (atomic_exchange(&buffer->states[queue], 0) % PHASES != SENDING)
            fail_msg("the message in slot %u was both sent and kept", index);
    }
    buffer->sent_to[from] = 0;
}

void deliveries_note_receive(struct deliveries *all, struct slotbag *pool,
                             const struct slotbag_lease *lease, int queue)
{
    struct delivered_buffer *buffer = buffer_of(all, lease->index);
    if (all->ended & TO(queue))
        fail_msg("a message came after the end of its stream");
    if (enter(all, lease, queue, RECEIVED) >= RECEIVED && !(lease->flags & SLOTBAG_REDELIVERED))
        fail_msg("the message in slot %u came twice", lease->index);
    withdraw(buffer, lease->index, queue);
    check_label(buffer, pool, lease, queue);
}

void deliveries_note_end(struct deliveries *all, int queue)
{
    all->ended |= TO(queue);
}

void deliveries_note_finished(struct deliveries *all, const struct slotbag_lease *lease, int queue)
{
    assert_int_equal(enter(all, lease, queue, FINISHED), RECEIVED);
}

void deliveries_note_put_back(struct deliveries *all, const struct slotbag_lease *lease, int queue)
{
    assert_int_equal(enter(all, lease, queue, PUT_BACK), RECEIVED);
}

int deliveries_send(struct deliveries *all, struct slotbag *pool, struct slotbag_lease *lease,
                    int from, uint32_t queues, int timeout_ms)
{
    struct delivered_buffer *buffer = buffer_of(all, lease->index);
    if (from == NO_QUEUE)
        write_number(lease, ++all->sent);
    struct label label = {read_number(lease), (uint64_t)from};
    uint64_t sending = label.number * PHASES + SENDING;
    int list[DELIVERY_QUEUES];
    size_t count = 0;
    buffer->sent_to[from] = queues;
    EACH_QUEUE (queue, queues) {
        buffer->states[queue] = sending;
        list[count++] = queue;
    }
    if (from != NO_QUEUE)
        assert_int_equal(enter(all, lease, from, SENT_ON), RECEIVED);

    struct slotbag_message message = {.size = sizeof(message),
                                      .length = lease->size,
                                      .header = &label,
                                      .header_size = is_simplest(from, queues) ? 0 : sizeof(label)};
    int rc = !message.header_size && timeout_ms < 0
                 ? slotbag_send(pool, lease, list[0], lease->size)
                 : slotbag_send_message(pool, lease, list, count, &message, timeout_ms);
    if (rc < 0 && from != NO_QUEUE)
        enter(all, lease, from, RECEIVED);
    if (rc < 0)
        withdraw(buffer, lease->index, from);
    for (size_t i = 0; rc == 0 && i < count; i++)
        atomic_compare_exchange_strong(&buffer->states[list[i]], &(uint64_t){sending},
                                       sending - SENDING + IN_TRANSIT);
    return rc;
}

int deliveries_send_again(struct deliveries *all, struct slotbag *pool, struct slotbag_lease *lease,
                          int queue, int timeout_ms)
{
    struct slotbag_message message = {.size = sizeof(message)};
    ASSERT_OK(slotbag_message_of(pool, lease, &message));
    deliveries_note_put_back(all, lease, queue);
    int rc = slotbag_send_message(pool, lease, &queue, 1, &message, timeout_ms);
    if (rc < 0)
        enter(all, lease, queue, RECEIVED);
    return rc;
}

bool deliveries_is_in_transit(struct deliveries *all, uint32_t buffer, int queue)
{
    return buffer_of(all, buffer)->states[queue] % PHASES == IN_TRANSIT;
}
