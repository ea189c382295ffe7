#include "shm/waker.h"

#define TRIES 64 /* the daemon must not spin */

void sb_take_back_rescues(const struct sb_bag *bag, uint32_t since_serial)
{
    struct sb_header *header = sb_header(bag);
    uint64_t seen = atomic_load(&header->latest_rescues); /* (R) */
    for (int tries = 0; tries < TRIES; tries++) {
        uint32_t newer =
            sb_min((uint32_t)(seen >> SB_SERIAL_SHIFT) - since_serial, SB_SERIAL_SHIFT);
        uint64_t standing = seen & ((UINT64_C(1) << newer) - 1);
        if (!standing)
            return;
        if (atomic_compare_exchange_strong(&header->latest_rescues, &seen, seen & ~standing)) {
            atomic_fetch_sub(&header->counters.rescues, (uint64_t)__builtin_popcountll(standing));
            return;
        }
    }
}
