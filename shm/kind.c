#include "shm/kind.h"

static const struct sb_kind_traits kinds[SB_KIND_COUNT + 1] = {
    [SB_COUNT_POOL] = {"count", SB_UNTIL_EXITED, .needs_guard = true},
    [SB_BUFFER_POOL] = {"buffers", SB_UNTIL_STOPPED},
    [SB_GIVEN_TOKEN_POOL] = {"tokens", SB_UNTIL_EXITED, .has_values = true, .needs_guard = true},
    [SB_MADE_TOKEN_POOL] = {"tokens", SB_UNTIL_EXITED, .has_values = true, .needs_guard = true},
    [SB_CONNECTION_POOL] = {"connections", SB_UNTIL_STOPPED, .discard_at_thread_end = true},
    [SB_KIND_COUNT] = {"unknown", SB_UNTIL_EXITED},
};

const struct sb_kind_traits *sb_kind_traits(enum sb_kind kind)
{
    return &kinds[(unsigned)kind < SB_KIND_COUNT ? kind : SB_KIND_COUNT];
}
