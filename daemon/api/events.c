#include "daemon/api/events.h"

#include "common/text.h"
#include "daemon/api/death_log.h"
#include "daemon/api/tracing.h"
#include "daemon/os/log.h"
#include "daemon/pool/observer.h"

static void log_overlong_lease(struct member *holder, uint32_t index, int64_t held_ns,
                               enum overlong_action action)
{
    static const char *const actions[] = {
        [OVERLONG_REPORTED] = "a leak?",
        [OVERLONG_REVOKED] = "abandoned, so the slot is destroyed and replaced",
        [OVERLONG_HOLDER_KILLED] = "abandoned, so it is killed",
        [OVERLONG_KILL_FAILED] = "abandoned, but it cannot be killed"};
    process_refresh(holder->process.process);
    log_line("pool %s: %s has held slot %u for %s; %s", pool_of(holder)->name,
             member_name(holder).text, index, sb_time_text(held_ns).text, actions[action]);
}

void events_listen(void)
{
    pool_observer = (struct pool_observer){.member_joined = tracing_member,
                                           .member_ended = death_log_member,
                                           .thread_died = death_log_thread,
                                           .waiter_died = tracing_dead_waiter,
                                           .reclaiming_slot = tracing_reclaim,
                                           .lease_is_overlong = log_overlong_lease};
}
