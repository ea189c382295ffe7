/* Drivers, as threads or as actors, that borrow in every way and notice a slot with two holders. */
#ifndef TEST_TRAFFIC_H
#define TEST_TRAFFIC_H

#include "tests/support/actor.h"

#define TRAFFIC_DRIVERS 6
#define TRAFFIC_SLOTS 3

struct traffic {
    _Atomic bool over;
    _Atomic uint32_t drivers;
    _Atomic uint64_t grants[TRAFFIC_DRIVERS];
    _Atomic bool taken[TRAFFIC_SLOTS];
    struct actor actors[TRAFFIC_DRIVERS];
};

/* Makes the pool "busy", whose buffers each count their grants. */
struct traffic *traffic_prepare(const char *fairness);

/* One driver, until `over`: 0, -EALREADY for a slot that had a holder, or a call's failure. */
int traffic_drive(struct traffic *traffic, struct slotbag *pool);

void traffic_start_actors(struct traffic *traffic);
void traffic_stop_actors(struct traffic *traffic);

/* Returns when each driver has had this many more grants. */
void traffic_await(struct traffic *traffic, uint64_t grants);

/* After the drivers have ended: the pool is whole, and no write to a buffer was lost. */
void traffic_audit(struct traffic *traffic);

#endif
