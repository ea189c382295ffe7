/* The settings of a pool's queues, as members read them from the segment. */
#ifndef SB_POOL_QUEUE_SETTINGS_H
#define SB_POOL_QUEUE_SETTINGS_H

#include "common/settings.h"
#include "shm/bag.h"

void queue_settings_publish(const struct sb_settings *settings, const struct sb_bag *bag);

#endif
