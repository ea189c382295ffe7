#include "tests/support/recording.h"

void recording_add(struct recording *recording, const struct stepper *stepper, struct extent code)
{
    assert_in_range(recording->length, 0, RECORDING_LIMIT - 1);
    struct recording_step step = {.offset = stepper->pc - code.start,
                                  .in_code = stepper->pc >= code.start && stepper->pc < code.end,
                                  .first_after = recording->length};
    while (step.first_after > 0 && recording->steps[step.first_after - 1].offset != step.offset)
        step.first_after--;
    recording->steps[recording->length++] = step;
}

/* The furthest step that one breakpoint reaches, or `from` if there is none. */
static size_t next_hop(const struct recording *recording, size_t from, size_t to)
{
    while (to > from && !(recording->steps[to].in_code && recording->steps[to].first_after <= from))
        to--;
    return to;
}

bool recording_replay(const struct recording *recording, struct stepper *stepper,
                      struct extent code, size_t from, size_t to)
{
    for (size_t at = from; at < to;) {
        size_t hop = next_hop(recording, at, to);
        if (hop > at ? !stepper_run_to(stepper, code.start + recording->steps[hop].offset)
                     : !stepper_step(stepper))
            return false;
        at = hop > at ? hop : at + 1;
    }
    return !recording->steps[to].in_code || stepper->pc == code.start + recording->steps[to].offset;
}
