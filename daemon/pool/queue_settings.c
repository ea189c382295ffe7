#include "daemon/pool/queue_settings.h"

#include "common/values.h"
#include "shm/cell.h"

void queue_settings_publish(const struct sb_settings *settings, const struct sb_bag *bag)
{
    if (!bag->queue_count)
        return;
    struct sb_queue_states *states = &bag->segment->queue_states;
    atomic_store(&states->redeliver, (uint32_t)settings->number[SB_SET_REDELIVER]);
    atomic_store(&states->drops_dead_letters,
                 settings->number[SB_SET_DEAD_LETTERS] == SB_DROP_DEAD_LETTERS);
    struct sb_values names = {.rest = settings->text[SB_SET_QUEUES]};
    struct sb_error ignored;
    for (uint32_t queue = 0; queue < bag->queue_count && sb_values_next(&names, &ignored) == 1;
         queue++) {
        struct sb_queue_state *state = &states->of[queue];
        uint32_t max_depth = sb_queue_bound(settings, SB_SET_MAX_DEPTH, names.value);
        atomic_store(&state->keep_latest,
                     sb_queue_bound(settings, SB_SET_KEEP_LATEST, names.value));
        /* (W): a sender sees the new bound when it scans, or is woken here. */
        if (atomic_exchange(&state->max_depth, max_depth) != max_depth)
            sb_cells_wake_receiver(bag, queue + SB_ROOM);
    }
}
