/* The settings parser, on packed pairs. Nothing that it parses here is ever acted on. */
#include <stdio.h>
#include <string.h>

#include "common/address.h"
#include "common/cleanup.h"
#include "common/settings.h"
#include "common/values.h"
#include "tests/fuzz/fuzz.h"

#define VALUES_WORTH_LISTING 1024

/* The daemon sizes a file by the count, and then writes the values into it. */
static void check_values(const struct sb_settings *settings)
{
    struct sb_values values = {.rest = settings->text[SB_SET_VALUES]};
    struct sb_error error;
    for (uint64_t i = 0; i < settings->number[SB_SET_SLOTS]; i++) {
        REQUIRE(sb_values_next(&values, &error) == 1);
        REQUIRE(*values.value && memchr(values.value, '\0', sizeof(values.value)));
    }
    REQUIRE(sb_values_next(&values, &error) == 0);
}

static void check_same(const struct sb_settings *a, const struct sb_settings *b)
{
    REQUIRE(a->kind == b->kind);
    for (int key = 0; key < SB_KEY_COUNT; key++)
        REQUIRE(sb_settings_agree(a, b, (enum sb_key)key));
}

/* What a client accepts, the daemon must read alike, and so must its successor from the record. */
static void check_round_trip(const struct sb_settings *settings)
{
    struct sb_error error;
    SB_AUTO_FREE char *packed = NULL;
    int length = sb_settings_pack(settings, &packed, &error);
    REQUIRE(length > 0);
    SB_AUTO_SETTINGS struct sb_settings again = {0};
    REQUIRE(sb_settings_unpack(&again, packed, (size_t)length, &error) == 0);
    REQUIRE(sb_settings_finish(&again, &error) == 0);
    check_same(settings, &again);
    for (int key = 0; key < SB_KEY_COUNT; key++)
        REQUIRE(!again.text[key] ||
                (settings->text[key] && !strcmp(again.text[key], settings->text[key])));

    SB_AUTO_SETTINGS struct sb_settings unchanged = {0};
    REQUIRE(sb_settings_inherit(&unchanged, settings, &error) == 0);
    check_same(settings, &unchanged);
}

/* What is left of an address is shown everywhere, so taking its login out again finds none. */
static void check_address(const char *text)
{
    struct sb_address address = {0};
    REQUIRE(sb_split_address(text, &address, &(struct sb_error){""}) == 0);
    REQUIRE(!address.password && !address.key_password && !strcmp(address.rest, text));
    sb_address_free(&address);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    SB_AUTO_SETTINGS struct sb_settings settings = {0};
    struct sb_error error = {""};
    int rc = sb_settings_unpack(&settings, (const char *)data, size, &error);
    if (rc == 0)
        rc = sb_settings_finish(&settings, &error);
    if (rc != 0) {
        REQUIRE(rc == -EINVAL && fuzz_is_explained(&error));
        return 0;
    }
    uint64_t slots = settings.number[SB_SET_SLOTS];
    REQUIRE(slots >= 1 && slots <= SB_MAX_SLOTS);
    REQUIRE(settings.number[SB_SET_SIZE] <= INT64_MAX / slots);
    if (settings.text[SB_SET_VALUES] && slots <= VALUES_WORTH_LISTING)
        check_values(&settings);
    if (settings.text[SB_SET_CONNECT])
        check_address(settings.text[SB_SET_CONNECT]);
    check_round_trip(&settings);
    return 0;
}

/* Seeds come from the table of settings, so that a new setting is fuzzed without a word here. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    static const char *const values[] = {
        "4",      "1.5GiB",           "250ms",         "a, b,08-09", "strict", "660",
        "0\n1\n", "[\"a\\\"\", 'b']", "\"a1 a2；a3\"", "“x”，0–3"};
    for (int key = 0; key < SB_KEY_COUNT; key++) {
        for (size_t i = 0; i < SB_LENGTH(values); i++) {
            char seed[128];
            int length = snprintf(seed, sizeof(seed), "slots=4%c%s=%s", 0,
                                  sb_setting_table[key].name, values[i]);
            fuzz_seed(seed, (size_t)length + 1);
        }
    }
    static const char *const addresses[] = {
        "postgresql://app:p%40@db:5432,[::1]/shop?sslpassword=k&sslmode=require",
        "host=db password = 'it\\'s' options='-c a=b' user=a\\ b",
        "rediss://me:p@[::1]:6380/2",
        "redis://cache?db=1&password=p",
        "tls://cache:1",
        "unix:/run/redis"};
    for (size_t i = 0; i < SB_LENGTH(addresses); i++) {
        char seed[128];
        int length = snprintf(seed, sizeof(seed), "slots=4%cconnect=%s", 0, addresses[i]);
        fuzz_seed(seed, (size_t)length + 1);
    }
    return 0;
}
