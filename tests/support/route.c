#include "tests/support/route.h"

void route_add(struct route *route, const struct stepper *stepper, struct extent code)
{
    assert_in_range(route->length, 0, ROUTE_LIMIT - 1);
    struct route_step step = {.offset = stepper->pc - code.start,
                              .in_code = stepper->pc >= code.start && stepper->pc < code.end,
                              .first_after = route->length};
    while (step.first_after > 0 && route->steps[step.first_after - 1].offset != step.offset)
        step.first_after--;
    route->steps[route->length++] = step;
}

/* The furthest step that one breakpoint reaches, or `from` if there is none. */
static size_t next_hop(const struct route *route, size_t from, size_t to)
{
    while (to > from && !(route->steps[to].in_code && route->steps[to].first_after <= from))
        to--;
    return to;
}

bool route_follow(const struct route *route, struct stepper *stepper, struct extent code,
                  size_t from, size_t to)
{
    for (size_t at = from; at < to;) {
        size_t hop = next_hop(route, at, to);
        if (hop > at ? !stepper_run_to(stepper, code.start + route->steps[hop].offset)
                     : !stepper_step(stepper))
            return false;
        at = hop > at ? hop : at + 1;
    }
    return !route->steps[to].in_code || stepper->pc == code.start + route->steps[to].offset;
}
