/* Names and settings: what is accepted, and that a refusal names its cause and leaves nothing. */
#include <string.h>

#include "common/quantity.h"
#include "common/settings.h"
#include "tests/support/expect.h"

#define TRY_CREATE(name, ...) slotbag_create(name, (const char *const[]){__VA_ARGS__, NULL})

static void test_bad_settings_are_refused_by_name(void **state)
{
    (void)state;
    const struct {
        const char *cause;
        const char *settings[6];
    } cases[] = {
        {"slots", {NULL}},
        {"slots", {"size=1K"}},
        {"'colour'", {"slots=1", "colour=red"}},
        {"key=value", {"slots"}},
        {"unknown setting", {"=1"}},
        {"slots", {"slots="}},
        {"at least 1", {"slots=0"}},
        {"at least 1.0ms", {"slots=1", "command_timeout=0"}},
        {"'-1'", {"slots=-1"}},
        {"'1.5'", {"slots=1.5"}},
        {"'8x'", {"slots=8x"}},
        {"too large", {"slots=4294967297"}},
        {"too large", {"slots=18446744073709551617"}},
        {"twice", {"slots=1", "slots=2"}},
        {"size", {"slots=1", "size=0"}},
        {"'-4K'", {"slots=1", "size=-4K"}},
        {"'4Q'", {"slots=1", "size=4Q"}},
        {"'K'", {"slots=1", "size=K"}},
        {"too large", {"slots=1", "size=16E"}},
        {"too large", {"slots=1", "size=18446744073709551615"}},
        {"too large", {"slots=1048576", "size=16T"}}, /* the product is 2 to the 64th */
        {"patience", {"slots=1", "patience=5"}},
        {"patience", {"slots=1", "patience=-1ms"}},
        {"too large", {"slots=1", "patience=999999999999d"}},
        {"strict", {"slots=1", "fair=yes"}},
        {"empty", {"values=a,,b"}},
        {"backwards", {"values=9-1"}},
        {"at most", {"values=0-99999999999"}},
        {"longer", {format("values=%01000d", 0)}},
        {"not both", {"values=a", "size=1K"}},
        {"2 values", {"values=a,b", "slots=3"}},
        {"'A=B'", {"values=a", "env=A=B"}},
        {"octal", {"slots=1", "mode=9"}},
        {"needs queues", {"slots=1", "size=1K", "dead_letters=drop"}},
        {"QUEUE:N", {"max_depth=a"}},
        {"QUEUE:N", {"keep_latest=a:0"}},
        {"QUEUE:N", {"max_depth=a:1x"}},
        {"twice", {"max_depth=a:1,a:2"}},
        {"at most 32", {"keep_latest=a,0-99999999999"}},
        {"not one of the pool's", {"slots=1", "size=1K", "queues=a", "max_depth=b:1"}},
        {"one or the other", {"slots=1", "size=1K", "queues=a", "max_depth=a:1", "keep_latest=a"}},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++)
        EXPECT_ERROR(slotbag_create("p", cases[i].settings), -EINVAL, cases[i].cause);
    EXPECT_ERROR(slotbag_create("p", NULL), -EINVAL, "slots");
    assert_string_equal(names_in(sandbox_root()), "");
}

static void test_bad_names_are_refused(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {NULL, "empty"},   {"", "empty"},      {"a/b", "'/'"},      {"/a", "'/'"},
        {"..", "'..'"},    {"../a", "'..'"},   {"a..b", "'..'"},    {".", "letters"},
        {"-a", "letters"}, {"a b", "letters"}, {"a\nb", "letters"}, {format("%064d", 0), "longer"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        struct slotbag *pool = NULL;
        EXPECT_ERROR(TRY_CREATE(cases[i][0], "slots=1"), -EINVAL, cases[i][1]);
        EXPECT_ERROR(slotbag_open(cases[i][0], NULL, &pool), -EINVAL, cases[i][1]);
    }
    assert_string_equal(names_in(sandbox_root()), "");
}

static void test_names_like_the_daemons_files_are_pools_like_any(void **state)
{
    (void)state;
    const char *const names[] = {"p",      "P",     "p.pool", "p.segment",       "p.members",
                                 "socket", "pools", "_a-1.2", format("%063d", 0)};
    for (size_t i = 0; i < SB_LENGTH(names); i++)
        CREATE(names[i], format("slots=%zu", i + 1));
    succeeded(SLOTBAG("shutdown"));
    for (size_t i = 0; i < SB_LENGTH(names); i++)
        assert_whole(names[i], i + 1);
    assert_int_equal(json_array_size(json_object_get(status_json(), "pools")), SB_LENGTH(names));
}

static void test_what_the_daemon_refuses_leaves_nothing(void **state)
{
    (void)state;
    EXPECT_ERROR(TRY_CREATE("p", "slots=8", "size=2T"), -ENOSPC, "does not fit");
    EXPECT_ERROR(TRY_CREATE("p", "slots=1", "user=no-such-user"), -EINVAL, "no-such-user");
    assert_string_equal(names_in(bag_path("pools")), "");
    assert_int_equal(json_array_size(json_object_get(status_json(), "pools")), 0);
    CREATE("p", "slots=2");
    assert_whole("p", 2);
}

static void test_sizes_and_times_take_units(void **state)
{
    (void)state;
    static const struct {
        enum sb_quantity kind;
        const char *text;
        uint64_t value;
    } cases[] = {
        {SB_BYTES, "4096", 4096},
        {SB_BYTES, "64K", 65536},
        {SB_BYTES, "64k", 65536},
        {SB_BYTES, "6M", 6 << 20},
        {SB_BYTES, "1GiB", 1 << 30},
        {SB_BYTES, "1.5K", 1536},
        {SB_BYTES, "010", 10},
        {SB_DURATION, "0", 0},
        {SB_DURATION, "200us", 200 * SB_US},
        {SB_DURATION, "250ms", 250 * SB_MS},
        {SB_DURATION, "1.5s", 1500 * SB_MS},
        {SB_DURATION, "10m", 600 * SB_SECOND},
        {SB_DURATION, "2h", 7200 * SB_SECOND},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        uint64_t value = 1;
        assert_int_equal(sb_parse_quantity(cases[i].text, cases[i].kind, &value), 0);
        assert_int_equal(value, cases[i].value);
    }
}

static void test_values_are_lists_and_ranges(void **state)
{
    (void)state;
    static const char *const expected[] = {"9000", "9001", "9002", "gpu-0",
                                           "08",   "09",   "10",   "a b"};
    CREATE("p", "values=9000-9002, gpu-0,08-10,a b");
    struct slotbag_lease leases[SB_LENGTH(expected)];
    assert_whole("p", SB_LENGTH(expected));
    ASSERT_OK(slotbag_borrow_many(open_pool("p"), SB_LENGTH(expected), 0, leases));
    for (size_t i = 0; i < SB_LENGTH(expected); i++)
        assert_string_equal(leases[i].value, expected[leases[i].index]);
}

static void test_creating_a_pool_again_never_changes_it(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=1K");
    struct child user = holder("p", 1);

    CREATE("p", "size=1024", "slots=2");
    CREATE("p", "slots=9", "size=1K", "fair=strict");
    EXPECT_ERROR(TRY_CREATE("p", "slots=2", "size=2K"), -EEXIST, "size=1K");
    EXPECT_ERROR(TRY_CREATE("p", "slots=2"), -EEXIST, "buffers");
    EXPECT_ERROR(TRY_CREATE("p", "values=a,b"), -EEXIST, "buffers");

    assert_string_equal(text_field(pool_json("p"), "fair"), "eventual");
    expect_whole_after(user, "p", 2);
}

static void test_tokens_are_the_same_in_any_spelling(void **state)
{
    (void)state;
    CREATE("p", "values=0-3");
    CREATE("p", "values=3,2,0-1");
    EXPECT_ERROR(TRY_CREATE("p", "values=0-4"), -EEXIST, "values=0-3");
    EXPECT_ERROR(TRY_CREATE("p", "values=1-4"), -EEXIST, "values=0-3");
    assert_whole("p", 4);
}

static void test_each_queue_has_its_own_bound(void **state)
{
    (void)state;
    SB_AUTO_SETTINGS struct sb_settings settings = {0};
    struct sb_error error;
    assert_int_equal(sb_settings_put_pair(&settings, "keep_latest=a, b:3", &error), 0);
    assert_int_equal(sb_queue_bound(&settings, SB_SET_KEEP_LATEST, "a"), 1);
    assert_int_equal(sb_queue_bound(&settings, SB_SET_KEEP_LATEST, "b"), 3);
    assert_int_equal(sb_queue_bound(&settings, SB_SET_KEEP_LATEST, "c"), 0);
    assert_int_equal(sb_queue_bound(&settings, SB_SET_MAX_DEPTH, "a"), 0);

    CREATE("p", "slots=4", "size=1K", "queues=a,b", "keep_latest=a,b:3");
    CREATE("p", "slots=4", "size=1K", "keep_latest=b:3 a:1", "queues=a,b");
    EXPECT_ERROR(TRY_CREATE("p", "slots=4", "size=1K", "queues=a,b", "keep_latest=a"), -EEXIST,
                 "keep_latest=a,b:3");
    EXPECT_ERROR(TRY_CREATE("q", "slots=1", "size=1K", "queues=a.dead"), -EINVAL, "dead letters");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_bad_settings_are_refused_by_name),
        TEST(test_bad_names_are_refused),
        TEST(test_names_like_the_daemons_files_are_pools_like_any),
        TEST(test_what_the_daemon_refuses_leaves_nothing),
        TEST(test_sizes_and_times_take_units),
        TEST(test_values_are_lists_and_ranges),
        TEST(test_creating_a_pool_again_never_changes_it),
        TEST(test_tokens_are_the_same_in_any_spelling),
        TEST(test_each_queue_has_its_own_bound),
    };
    return RUN_ONCE(tests);
}
