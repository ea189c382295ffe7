/* Comparing settings with those of a live pool. */
#ifndef SB_API_COMPARE_H
#define SB_API_COMPARE_H

#include "daemon/pool/make.h"

/*
 * Creating a pool that exists never changes it, so this says where it is not as asked: -EEXIST if
 * a difference affects safety, and else perhaps a warning. What was not asked for is no difference,
 * but for the checks of TLS, on which a caller relies without naming them.
 */
int compare_with_existing(const struct pool *pool, const struct pool_spec *spec,
                          struct sb_error *message);

/* 0 if the live pool can take on these settings. */
int compare_for_change(const struct pool *pool, const struct sb_settings *settings,
                       struct sb_error *error);

/* For a pool that has just taken its cluster's settings. Other slots are an error too. */
int compare_with_cluster(const struct pool *pool, const struct sb_settings *asked,
                         struct sb_error *message);

#endif
