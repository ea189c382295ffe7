#include "daemon/kind/kind.h"

#include "daemon/kind/buffer.h"
#include "daemon/kind/connection.h"
#include "daemon/kind/token.h"

const struct kind_ops *kind_ops_of(enum sb_kind kind)
{
    static const struct kind_ops *const table[SB_KIND_COUNT] = {
        [SB_COUNT_POOL] = &token_ops,           [SB_BUFFER_POOL] = &buffer_ops,
        [SB_GIVEN_TOKEN_POOL] = &token_ops,     [SB_MADE_TOKEN_POOL] = &token_ops,
        [SB_CONNECTION_POOL] = &connection_ops,
    };
    return table[kind];
}
