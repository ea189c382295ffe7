/* Lists as commands print them and people paste them: read as they were meant, or refused. */
#include <string.h>

#include "common/list.h"
#include "common/settings.h"
#include "common/values.h"
#include "tests/support/expect.h"

/* The items with a comma after each, or the error. */
static char *read_as(enum sb_key key, const char *text)
{
    SB_AUTO_SETTINGS struct sb_settings settings = {0};
    struct sb_error error;
    if (sb_settings_put(&settings, key, text, &error) < 0)
        return format("%s", error.text);
    /* The daemon reads what the client has stored, and a second reading must be no different. */
    assert_int_equal(sb_settings_put(&settings, key, format("%s", settings.text[key]), &error), 0);
    char *items = "";
    struct sb_values values = {.rest = settings.text[key]};
    while (sb_values_next(&values, &error) == 1)
        items = format("%s%s,", items, values.value);
    return items;
}

static void expect_items(enum sb_key key, const char *text, const char *items)
{
    assert_string_equal(format("%s -> %s", text, read_as(key, text)),
                        format("%s -> %s", text, items));
}

static void test_the_output_of_seq_is_a_slot_for_each_line(void **state)
{
    (void)state;
    succeeded(SLOTBAG("create", "p", "--values", RUN("seq", "0", "3").out));
    assert_whole("p", 4);
    assert_string_equal(succeeded(SLOTBAG("create", "p", "--values", "0-3")).err, "");
}

static void test_an_item_in_quotes_is_no_range(void **state)
{
    (void)state;
    expect_items(SB_SET_VALUES, "[\"0-3\", \"4-7\"]", "0-3,4-7,");
    expect_items(SB_SET_VALUES, "\"2024-2025\",", "2024-2025,");
}

static void test_numbers_are_read_in_every_spelling(void **state)
{
    (void)state;
    static const char *const spellings[] = {
        "0\n1\n2\n",
        "0\r\n1\r\n2\r\n",
        "0\r1\r2",
        "\n0\n\n1\n2",
        "0\t1\t2",
        "0,1,2,",
        "0,1,2,\n",
        "0,\n1,\n2",
        "0\n1\n2,",
        "0 1 2",
        " 0  1 2 ",
        "0-1 2",
        "0 - 2",
        "0;1;2",
        "0; 1; 2;",
        "0;\n1;\n2;",
        "0|1|2",
        "[0, 1, 2]",
        "(0, 1, 2)",
        "{0,1,2}",
        "[0 1 2]",
        "(0 1 2)",
        "[0-2]",
        "[\"0\", \"1\", \"2\"]",
        "['0', '1', '2']",
        "['0' '1' '2']",
        "[\n  0,\n  1,\n  2\n]\n",
        "\"0,1,2\"",
        "'0 1 2'",
        "\"[0, 1, 2]\"",
        "\"0-2\"",
        "\"0\"\n\"1\"\n\"2\"",
        "“0”, “1”, ‘2’",
        "0\u00a01\u00a02",
        "0,\u00a01,\u202f2",
        "0，1，2",
        "0、1、2",
        "0；1；2",
        "0\u30001\u30002",
        "\ufeff0,1\u200b,2",
        "0–2",
        "- 0\n- 1\n- 2",
    };
    for (size_t i = 0; i < SB_LENGTH(spellings); i++)
        expect_items(SB_SET_VALUES, spellings[i], "0,1,2,");
}

static void test_words_are_split_only_where_that_is_certain(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"GPU-aa GPU-bb", "GPU-aa,GPU-bb,"},
        {"/dev/sda /dev/sdb", "/dev/sda,/dev/sdb,"},
        {"a1 a2", "a1,a2,"},
        {"a;b; c", "a,b,c,"},
        {"Tesla T4\nTesla V100", "Tesla T4,Tesla V100,"},
        {"Tesla T4,Tesla V100", "Tesla T4,Tesla V100,"},
        {"Tesla T4,", "Tesla T4,"},
        {"\"Tesla T4\"", "Tesla T4,"},
        {"\"0 1\",", "0 1,"},
        {"\"0 1\" \"2 3\"", "0 1,2 3,"},
        {"db=a;user=b", "db=a;user=b,"},
        {"host=a port=1,host=b port=1", "host=a port=1,host=b port=1,"},
        {"[::1]", "[::1],"},
        {"[::1]:80,[::2]", "[::1]:80,[::2],"},
        {"{3f2a-77}", "{3f2a-77},"},
        {"[7]", "7,"},
        {"['a']", "a,"},
        {"it's,l’été", "it's,l’été,"},
        {"\"say \"\"a\"\"\",C:\\new", "say \"a\",C:\\new,"},
        {"[\"a\\\"b\", \"C:\\\\new\"]", "a\"b,C:\\new,"},
        {"../a,.", "../a,.,"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++)
        expect_items(SB_SET_VALUES, cases[i][0], cases[i][1]);
}

static void test_what_is_ambiguous_is_refused_with_the_cure(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"red green blue", "put commas between several"},
        {"Tesla T4", "\"Tesla T4\","},
        {"10.0.0.1 1080", "one value or several"},
        {"user=a username=b", "one value or several"},
        {"0,1 2,3", "'1 2' could be one value or several"},
        {"0 1\n2 3", "one value or several"},
        {"0 to 3", "one value or several"},
        {"0, GPU-aa\n1, GPU-bb", "both commas and line breaks"},
        {"0\tGPU-aa\n1\tGPU-bb", "give one column"},
        {"index\n0\n1", "heading"},
        {"uuid\nGPU-1a\nGPU-2b", "heading"},
        {"name\n----\ndb1\ndb2", "heading"},
        {" datname \n---------\n t1\n t2\n(2 rows)", "heading"},
        {"1-1\n1-2\n1-4", "a range or a value"},
        {"uuid\nGPU-1a", "heading"},
        {"db1-db4", "would be one value"},
        {"0..3", "a range as 0-2"},
        {"{0..3}", "a range as 0-2"},
        {"gpu{0..3}", "would be one value"},
        {"node[1-4]", "would be one value"},
        {"0,1,...,7", "would be one value"},
        {"0\\n1", "would be one value"},
        {"gpu{0,1}", "bracket"},
        {"range(0, 4)", "bracket"},
        {"[[0, 1], [2, 3]]", "bracket"},
        {"[0, 1", "bracket"},
        {"[\"0,1\", \"2,3\"]", "has a comma"},
        {"{\"a\": 1}", "closing quote"},
        {"\"a, b", "not closed"},
        {"[\"\\u00e9\"]", "escape"},
        {"\033[31m0\033[m", "control character"},
        {"[]", "empty"},
        {"\"\"", "empty"},
        {",a", "empty"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++)
        ASSERT_CONTAINS(format("%zu: %s", i, read_as(SB_SET_VALUES, cases[i][0])), cases[i][1]);
}

static void test_queues_are_read_like_values(void **state)
{
    (void)state;
    static const char *const spellings[] = {"raw\ndone\n", "raw done", "raw;done",
                                            "['raw', 'done']", "\"raw done\""};
    for (size_t i = 0; i < SB_LENGTH(spellings); i++)
        expect_items(SB_SET_QUEUES, spellings[i], "raw,done,");
    CREATE("p", "slots=1", "size=1", "queues=raw done");
    assert_int_equal(slotbag_queue(open_pool("p"), "done"), 1);
}

static void test_a_list_of_version_1_keeps_its_meaning(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"0\n1\n2\n3", "0\n1\n2\n3,"},
        {"GPU-aa GPU-bb", "GPU-aa GPU-bb,"},
        {"0 1, 2 3,", "0 1,2 3,"},
        {"\"a\",'b',“c”", "\"a\",'b',“c”,"},
        {"0 - 1,\n 08-09", "0,1,08,09,"},
        {"[0]", "[0],"},
        {"0，1,0–3,...,-,a\\", "0，1,0–3,...,-,a\\,"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        SB_AUTO_FREE char *stored = sb_list_quote_items(cases[i][0]);
        expect_items(SB_SET_VALUES, stored, cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_output_of_seq_is_a_slot_for_each_line),
        TEST(test_an_item_in_quotes_is_no_range),
        TEST(test_numbers_are_read_in_every_spelling),
        TEST(test_words_are_split_only_where_that_is_certain),
        TEST(test_what_is_ambiguous_is_refused_with_the_cure),
        TEST(test_queues_are_read_like_values),
        TEST(test_a_list_of_version_1_keeps_its_meaning),
    };
    return RUN_ONCE(tests);
}
