/* The forms of `connect`: what is taken out of each, and that no refusal shows a password. */
#include <string.h>

#include "common/endpoint.h"
#include "common/settings.h"
#include "tests/support/expect.h"

static void assert_text(const struct sb_settings *settings, enum sb_key key, const char *wanted)
{
    assert_string_equal(settings->text[key] ? settings->text[key] : "(none)",
                        wanted ? wanted : "(none)");
}

static void test_the_login_is_taken_out_of_an_address(void **state)
{
    (void)state;
    const struct {
        const char *given, *kept, *password, *key_password, *username;
    } cases[] = {
        {"postgresql://", "postgresql://", NULL, NULL, NULL},
        {"postgresql://app:a%40b%2f@db/shop", "postgresql://app@db/shop", "a@b/", NULL, NULL},
        {"Postgres://:a:b?c@db:1,[::1]:2/x", "postgres://db:1,[::1]:2/x", "a:b?c", NULL, NULL},
        {"postgresql://app:@db", "postgresql://app@db", NULL, NULL, NULL},
        {"postgresql://app:old@db?password=new", "postgresql://app@db", "new", NULL, NULL},
        {"postgresql:///x?%70assword=%20p%20&host=/tmp&sslpassword=k&user=me@corp",
         "postgresql:///x?host=/tmp&user=me@corp", " p ", "k", NULL},
        {"host=db password=p user=app", "host=db user=app", "p", NULL, NULL},
        {"password = ' it\\'s \\\\ ' options='-c a=b'sslpassword=k\\ y", "options='-c a=b'",
         " it's \\ ", "k y", NULL},
        {"options=--a.b=http://h:80 user=me@corp password=a://b:c@d",
         "options=--a.b=http://h:80 user=me@corp", "a://b:c@d", NULL, NULL},
        {"password=p", "postgresql://", "p", NULL, NULL},
        {"require_auth=password password=''", "require_auth=password", NULL, NULL, NULL},
        {"redis://:p%3A@cache/2", "redis://cache/2", "p:", NULL, NULL},
        {"rediss://m%65:p@cache:6380", "rediss://cache:6380", "p", NULL, "me"},
        {"redis://cache?username=me&db=3&password=p", "redis://cache?db=3", "p", NULL, "me"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        SB_AUTO_SETTINGS struct sb_settings settings = {0};
        struct sb_error error = {""};
        sb_settings_put(&settings, SB_SET_SLOTS, "1", &error);
        if (sb_settings_put(&settings, SB_SET_CONNECT, cases[i].given, &error) < 0 ||
            sb_settings_finish(&settings, &error) < 0)
            fail_msg("%s: %s", cases[i].given, error.text);
        assert_text(&settings, SB_SET_CONNECT, cases[i].kept);
        assert_text(&settings, SB_SET_PASSWORD, cases[i].password);
        assert_text(&settings, SB_SET_TLS_KEY_PASSWORD, cases[i].key_password);
        assert_text(&settings, SB_SET_USERNAME, cases[i].username);
        assert_int_equal(settings.number[SB_SET_PROTOCOL],
                         *cases[i].given == 'r' && cases[i].given[2] == 'd' ? SB_REDIS
                                                                            : SB_POSTGRES);
    }
}

static void test_an_address_says_where_to_dial(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {"tls://db:1", "db 1 0 tls"},
        {"redis://", "localhost 6379 0 plain"},
        {"redis://[::1]/15", "::1 6379 15 plain"},
        {"redis://:7000", "localhost 7000 0 plain"},
        {"REDISS://[::1]:6380/?db=3", "::1 6380 3 tls"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        struct sb_endpoint to;
        assert_int_equal(sb_parse_endpoint(cases[i][0], &to, &(struct sb_error){""}), 0);
        assert_string_equal(
            format("%s %s %u %s", to.host, to.port, to.database, to.is_tls ? "tls" : "plain"),
            cases[i][1]);
    }
}

static void test_a_refusal_names_its_cause_and_shows_no_password(void **state)
{
    (void)state;
    const struct {
        const char *cause;
        const char *settings[4];
    } cases[] = {
        {"has an @", {"connect=postgresql://app:p@SECRET@db/shop"}},
        {"has an @", {"connect=postgresql://app:SECRET/p@db/shop"}},
        {"ambiguous", {"connect=postgresql://:SECRET@db:5432?application_name=a@b"}},
        {"not a number", {"connect=postgresql://app:SECRET"}},
        {"not a number", {"connect=redis://:SECRET?x=1@cache"}},
        {"does not encode", {"connect=postgresql://app:SECRET%@db"}},
        {"does not encode", {"connect=postgresql://db?password=SECRET%00"}},
        {"key=value", {"connect=postgresql://db?password=a&SECRET"}},
        {"single quotes", {"connect=host=db password=a SECRET"}},
        {"not closed", {"connect=host=db password='SECRET"}},
        {"would be ignored", {"connect=user= password=SECRET"}},
        {"would be ignored", {"connect=Host=db;Password=SECRET"}},
        {"is not tcp://", {"connect=mysql://db?password=SECRET"}},
        {"stand alone", {"connect=dbname=postgresql://app:SECRET@db"}},
        {"stand alone", {"connect=DATABASE_URL=postgresql://app:SECRET@db/shop"}},
        {"stand alone", {"connect=user=app host='redis://:SECRET/ x@db'"}},
        {"stand alone", {"connect=postgresql://db?host=postgresql://app:SECRET@db"}},
        {"stand alone", {"connect=postgresql://db?dbname=postgres%3A%2F%2Fapp%3ASECRET%40db"}},
        {"cannot keep", {"connect=host=db oauth_client_secret=SECRET"}},
        {"postgresql://", {"connect=postgresql+psycopg://app:SECRET@db"}},
        {"belongs in", {"connect=tls://app:SECRET@db:1"}},
        {"belongs in", {"connect=unix://:SECRET@/run/redis"}},
        {"belongs in", {"connect=unix:///run/redis?db=1&password=SECRET"}},
        {"database's number", {"connect=redis://:SECRET@cache/x"}},
        {"database's number", {"connect=rediss://cache?ssl_cert_reqs=none"}},
        {"1 to 65535", {"connect=redis://:SECRET@cache:0"}},
        {"key=value", {"postgresql://app:SECRET@db"}},
        {"key=value", {"password SECRET"}},
        {"unknown setting", {"postgresql://app:SECRET@db?sslmode=require"}},
        {"twice", {"connect=redis://:SECRET@cache", "password=SECRET2"}},
        {"left out", {"connect=redis://:SECRET@cache", "password_file=/p"}},
        {"510", {"connect=redis://cache", format("password=SECRET%0505d", 0)}},
        {"needs protocol", {"connect=tcp://db:1", "password=SECRET"}},
        {"agree", {"connect=redis://cache", "protocol=memcached"}},
        {"agree", {"connect=tcp://db:1", "protocol=postgresql"}},
        {"in connect", {"connect=host=db", "username=app"}},
        {"sslmode", {"connect=host=db", "tls_verify=no"}},
        {"tls://", {"connect=tcp://db:1", "tls_ca_file=/ca"}},
        {"tls_cert_file", {"connect=tls://db:1", "tls_key_file=/key"}},
        {"absolute", {"connect=tls://db:1", "tls_ca_file=ca"}},
        {"longer than 255", {format("description=%0256d", 0)}},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        const char *const *given = cases[i].settings;
        EXPECT_ERROR(slotbag_create("p", (const char *[]){"slots=1", given[0], given[1], NULL}),
                     -EINVAL, cases[i].cause);
        if (strstr(slotbag_errmsg(), "SECRET"))
            fail_msg("%s", slotbag_errmsg());
    }
    EXPECT_ERROR(slotbag_create("redis://:SECRET@cache", NULL), -EINVAL, "'redis://...'");
}

static void test_every_address_that_0_1_0_stored_is_read(void **state)
{
    (void)state;
    static const char *const stored[] = {
        "connect=unix:/x/password=1.sock", "connect=unix:/x/scram_client_key=1",
        "connect=unix://x/a@b.sock",       "connect=unix://a:b@/x",
        "connect=unix:///x?password=1",    "connect=tcp://password=1:80"};
    for (size_t i = 0; i < SB_LENGTH(stored); i++) {
        SB_AUTO_SETTINGS struct sb_settings settings = {0};
        struct sb_error error = {""};
        sb_settings_put(&settings, SB_SET_SLOTS, "1", &error);
        if (sb_settings_unpack(&settings, stored[i], strlen(stored[i]) + 1, &error) < 0 ||
            sb_settings_finish(&settings, &error) < 0)
            fail_msg("%s: %s", stored[i], error.text);
        assert_text(&settings, SB_SET_CONNECT, stored[i] + strlen("connect="));
    }
    CREATE("p", "slots=1", format("connect=unix:%s/password=1.sock", sandbox_root()));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_login_is_taken_out_of_an_address),
        TEST(test_an_address_says_where_to_dial),
        TEST(test_a_refusal_names_its_cause_and_shows_no_password),
        TEST(test_every_address_that_0_1_0_stored_is_read),
    };
    return RUN_ONCE(tests);
}
