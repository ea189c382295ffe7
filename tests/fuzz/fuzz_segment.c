/*
 * The daemon's reading of a segment. An input picks a kind of pool, and is then a list of moves:
 * a member writes to the segment, truncates it or goes, and the daemon does one of its jobs.
 */
#include <string.h>

#include "common/cleanup.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/redelivery.h"
#include "daemon/pool/sweep.h"
#include "shm/cell.h"
#include "tests/fuzz/harness.h"

#define MEMBERS 3
#define MAX_MOVES 64
#define MOST_BARRIERS 8192 /* in one of the daemon's jobs: some tens of milliseconds */

enum action {
    WRITE_HEADER,
    WRITE_QUEUED,
    WRITE_SUMMARY,
    WRITE_MARKS,
    WRITE_CELLS,
    WRITE_HINTS,
    WRITE_SLOTS,
    WRITE_WORD,
    WRITE_SEATS,
    WRITE_WATCHER,
    WRITE_QUEUE_STATES,
    WRITE_REFERENCES,
    WRITE_QUEUES,
    WRITE_WAITER,
    WRITE_BIAS,
    TRUNCATE,
    LEAVE,
    END_THREAD,
    SWEEP,
    SCAN,
    RECLAIM,
    UPDATE_CAPACITY,
    STATUS,
    JOIN,
    CHANGE,
    PAUSE,
    ACTION_COUNT,
};

struct __attribute__((packed)) move {
    uint8_t action;
    uint8_t target;
    uint64_t value;
};

/* Each as it is made, then smaller and larger. */
static const char *const kinds[][3] = {
    {"slots=70", "slots=2", "slots=130"},
    {"slots=4 size=64", "slots=1", "slots=9"},
    {"slots=4 size=64 queues=a,b", "slots=2", "slots=6"},
    {"values=a,b,c,c", "values=c,d", "values=a,1-6"},
};

struct scenario {
    const char *const *kind;
    struct pool *pool;
    struct answer members[MEMBERS];
};

/* Through the file, which unlike a mapping can be written after it has been cut short. */
static void write_at(const struct scenario *scenario, size_t offset, const void *bytes,
                     size_t length)
{
    REQUIRE(pwrite(scenario->pool->segment.fd, bytes, length, (off_t)offset) == (ssize_t)length);
}

#define CELLS offsetof(struct sb_segment, cells)
#define SEATS offsetof(struct sb_segment, seats)
#define BARRIERS offsetof(struct sb_header, counters.revocations)
#define QUEUED offsetof(struct sb_header, wait_list)

/* One that passes for a member's, which bytes alone would have to guess an incarnation for. */
static void write_waiter(const struct scenario *scenario, struct move move)
{
    static struct sb_segment scratch;
    struct sb_bag bag = {.segment = &scratch};
    const struct sb_membership *member = &scenario->members[move.target % MEMBERS].reply.membership;
    struct sb_cell_owner who = {member->member, member->incarnation, (uint32_t)(move.value >> 32)};
    size_t length = CELLS + SB_BLOCK;
    if (pread(scenario->pool->segment.fd, &scratch, length, 0) != (ssize_t)length)
        return;
    uint32_t high_water = atomic_exchange(&scratch.header.cell_high_water, SB_MAX_WAITERS);
    uint32_t queue = (uint8_t)(move.value >> 16) - 1u; /* so that 0 is a borrower */
    int cell = sb_cell_enter(&bag, who, (uint8_t)(move.value >> 8), queue, move.target & 0x80,
                             move.target & 0x40);
    if (cell >= 0)
        atomic_store(&scratch.cells[cell].signal, (uint8_t)move.value);
    atomic_store(&scratch.header.cell_high_water, high_water);
    write_at(scenario, 0, &scratch, length);
    if (cell >= 0)
        memset(&scratch.cells[cell], 0, sizeof(scratch.cells[cell]));
}

/* A seat and a slot that name each other. The value is the seat's word. */
static void write_bias(const struct scenario *scenario, struct move move)
{
    uint32_t index = move.target % 4;
    uint32_t number = move.target / 4 % 4;
    uint64_t biased = sb_word_moved(0, SB_BIASED, number);
    struct sb_seat seat = {
        .word = move.value,
        .outcome = biased,
        .biased = biased,
        .slot = index,
        .member = scenario->members[move.target / 16 % MEMBERS].reply.membership.member + 1};
    write_at(scenario, SEATS + number * sizeof(seat), &seat, sizeof(seat));
    write_at(scenario, offsetof(struct sb_header, seat_high_water), &(uint32_t){4}, 4);
    write_at(scenario, offsetof(struct sb_segment, slots) + index * sizeof(struct sb_slot), &biased,
             sizeof(biased));
}

/* The first references, or the queues and the start of their first ring. */
static void write_messages(const struct scenario *scenario, enum action action, struct move move)
{
    const struct segment *segment = &scenario->pool->segment;
    uint64_t value = move.value;
    size_t offset = move.target * sizeof(value);
    if (!segment->queue_count)
        return;
    if (action == WRITE_QUEUES) {
        REQUIRE(pwrite(segment->data_fd, &value, sizeof(value), (off_t)offset) == sizeof(value));
        return;
    }
    write_at(scenario, offsetof(struct sb_segment, queue_states.reference_high_water),
             &(uint32_t){4}, 4);
    write_at(scenario, sb_segment_size(sb_reference_first(&segment->bag)) + offset, &value,
             sizeof(value));
}

static void act_as_member(struct scenario *scenario, enum action action, struct move move)
{
    static const struct {
        size_t start;
        size_t step;
    } regions[] = {
        [WRITE_HEADER] = {0, 4},
        [WRITE_QUEUED] = {QUEUED, 2},
        [WRITE_SUMMARY] = {offsetof(struct sb_header, hint_summary), 8},
        [WRITE_MARKS] = {offsetof(struct sb_segment, member_flags), 1},
        [WRITE_CELLS] = {CELLS, 4},
        [WRITE_HINTS] = {offsetof(struct sb_segment, hints), 1},
        [WRITE_SLOTS] = {offsetof(struct sb_segment, slots), 4},
        [WRITE_WORD] = {offsetof(struct sb_segment, slots), sizeof(struct sb_slot)},
        [WRITE_SEATS] = {SEATS, 4},
        [WRITE_WATCHER] = {offsetof(struct sb_header, watcher), 0},
        [WRITE_QUEUE_STATES] = {offsetof(struct sb_segment, queue_states), 4},
    };
    const struct segment *segment = &scenario->pool->segment;
    uint64_t value = move.value;
    if (action == WRITE_WAITER)
        write_waiter(scenario, move);
    else if (action == WRITE_BIAS)
        write_bias(scenario, move);
    else if (action == WRITE_REFERENCES || action == WRITE_QUEUES)
        write_messages(scenario, action, move);
    else if (action == TRUNCATE)
        REQUIRE(ftruncate(move.target % 2 && segment->stride ? segment->data_fd : segment->fd,
                          (off_t)(value % sb_segment_size(256))) == 0);
    else
        write_at(scenario, regions[action].start + move.target * regions[action].step, &value,
                 sizeof(value));
}

static void make_move(struct scenario *scenario, struct move move)
{
    struct pool *pool = scenario->pool;
    struct answer *answer = &scenario->members[move.target % MEMBERS];
    struct member *member = member_at(&pool->members, answer->reply.membership.member);
    enum action action = move.action % ACTION_COUNT;
    switch (action) {
    case LEAVE:
        sb_close(&answer->lock);
        if (member) {
            member->has_closed = move.value % 2;
            member_make_pending(member);
        }
        harness_turn();
        break;
    case END_THREAD:
        if (member)
            reclaim_thread(member, (uint32_t)move.value, INT64_MAX, SB_SEEN_BY_EBPF);
        break;
    case SWEEP:
        sweep(pool);
        queues_sweep(pool);
        break;
    case SCAN:
        if (pool_is_open(pool))
            sb_scan_for_waiters(pool_bag(pool), &pool->sweep.unanswered);
        break;
    case RECLAIM:
        reclaim_all(pool);
        break;
    case UPDATE_CAPACITY:
        if (pool_is_open(pool))
            capacity_update(&pool->capacity);
        break;
    case STATUS:
        REQUIRE(harness_ask(SB_OP_STATUS, "", "").reply.status == 0);
        break;
    case JOIN:
        if (answer->lock < 0)
            *answer = harness_ask(SB_OP_JOIN, "own", "");
        break;
    case CHANGE:
        harness_ask(SB_OP_SET, "own", scenario->kind[move.target % SB_LENGTH(kinds[0])]);
        break;
    case PAUSE:
        harness_ask(move.target % 2 ? SB_OP_RESUME : SB_OP_PAUSE, "own", "");
        break;
    default:
        if (pool_is_open(pool))
            act_as_member(scenario, action, move);
    }
}

/* 0 if the segment is too short to say. */
static uint64_t count_barriers(const struct scenario *scenario)
{
    uint64_t count = 0;
    return pread(scenario->pool->segment.fd, &count, sizeof(count), BARRIERS) > 0 ? count : 0;
}

static void play(struct scenario *scenario, struct move move)
{
    bool is_the_daemons = move.action % ACTION_COUNT > TRUNCATE;
    uint64_t before = count_barriers(scenario);
    make_move(scenario, move);
    uint64_t after = count_barriers(scenario);
    REQUIRE(!is_the_daemons || after < before || after - before <= MOST_BARRIERS);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!size)
        return 0;
    harness_begin();
    SB_AUTO_CLOSE int bystander = harness_ask(SB_OP_JOIN, "other", "slots=1").lock;
    REQUIRE(bystander >= 0);
    struct pool *other = pool_find("other");
    uint64_t held = sb_word_grant_step(0) + SB_FREE;
    atomic_store(&sb_header(pool_bag(other))->slot_high_water, 1);
    atomic_store(sb_word_at(pool_bag(other), 0), held);

    struct scenario scenario = {.kind = kinds[data[0] % SB_LENGTH(kinds)]};
    for (size_t i = 0; i < MEMBERS; i++) {
        scenario.members[i] = harness_ask(SB_OP_JOIN, "own", scenario.kind[0]);
        REQUIRE(scenario.members[i].lock >= 0);
    }
    scenario.pool = pool_find("own");
    for (size_t i = 0; i < MAX_MOVES && i < (size - 1) / sizeof(struct move); i++) {
        struct move move;
        memcpy(&move, data + 1 + i * sizeof(move), sizeof(move));
        play(&scenario, move);
    }
    static const enum action last[] = {RECLAIM, UPDATE_CAPACITY, SWEEP, STATUS};
    for (size_t i = 0; i < SB_LENGTH(last); i++)
        play(&scenario, (struct move){.action = (uint8_t)last[i]});

    REQUIRE(pool_is_open(other) && atomic_load(sb_word_at(pool_bag(other), 0)) == held);
    for (size_t i = 0; i < MEMBERS; i++)
        sb_close(&scenario.members[i].lock);
    sb_close(&bystander);
    harness_end();
    return 0;
}

/*
 * A pool in use, with a holder, an offer, two biases and two waiters of whom one watches, and then
 * each action in turn.
 */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    harness_open();
    for (size_t kind = 0; kind < SB_LENGTH(kinds); kind++) {
        for (int action = 0; action < ACTION_COUNT; action++) {
            struct __attribute__((packed)) {
                uint8_t kind;
                struct move moves[9];
            } seed = {(uint8_t)kind,
                      {{WRITE_HEADER, offsetof(struct sb_header, slot_high_water) / 4,
                        (uint64_t)SB_CELLS_PER_BLOCK << 32 | 4},
                       {WRITE_WORD, 0, sb_word_moved(0, SB_HELD, 1)},
                       {WRITE_WORD, 1, sb_word_moved(0, SB_OFFERED, 0)},
                       {WRITE_BIAS, 2, SB_FREE},
                       {WRITE_BIAS, 16 + 4 + 3, sb_word_moved(0, SB_HELD, 1)},
                       {WRITE_WATCHER, 0, UINT64_C(1) << 32 | SB_ARMED},
                       {WRITE_WAITER, 0x80, 1 << 8 | SB_WOKEN},
                       {WRITE_WAITER, 1, 2 << 8 | SB_ARMED},
                       {(uint8_t)action, 1, 1}}};
            fuzz_seed(&seed, sizeof(seed));
        }
    }
    return 0;
}
