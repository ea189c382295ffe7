#include "tests/support/messages.h"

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
