#include "shm/room.h"

#include <sys/param.h>

#include "shm/ring.h"

struct room {
    uint64_t admitted; /* as it was read */
    uint64_t end;
    uint32_t left;
};

/* The head is read last: it only rises, so a full queue was full at that moment. */
static struct room measure(const struct sb_bag *bag, uint32_t queue)
{
    struct room room = {.admitted = atomic_load(&sb_queue_state_of(bag, queue)->admitted)};
    uint64_t tail = atomic_load(&bag->queues[queue].tail);
    struct sb_queued first = {0};
    sb_ring_find_head(bag, queue, &first);
    room.end = MAX(MAX(room.admitted, tail), first.position);
    uint64_t used = room.end - first.position;
    uint32_t bound = sb_room_bound(bag, queue);
    room.left = !bound ? UINT32_MAX : used < bound ? bound - (uint32_t)used : 0;
    return room;
}

uint32_t sb_room_left(const struct sb_bag *bag, uint32_t queue)
{
    return sb_room_bound(bag, queue) ? measure(bag, queue).left : UINT32_MAX;
}

bool sb_room_take(const struct sb_bag *bag, uint32_t queue)
{
    _Atomic uint64_t *admitted = &sb_queue_state_of(bag, queue)->admitted;
    for (struct room room; (room = measure(bag, queue)).left;)
        if (atomic_compare_exchange_strong(admitted, &room.admitted, room.end + 1))
            return true;
    return false;
}

void sb_room_give_back(const struct sb_bag *bag, uint32_t queue)
{
    _Atomic uint64_t *admitted = &sb_queue_state_of(bag, queue)->admitted;
    uint64_t seen = atomic_load(admitted);
    while (seen > atomic_load(&bag->queues[queue].tail) &&
           !atomic_compare_exchange_strong(admitted, &seen, seen - 1)) {
    }
    sb_room_made(bag, queue);
}

void sb_room_repair(const struct sb_bag *bag, uint32_t queue)
{
    struct sb_queue_state *state = sb_queue_state_of(bag, queue);
    uint64_t admitted = atomic_load(&state->admitted);
    uint64_t tail = atomic_load(&bag->queues[queue].tail);
    uint64_t before = atomic_exchange(&state->admitted_at_sweep, admitted > tail ? admitted : 0);
    if (admitted > tail && admitted == before &&
        atomic_compare_exchange_strong(&state->admitted, &admitted, tail))
        sb_room_made(bag, queue);
}
