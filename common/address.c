#include "common/address.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/cleanup.h"
#include "common/text.h"

#define BLANK " \t\r\n\f\v"
#define ENCODING_HINT "in a password, write @ as %40, / as %2F, & as %26 and % as %25"

struct splitter {
    struct sb_address *address;
    enum sb_protocol protocol;
    char *end; /* of address->rest */
    struct sb_error *error;
};

static bool starts_with(const char *text, const char *prefix)
{
    return !strncasecmp(text, prefix, strlen(prefix));
}

static bool is_postgres_uri(const char *text)
{
    return starts_with(text, "postgresql://") || starts_with(text, "postgres://");
}

enum sb_protocol sb_address_protocol(const char *text)
{
    if (starts_with(text, "redis://") || starts_with(text, "rediss://"))
        return SB_REDIS;
    const char *after_key = text + strspn(text, SB_ALPHANUMERIC "_");
    bool has_keywords = after_key > text && after_key[strspn(after_key, BLANK)] == '=';
    return has_keywords || is_postgres_uri(text) ? SB_POSTGRES : SB_NO_PROTOCOL;
}

static void keep(struct splitter *splitter, const char *text, size_t length)
{
    splitter->end = mempcpy(splitter->end, text, length);
}

static int refuse_uri(struct splitter *splitter, const char *cause)
{
    return sb_fail(splitter->error, -EINVAL, "connect: the URI %s; %s", cause, ENCODING_HINT);
}

/* Replaces *decoded. Empty text gives NULL. */
static int percent_decode(struct splitter *splitter, const char *text, size_t length,
                          char **decoded)
{
    sb_free_secret(*decoded);
    char *out = *decoded = length ? calloc(1, length + 1) : NULL;
    if (length && !out)
        return sb_fail_errno(splitter->error, "connect");
    for (size_t at = 0; at < length; at++, out++) {
        *out = text[at];
        if (*out != '%')
            continue;
        bool is_escape = at + 2 < length && strspn(text + at + 1, SB_HEX_DIGITS) >= 2;
        if (!is_escape ||
            !(*out = (char)strtol((char[]){text[at + 1], text[at + 2], '\0'}, NULL, 16)))
            return refuse_uri(splitter, "has a % that does not encode a character");
        at += 2;
    }
    return 0;
}

/* As in a pasted "DATABASE_URL=postgresql://app:PASSWORD@db", which would be shown whole. */
static int check_no_login_inside(struct splitter *splitter, const char *value)
{
    for (const char *at = value; at && (at = strstr(at, "://"));) {
        at += strlen("://");
        const char *colon = at + strcspn(at, ":@");
        if (*colon == ':' && strchr(colon, '@'))
            return sb_fail(
                splitter->error, -EINVAL,
                "connect: a URI with a password must stand alone, with no key before it");
    }
    return 0;
}

/* Where a parameter's value goes, or NULL if it stays in the address. */
static char **place_of(struct splitter *splitter, const char *key)
{
    struct sb_address *address = splitter->address;
    if (!strcmp(key, "password"))
        return &address->password;
    if (splitter->protocol == SB_REDIS)
        return strcmp(key, "username") ? NULL : &address->username;
    return strcmp(key, "sslpassword") ? NULL : &address->key_password;
}

/* As in libpq, it ends at the first '@' before any '/'. Advances *text past it. */
static int split_user_info(struct splitter *splitter, const char **text)
{
    const char *user = *text;
    size_t length = strcspn(user, splitter->protocol == SB_REDIS ? "@/?" : "@/");
    if (user[length] != '@')
        return 0;
    *text += length + 1;
    size_t user_length = strcspn(user, ":@");
    int rc = 0;
    if (splitter->protocol == SB_REDIS) {
        rc = percent_decode(splitter, user, user_length, &splitter->address->username);
    } else if (user_length) {
        keep(splitter, user, user_length);
        keep(splitter, "@", 1);
    }
    if (rc < 0 || user_length == length)
        return rc;
    return percent_decode(splitter, user + user_length + 1, length - user_length - 1,
                          &splitter->address->password);
}

/* What follows a colon here is a port, or else a password whose '@' is missing or comes late. */
static bool has_only_numeric_ports(const char *hosts)
{
    for (const char *at = hosts; *at && !strchr("/?", *at); at++) {
        if (*at == '[')
            at += strcspn(at, "]/?") - 1;
        else if (*at == ':' && !strchr(",/?", at[1 + strspn(at + 1, SB_DIGITS)]))
            return false;
    }
    return true;
}

static int split_query(struct splitter *splitter, const char *query)
{
    const char *separator = "?";
    for (size_t length = 0; *query; query += length + (query[length] == '&')) {
        length = strcspn(query, "&");
        size_t key_length = strcspn(query, "=&@");
        if (!key_length || query[key_length] != '=')
            return refuse_uri(splitter, "has a parameter that is not of the form key=value");
        SB_AUTO_FREE char *key = NULL;
        int rc = percent_decode(splitter, query, key_length, &key);
        char **place = rc == 0 ? place_of(splitter, key) : NULL;
        char *value = NULL;
        if (rc == 0)
            rc = percent_decode(splitter, query + key_length + 1, length - key_length - 1,
                                place ? place : &value);
        if (rc == 0)
            rc = check_no_login_inside(splitter, value);
        sb_free_secret(value);
        if (rc < 0)
            return rc;
        if (place)
            continue;
        keep(splitter, separator, 1);
        keep(splitter, query, length);
        separator = "&";
    }
    return 0;
}

static int split_uri(struct splitter *splitter, const char *text)
{
    for (; *text != ':'; text++)
        *splitter->end++ = (char)(*text | 0x20); /* libpq knows only the lower case */
    keep(splitter, "://", 3);
    text += 3;
    int rc = split_user_info(splitter, &text);
    if (rc < 0)
        return rc;
    size_t length = strcspn(text, "?@");
    if (text[length] == '@')
        return refuse_uri(splitter, "has an @ in its host or its database");
    if (!has_only_numeric_ports(text))
        return refuse_uri(splitter, "has a port that is not a number");
    keep(splitter, text, length);
    return text[length] ? split_query(splitter, text + length + 1) : 0;
}

/* Reads a value of libpq's key=value form. Gives what follows it, or NULL if a quote is open. */
static const char *read_value(const char *text, char *value)
{
    bool quoted = *text == '\'';
    for (text += quoted; *text && !strchr(quoted ? "'" : BLANK, *text); text++) {
        if (*text == '\\' && !*++text)
            break;
        *value++ = *text;
    }
    *value = '\0';
    return quoted && !*text ? NULL : text + quoted;
}

static int split_keyword(struct splitter *splitter, const char **text, char *value)
{
    const char *pair = *text;
    size_t key_length = strspn(pair, SB_ALPHANUMERIC "_");
    const char *at = pair + key_length + strspn(pair + key_length, BLANK);
    if (!key_length || *at != '=')
        return sb_fail(splitter->error, -EINVAL,
                       "connect: a word is not of the form key=value; a value with spaces needs "
                       "single quotes");
    const char *end = read_value(at + 1 + strspn(at + 1, BLANK), value);
    if (!end)
        return sb_fail(splitter->error, -EINVAL, "connect: a quote is not closed");
    *text = end + strspn(end, BLANK);
    char key[16] = "";
    memcpy(key, pair, key_length < sizeof(key) ? key_length : 0);
    if (!strcmp(key, "dbname") && strstr(value, "://"))
        return sb_fail(splitter->error, -EINVAL, "connect: a URI must stand alone, not in dbname");
    char **place = place_of(splitter, key);
    if (!place) {
        keep(splitter, " ", splitter->end > splitter->address->rest);
        keep(splitter, pair, (size_t)(end - pair));
        return check_no_login_inside(splitter, value);
    }
    sb_free_secret(*place);
    *place = *value ? strdup(value) : NULL;
    return *value && !*place ? sb_fail_errno(splitter->error, "connect") : 0;
}

static int split_keywords(struct splitter *splitter, const char *text)
{
    size_t size = strlen(text) + 1;
    SB_AUTO_FREE char *value = malloc(size);
    if (!value)
        return sb_fail_errno(splitter->error, "connect");
    int rc = 0;
    while (rc == 0 && *text)
        rc = split_keyword(splitter, &text, value);
    explicit_bzero(value, size);
    if (splitter->end == splitter->address->rest)
        keep(splitter, "postgresql://", strlen("postgresql://"));
    return rc;
}

static bool assigns_to(const char *text, const char *key)
{
    for (const char *at = text; (at = strcasestr(at, key));) {
        at += strlen(key);
        if (at[strspn(at, BLANK)] == '=')
            return true;
    }
    return false;
}

/* In "user= password=x" or "Host=h;Password=x", libpq would take a secret for another value. */
static int check_no_secret_is_left(const char *rest, struct sb_error *error)
{
    static const char *const unsupported[] = {"oauth_client_secret", "scram_client_key",
                                              "scram_server_key"};
    for (size_t i = 0; i < SB_LENGTH(unsupported); i++)
        if (assigns_to(rest, unsupported[i]))
            return sb_fail(error, -EINVAL, "connect: %s is a secret that a pool cannot keep",
                           unsupported[i]);
    if (!assigns_to(rest, "password"))
        return 0;
    return sb_fail(error, -EINVAL,
                   "connect: the address has a password in a place where it would be ignored; "
                   "check the value before it, or "
                   "use the setting `password`");
}

static int split(const char *text, struct sb_address *address, struct sb_error *error)
{
    address->rest = calloc(2, strlen(text) + sizeof("postgresql://"));
    if (!address->rest)
        return sb_fail_errno(error, "connect");
    struct splitter splitter = {address, sb_address_protocol(text), address->rest, error};
    if (splitter.protocol == SB_NO_PROTOCOL) {
        keep(&splitter, text, strlen(text));
        return 0;
    }
    int rc = splitter.protocol == SB_REDIS || is_postgres_uri(text)
                 ? split_uri(&splitter, text)
                 : split_keywords(&splitter, text);
    return rc < 0 ? rc : check_no_secret_is_left(address->rest, error);
}

/* What is left is stored, and split again by each daemon, so that must change nothing. */
int sb_split_address(const char *text, struct sb_address *address, struct sb_error *error)
{
    int rc = split(text, address, error);
    struct sb_address again = {0};
    if (rc == 0)
        rc = split(address->rest, &again, error);
    if (rc == 0 && (again.password || again.key_password || strcmp(again.rest, address->rest) != 0))
        rc = sb_fail(error, -EINVAL,
                     "connect: the address is ambiguous; percent-encode its password");
    sb_address_free(&again);
    return rc;
}

int sb_check_new_address(const char *text, struct sb_error *error)
{
    const char *after_user =
        starts_with(text, "unix://") ? strpbrk(text + strlen("unix://"), ":/") : NULL;
    bool has_user_info = after_user && *after_user == ':' && strchr(after_user, '@');
    if (!has_user_info && !strcasestr(text, "?password=") && !strcasestr(text, "&password="))
        return 0;
    return sb_fail(error, -EINVAL, "connect: " SB_MISPLACED_PASSWORD);
}

void sb_address_free(struct sb_address *address)
{
    sb_free_secret(address->rest);
    free(address->username);
    sb_free_secret(address->password);
    sb_free_secret(address->key_password);
}
