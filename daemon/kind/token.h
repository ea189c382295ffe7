/*
 * Tokens and counts are made, checked, reset and destroyed by the pool's commands. A token that was
 * given rather than created is "made" by resetting it, and needs no destroying.
 *
 * The journal records each command before it starts. A later daemon waits for any command that it
 * finds there, and then destroys the token, since it cannot know what state the command left.
 *
 * A token that cannot be destroyed stays in the journal, since its server may just be down. It is
 * tried again before each `create` in its slot, and forgotten only when one of those works.
 */
#ifndef SB_KIND_TOKEN_H
#define SB_KIND_TOKEN_H

#include "daemon/kind/ops.h"

extern const struct kind_ops token_ops;

#endif
