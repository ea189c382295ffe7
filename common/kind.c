#include "common/kind.h"

#include "common/limits.h"

static const struct sb_kind_traits kinds[SB_KIND_COUNT + 1] = {
    [SB_COUNT_POOL] = {.name = "count",
                       .is_singular = true,
                       .is_fixed = true,
                       .held_until = SB_UNTIL_EXITED,
                       .needs_guard = true},
    [SB_BUFFER_POOL] = {.name = "buffers", .held_until = SB_UNTIL_STOPPED, .has_buffers = true},
    [SB_GIVEN_TOKEN_POOL] = {.name = "tokens",
                             .held_until = SB_UNTIL_EXITED,
                             .has_values = true,
                             .is_fixed = true,
                             .is_listed = true,
                             .needs_guard = true},
    [SB_MADE_TOKEN_POOL] = {.name = "tokens",
                            .held_until = SB_UNTIL_EXITED,
                            .has_values = true,
                            .is_made = true,
                            .outlasts_reboot = true,
                            .needs_guard = true},
    [SB_CONNECTION_POOL] = {.name = "connections",
                            .max_slots = SB_MAX_CONNECTIONS,
                            .held_until = SB_UNTIL_STOPPED,
                            .has_connections = true,
                            .is_made = true,
                            .discard_at_thread_end = true},
    [SB_KIND_COUNT] = {.name = "unknown", .held_until = SB_UNTIL_EXITED},
};

const struct sb_kind_traits *sb_kind_traits(enum sb_kind kind)
{
    return &kinds[(unsigned)kind < SB_KIND_COUNT ? kind : SB_KIND_COUNT];
}
