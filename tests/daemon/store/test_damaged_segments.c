/* Whatever a member overwrites or truncates, it harms its own pool at most. */
#include <fcntl.h>

#include "shm/cell.h"
#include "tests/support/biases.h"
#include "tests/support/bystander.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"

/* A damaged segment cannot say who holds what, so its members must go first. */
static void assert_own_can_be_made_anew(const struct child members[], size_t count)
{
    succeeded(SLOTBAG("destroy", "own", "--force"));
    for (size_t i = 0; i < count; i++)
        kill_process(members[i].pid);
    create_own();
    assert_whole("own", OWN_SLOTS);
}

/* The same file that a member is handed when it joins. */
static int open_own(const char *suffix)
{
    int fd = open(bag_path(format("pools/own.%s", suffix)), O_RDWR | O_CLOEXEC);
    assert_true(fd >= 0);
    return fd;
}

#define NOISE (-1)
#define CUT (-2)

struct damage {
    const char *file;
    int byte; /* or NOISE; or CUT, which truncates at the start */
    size_t start;
    size_t length;
};

static void inflict(const struct damage *damage)
{
    SB_AUTO_CLOSE int fd = open_own(damage->file);
    if (damage->byte == CUT) {
        assert_int_equal(ftruncate(fd, (off_t)damage->start), 0);
        return;
    }
    static char bytes[WORDS_START + WORDS_LENGTH];
    if (damage->byte == NOISE)
        fill_with_noise(bytes, damage->length);
    else
        memset(bytes, damage->byte, damage->length);
    assert_int_equal(pwrite(fd, bytes, damage->length, (off_t)damage->start), damage->length);
}

static const struct damage overwritings[] = {
    {"segment", 0, 0, WORDS_START + WORDS_LENGTH},
    {"segment", 0xff, 0, WORDS_START + WORDS_LENGTH},
    {"segment", NOISE, 0, WORDS_START + WORDS_LENGTH},
    {"segment", 0xff, WORDS_START, WORDS_LENGTH},
    {"segment", NOISE, offsetof(struct sb_segment, cells), SB_BLOCK},
};

static const struct damage truncations[] = {
    {"segment", CUT, 0, 0},
    {"segment", CUT, SB_BLOCK, 0},
    {"segment", CUT, WORDS_START + 1, 0},
    {"data", CUT, 0, 0},
};

/* The member may still be using its token, so until it has gone nobody else may have one. */
static void check_damage(const struct damage damages[], size_t count, const char *diagnosis,
                         bool while_daemon_is_down)
{
    struct fixture fixture = set_up_pools(NULL);
    const char *said = format("pool own: its shared memory was %s", diagnosis);
    for (size_t i = 0; i < count; i++) {
        struct child bad_member = holder("own", 1);
        if (while_daemon_is_down)
            kill_process(fixture.daemon);
        inflict(&damages[i]);
        if (while_daemon_is_down)
            fixture.daemon = launch_daemon(NULL);

        EVENTUALLY(json_object_get(pool_json("own"), "shut"));
        ASSERT_CONTAINS(text_field(pool_json("own"), "shut"), diagnosis);
        assert_int_equal(count_of(launch_log(), said), i + 1);
        struct step_result refused = child_do(child_start(NULL), step_open, (long)"own");
        assert_true(refused.rc < 0);
        ASSERT_CONTAINS(refused.errmsg, diagnosis);
        assert_unharmed(fixture);

        kill_process(bad_member.pid);
        EVENTUALLY(!json_object_get(pool_json("own"), "shut"));
        assert_whole("own", OWN_SLOTS);
    }
    EXPECT_STEP(fixture.bystander, step_return, 0);
}

static void test_overwritten_segment_shuts_only_its_pool(void **state)
{
    (void)state;
    check_damage(overwritings, SB_LENGTH(overwritings), "overwritten", false);
}

static void test_truncated_segment_shuts_only_its_pool(void **state)
{
    (void)state;
    check_damage(truncations, SB_LENGTH(truncations), "truncated", false);
}

static void test_new_daemon_survives_an_overwritten_segment(void **state)
{
    (void)state;
    check_damage(overwritings, SB_LENGTH(overwritings), "overwritten", true);
}

static void test_new_daemon_survives_a_truncated_segment(void **state)
{
    (void)state;
    check_damage(truncations, SB_LENGTH(truncations), "truncated", true);
}

/* Reclaiming after a death reads the words before anything has looked at the file's size. */
static void test_truncating_and_dying_does_not_take_the_daemon_along(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(NULL);
    for (size_t i = 0; i < SB_LENGTH(truncations); i++) {
        struct child bad_member = holder("own", 1);
        stop_process(fixture.daemon);
        inflict(&truncations[i]);
        kill_process(bad_member.pid);
        continue_process(fixture.daemon);

        assert_unharmed(fixture);
        EVENTUALLY(pool_number("own", "free") == OWN_SLOTS);
        assert_int_equal(count_of(launch_log(), "truncated"), i + 1);
        assert_whole("own", OWN_SLOTS);
    }
}

static void test_damage_is_noticed_unprompted_and_ends_the_waits(void **state)
{
    (void)state;
    set_up_pools(NULL);
    struct child all = holder("own", OWN_SLOTS);
    struct child next = waiter("own", 1);

    inflict(&(struct damage){"segment", 0xff, WORDS_START, WORDS_LENGTH});

    assert_int_equal(child_finish(next).rc, -ESHUTDOWN);
    EVENTUALLY(strstr(launch_log(), "overwritten"));
    assert_own_can_be_made_anew((struct child[]){all, next}, 2);
}

/* A stray memset: every word is one that the daemon could have written, but did not. */
static void test_zeroed_words_do_not_starve_a_pool_in_silence(void **state)
{
    (void)state;
    set_up_pools(NULL);
    struct child bad_member = holder("own", 1);

    inflict(&(struct damage){"segment", 0, WORDS_START, WORDS_LENGTH});

    EVENTUALLY(strstr(launch_log(), "overwritten"));
    kill_process(bad_member.pid);
    EVENTUALLY(pool_number("own", "free") == OWN_SLOTS);
}

static void test_overwritten_seats_shut_only_their_pool(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(NULL);
    static const int bytes[] = {0, 0xff, NOISE};
    for (size_t i = 0; i < SB_LENGTH(bytes); i++) {
        struct child bad_member = bias_owner("own", 1, 1);

        inflict(
            &(struct damage){"segment", bytes[i], offsetof(struct sb_segment, seats), SB_BLOCK});

        EVENTUALLY(count_of(launch_log(), "overwritten") > i);
        assert_unharmed(fixture);
        kill_process(bad_member.pid);
        EVENTUALLY(!json_object_get(pool_json("own"), "shut"));
        assert_whole("own", OWN_SLOTS);
    }
}

static void test_a_false_watcher_keeps_nobody_waiting(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(NULL);
    struct sb_bag bag = map_segment("own");
    static const uint32_t cells[] = {1, SB_MAX_WAITERS, UINT32_MAX};
    holder("own", OWN_SLOTS - 1);
    for (size_t i = 0; i < SB_LENGTH(cells); i++) {
        struct child last = holder("own", 1);
        struct child next = waiter("own", 1);
        atomic_store(&sb_cell_at(&bag, 1)->signal, SB_ARMED);
        sb_cell_watch(&bag, cells[i], SB_ARMED);
        atomic_store(&sb_header(&bag)->seat_high_water, cells[i]);
        kill_process(last.pid);
        EXPECT_DONE(next);
        EXPECT_STEP(next, step_return, 0);
        atomic_store(&sb_cell_at(&bag, 1)->signal, SB_IDLE);
    }
    assert_unharmed(fixture);
}

/* No periodic sweep visits a pool that has no members. */
static void test_damage_to_an_unused_pool_is_repaired(void **state)
{
    (void)state;
    set_up_pools(NULL);
    for (int byte = 0; byte <= 0xff; byte += 0xff) {
        struct damage damage = {"segment", byte, WORDS_START, WORDS_LENGTH};
        succeeded(SLOTBAG("run", "own", "-n", "--", "true"));
        EVENTUALLY(pool_number("own", "members") == 0);
        inflict(&damage);
        succeeded(SLOTBAG("run", "own", "-n", "--", "true"));

        EVENTUALLY(pool_number("own", "members") == 0);
        inflict(&damage);
        EVENTUALLY(pool_number("own", "free") == OWN_SLOTS);
    }
}

/* Changes the bytes, and the file's size, under the daemon as it reads. */
static int step_scribble_for_ever(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    static const size_t offsets[] = {
        offsetof(struct sb_header, patience_ns),     offsetof(struct sb_header, slot_high_water),
        offsetof(struct sb_header, wait_list),       offsetof(struct sb_header, watcher),
        offsetof(struct sb_header, seat_high_water), offsetof(struct sb_segment, seats),
        offsetof(struct sb_segment, member_flags),   offsetof(struct sb_segment, cells),
        offsetof(struct sb_segment, hints),          WORDS_START};
    SB_AUTO_CLOSE int fd = open_own("segment");
    for (size_t turn = 0;; turn++) {
        uint64_t noise = 0;
        fill_with_noise(&noise, sizeof(noise));
        if (pwrite(fd, &noise, sizeof(noise), (off_t)offsets[turn % SB_LENGTH(offsets)]) < 0 ||
            ftruncate(fd, (off_t)(turn % 16 ? sb_segment_size(OWN_SLOTS) : SB_BLOCK)) < 0)
            return -errno;
    }
}

static void test_daemon_outlives_a_member_that_never_stops_scribbling(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(NULL);
    for (int round = 0; round < 8; round++) {
        struct child victim = round % 2 ? bias_owner("own", 1, 1) : holder("own", 1);
        struct child bad_member = holder("own", 1);
        child_begin(bad_member, step_scribble_for_ever, 0);
        kill_process(victim.pid);

        EVENTUALLY(json_object_get(pool_json("own"), "shut"));
        assert_unharmed(fixture);
        assert_false(child_is_done(bad_member));
        assert_own_can_be_made_anew(&bad_member, 1);
    }
}

/* A million void offers and a full line: served naively, four thousand million steps. */
static void test_costliest_segment_does_not_stall_the_daemon(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(NULL);
    CREATE("huge", format("slots=%u", SB_MAX_SLOTS));
    struct sb_bag bag = map_segment("huge");
    holder("huge", 1);
    struct child bad_member = holder("huge", 1);

    stop_process(fixture.daemon);
    atomic_store(&sb_header(&bag)->slot_high_water, SB_MAX_SLOTS);
    for (uint32_t index = 0; index < SB_MAX_SLOTS; index++)
        atomic_store(sb_word_at(&bag, index), sb_word_moved(0, SB_OFFERED, SB_MAX_WAITERS - 1));
    for (uint32_t cell = 0; cell < SB_MAX_WAITERS - 1; cell++) {
        assert_int_equal(
            sb_cell_enter(&bag, (struct sb_cell_owner){0}, SB_MAX_SLOTS, SB_NONE, true, false),
            cell);
        sb_cell_arm(&bag, cell);
    }
    kill_process(bad_member.pid);
    continue_process(fixture.daemon);

    assert_unharmed(fixture);
    succeeded(SLOTBAG("destroy", "huge", "--force"));
}

/* Each seat's word is its own biased word, so that no revocation ends; most slots have no seat. */
static void test_biases_that_never_end_cost_the_daemon_few_barriers(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(NULL);
    CREATE("huge", format("slots=%u", SB_MAX_SLOTS));
    struct sb_bag bag = map_segment("huge");
    holder("huge", 1);
    struct child bad_member = holder("huge", 1);

    stop_process(fixture.daemon);
    atomic_store(&sb_header(&bag)->slot_high_water, SB_MAX_SLOTS);
    atomic_store(&sb_header(&bag)->seat_high_water, UINT32_MAX);
    for (uint32_t index = 0; index < SB_MAX_SLOTS; index++) {
        uint64_t biased = sb_word_moved(0, SB_BIASED, index % SB_MAX_SEATS);
        atomic_store(sb_word_at(&bag, index), biased);
        if (index < SB_MAX_SEATS)
            *sb_seat_at(&bag, index) = (struct sb_seat){biased, biased, biased, index, 0};
    }
    kill_process(bad_member.pid);
    continue_process(fixture.daemon);

    SLOTBAG("pause", "huge");
    EVENTUALLY(strstr(launch_log(), "overwritten"));
    assert_unharmed(fixture);
    succeeded(SLOTBAG("destroy", "huge", "--force"));
    assert_in_range(count_barriers(&bag), 1, 16 * SB_MAX_SEATS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_overwritten_segment_shuts_only_its_pool),
        TEST(test_truncated_segment_shuts_only_its_pool),
        TEST(test_new_daemon_survives_an_overwritten_segment),
        TEST(test_new_daemon_survives_a_truncated_segment),
        TEST(test_truncating_and_dying_does_not_take_the_daemon_along),
        TEST(test_damage_is_noticed_unprompted_and_ends_the_waits),
        TEST(test_zeroed_words_do_not_starve_a_pool_in_silence),
        TEST(test_overwritten_seats_shut_only_their_pool),
        TEST(test_a_false_watcher_keeps_nobody_waiting),
        TEST(test_damage_to_an_unused_pool_is_repaired),
        TEST(test_daemon_outlives_a_member_that_never_stops_scribbling),
        TEST(test_costliest_segment_does_not_stall_the_daemon),
        TEST(test_biases_that_never_end_cost_the_daemon_few_barriers),
    };
    return RUN_ONCE(tests);
}
