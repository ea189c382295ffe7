/*
 * The daemon's reading of a segment. An input picks a kind of pool, and is then a list of moves:
 * a member writes to the segment, truncates it or goes, and the daemon does one of its jobs.
 */
#include <string.h>

#include "common/cleanup.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/supply.h"
#include "daemon/pool/sweep.h"
#include "shm/cell.h"
#include "tests/fuzz/rig.h"

#define MEMBERS 3
#define MAX_MOVES 64

enum action {
    WRITE_HEADER,
    WRITE_QUEUED,
    WRITE_SUMMARY,
    WRITE_MARKS,
    WRITE_CELLS,
    WRITE_HINTS,
    WRITE_SLOTS,
    WRITE_WORD,
    WRITE_WAITER,
    TRUNCATE,
    LEAVE,
    END_THREAD,
    SWEEP,
    PATROL,
    SETTLE,
    SUPPLY,
    STATUS,
    JOIN,
    CHANGE,
    PAUSE,
    ACTION_COUNT,
};

struct __attribute__((packed)) move {
    uint8_t action;
    uint8_t run_dir;
    uint64_t value;
};

/* Each as it is made, then smaller and larger. */
static const char *const kinds[][3] = {
    {"slots=70", "slots=2", "slots=130"},
    {"slots=4 size=64", "slots=1", "slots=9"},
    {"slots=4 size=64 queues=a,b", "slots=2", "slots=6"},
    {"values=a,b,c,c", "values=c,d", "values=a,1-6"},
};

struct stage {
    const char *const *kind;
    struct pool *pool;
    struct answer members[MEMBERS];
};

/* Through the file, which unlike a mapping can be written after it has been cut short. */
static void write_at(const struct stage *stage, size_t offset, const void *bytes, size_t length)
{
    REQUIRE(pwrite(stage->pool->segment.fd, bytes, length, (off_t)offset) == (ssize_t)length);
}

#define CELLS offsetof(struct sb_segment, cells)
#define QUEUED offsetof(struct sb_header, queued)

/* One that passes for a member's, which bytes alone would have to guess an incarnation for. */
static void write_waiter(const struct stage *stage, struct move move)
{
    static struct sb_segment scratch;
    struct sb_bag bag = {.segment = &scratch};
    const struct sb_membership *member = &stage->members[move.run_dir % MEMBERS].reply.membership;
    struct sb_cell_owner who = {member->member, member->incarnation, (uint32_t)(move.value >> 32)};
    size_t length = CELLS + SB_BLOCK;
    if (pread(stage->pool->segment.fd, &scratch, length, 0) != (ssize_t)length)
        return;
    uint32_t high_water = atomic_exchange(&scratch.header.cell_high_water, SB_MAX_WAITERS);
    uint32_t queue = (uint8_t)(move.value >> 16) - 1u; /* so that 0 is a borrower */
    int cell = sb_cell_enter(&bag, who, (uint8_t)(move.value >> 8), queue, move.run_dir & 0x80,
                             move.run_dir & 0x40);
    if (cell >= 0)
        atomic_store(&scratch.cells[cell].signal, (uint8_t)move.value);
    atomic_store(&scratch.header.cell_high_water, high_water);
    write_at(stage, 0, &scratch, length);
    if (cell >= 0)
        memset(&scratch.cells[cell], 0, sizeof(scratch.cells[cell]));
}

static void act_as_member(struct stage *stage, enum action action, struct move move)
{
    static const struct {
        size_t start;
        size_t step;
    } regions[] = {
        [WRITE_HEADER] = {0, 4},
        [WRITE_QUEUED] = {QUEUED, 2},
        [WRITE_SUMMARY] = {offsetof(struct sb_header, hint_summary), 8},
        [WRITE_MARKS] = {offsetof(struct sb_segment, marks), 1},
        [WRITE_CELLS] = {CELLS, 4},
        [WRITE_HINTS] = {offsetof(struct sb_segment, hints), 1},
        [WRITE_SLOTS] = {offsetof(struct sb_segment, slots), 4},
        [WRITE_WORD] = {offsetof(struct sb_segment, slots), sizeof(struct sb_slot)},
    };
    const struct segment *segment = &stage->pool->segment;
    uint64_t value = move.value;
    if (action == WRITE_WAITER)
        write_waiter(stage, move);
    else if (action == TRUNCATE)
        REQUIRE(ftruncate(move.run_dir % 2 && segment->stride ? segment->data_fd : segment->fd,
                          (off_t)(value % sb_segment_size(256))) == 0);
    else
        write_at(stage, regions[action].start + move.run_dir * regions[action].step, &value,
                 sizeof(value));
}

static void play(struct stage *stage, struct move move)
{
    struct pool *pool = stage->pool;
    struct answer *answer = &stage->members[move.run_dir % MEMBERS];
    struct member *member = member_at(pool, answer->reply.membership.member);
    enum action action = move.action % ACTION_COUNT;
    switch (action) {
    case LEAVE:
        sb_close(&answer->lock);
        if (member) {
            member->said_goodbye = move.value % 2;
            settle_soon(member);
        }
        rig_turn();
        break;
    case END_THREAD:
        if (member)
            settle_thread(member, (uint32_t)move.value, INT64_MAX);
        break;
    case SWEEP:
        sweep(pool);
        break;
    case PATROL:
        if (pool_is_open(pool))
            sb_scan_for_waiters(pool_bag(pool), &pool->unanswered);
        break;
    case SETTLE:
        settle_all(pool);
        break;
    case SUPPLY:
        supply_update(pool);
        break;
    case STATUS:
        REQUIRE(rig_ask(SB_OP_STATUS, "", "").reply.status == 0);
        break;
    case JOIN:
        if (answer->lock < 0)
            *answer = rig_ask(SB_OP_JOIN, "own", "");
        break;
    case CHANGE:
        rig_ask(SB_OP_SET, "own", stage->kind[move.run_dir % SB_LENGTH(kinds[0])]);
        break;
    case PAUSE:
        rig_ask(move.run_dir % 2 ? SB_OP_RESUME : SB_OP_PAUSE, "own", "");
        break;
    default:
        if (pool_is_open(pool))
            act_as_member(stage, action, move);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!size)
        return 0;
    rig_begin();
    SB_AUTO_CLOSE int bystander = rig_ask(SB_OP_JOIN, "other", "slots=1").lock;
    REQUIRE(bystander >= 0);
    struct pool *other = pool_find("other");
    uint64_t held = sb_word_grant_step(0) + SB_FREE;
    atomic_store(&sb_header(pool_bag(other))->slot_high_water, 1);
    atomic_store(sb_word_at(pool_bag(other), 0), held);

    struct stage stage = {.kind = kinds[data[0] % SB_LENGTH(kinds)]};
    for (size_t i = 0; i < MEMBERS; i++) {
        stage.members[i] = rig_ask(SB_OP_JOIN, "own", stage.kind[0]);
        REQUIRE(stage.members[i].lock >= 0);
    }
    stage.pool = pool_find("own");
    for (size_t i = 0; i < MAX_MOVES && i < (size - 1) / sizeof(struct move); i++) {
        struct move move;
        memcpy(&move, data + 1 + i * sizeof(move), sizeof(move));
        play(&stage, move);
    }
    static const enum action finale[] = {SETTLE, SUPPLY, SWEEP, STATUS};
    for (size_t i = 0; i < SB_LENGTH(finale); i++)
        play(&stage, (struct move){.action = (uint8_t)finale[i]});

    REQUIRE(pool_is_open(other) && atomic_load(sb_word_at(pool_bag(other), 0)) == held);
    for (size_t i = 0; i < MEMBERS; i++)
        sb_close(&stage.members[i].lock);
    sb_close(&bystander);
    rig_end();
    return 0;
}

/* A pool in use, with a holder, an offer and two waiters, and then each action in turn. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    rig_open();
    for (size_t kind = 0; kind < SB_LENGTH(kinds); kind++) {
        for (int action = 0; action < ACTION_COUNT; action++) {
            struct __attribute__((packed)) {
                uint8_t kind;
                struct move moves[6];
            } seed = {(uint8_t)kind,
                      {{WRITE_HEADER, offsetof(struct sb_header, slot_high_water) / 4,
                        (uint64_t)SB_CELLS_PER_BLOCK << 32 | 4},
                       {WRITE_WORD, 0, sb_word_moved(0, SB_HELD, 1)},
                       {WRITE_WORD, 1, sb_word_moved(0, SB_OFFERED, 0)},
                       {WRITE_WAITER, 0x80, 1 << 8 | SB_WOKEN},
                       {WRITE_WAITER, 1, 2 << 8 | SB_ARMED},
                       {(uint8_t)action, 1, 1}}};
            fuzz_seed(&seed, sizeof(seed));
        }
    }
    return 0;
}
