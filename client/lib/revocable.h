/*
 * A made token can be revoked and replaced under a living holder, whose lease must then go on
 * naming the old one. So in such a pool a lease has its own copy of its value.
 */
#ifndef SB_LIB_REVOCABLE_H
#define SB_LIB_REVOCABLE_H

#include "client/lib/handle.h"

/* NULL if there is no memory. */
const char *sb_value_keep(struct sb_handle *handle, struct sb_grant grant, const char *value);
void sb_value_drop(struct sb_handle *handle, uint32_t index, uint64_t granted);
void sb_values_drop_all(struct sb_handle *handle);

#endif
