/*
 * A buffer is destroyed by giving its memory back. Making it only checks that there is room: its
 * first holder reserves the memory, and so is the one that is charged for it.
 */
#ifndef SB_KIND_BUFFER_H
#define SB_KIND_BUFFER_H

#include "daemon/kind/ops.h"

extern const struct kind_ops buffer_ops;

#endif
