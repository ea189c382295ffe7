#include "tests/support/messages.h"

#include "shm/ring.h"

int send_number(struct slotbag *pool, int queue, int number)
{
    struct slotbag_lease lease;
    int rc = slotbag_borrow(pool, DEADLINE_MS, &lease);
    if (rc < 0)
        return rc;
    *(int *)lease.data = number;
    return slotbag_send(pool, &lease, queue, sizeof(number));
}

int number_in(const struct slotbag_lease *lease)
{
    return lease->size == sizeof(int) ? *(const int *)lease->data : -EBADMSG;
}

int receive_number(struct slotbag *pool, int queue, int timeout_ms)
{
    struct slotbag_lease lease;
    int rc = slotbag_recv(pool, queue, timeout_ms, &lease);
    if (rc < 0)
        return rc;
    int number = number_in(&lease);
    rc = slotbag_return(pool, &lease);
    return rc < 0 ? rc : number;
}

struct sb_bag map_four_queues(const char *name)
{
    struct sb_bag bag = map_segment(name);
    bag.references = sb_reference_layout_for(FOURTH + 1, sb_ring_size_for(sb_slot_count(&bag)));
    return bag;
}

long long queue_number(const char *pool, int queue, const char *field)
{
    json_t *queues = json_object_get(pool_json(pool), "queues");
    return number_field(json_array_get(queues, (size_t)queue), field);
}

int step_send_number(struct child_state *state, long number)
{
    return send_number(state->pool, FIRST, (int)number);
}

int step_receive(struct child_state *state, long queue)
{
    int rc = slotbag_recv(state->pool, (int)queue, -1, &state->leases[state->held]);
    return rc < 0 ? rc : number_in(&state->leases[state->held++]);
}

int step_send(struct child_state *state, long queue)
{
    struct slotbag_lease *lease = &state->leases[--state->held];
    return slotbag_send(state->pool, lease, (int)queue, lease->size);
}

struct child receiver(const char *pool, int queue)
{
    return child_in_line(pool, step_receive, queue);
}

void expect_only_numbers(struct slotbag *pool, int first, int last)
{
    for (int number = first; number <= last; number++)
        assert_int_equal(receive_number(pool, FIRST, 0), number);
    assert_int_equal(receive_number(pool, FIRST, 0), -EAGAIN);
}

struct step_result expect_message(struct child child, int number, uint32_t flags)
{
    struct step_result report = EXPECT_DONE(child);
    assert_int_equal(report.rc, number);
    assert_int_equal(report.flags, flags);
    return report;
}

struct child receives(int queue, int number, uint32_t flags)
{
    struct child child = child_start("p");
    child_begin(child, step_receive, queue);
    expect_message(child, number, flags);
    return child;
}
