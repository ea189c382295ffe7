/*
 * The table of operations. A new kind of slot needs a row in common/kind.c for its traits, a file
 * here that implements ops.h, and a row in kind.c.
 */
#ifndef SB_KIND_KIND_H
#define SB_KIND_KIND_H

#include "daemon/kind/ops.h"

const struct kind_ops *kind_ops_of(enum sb_kind kind);

#endif
