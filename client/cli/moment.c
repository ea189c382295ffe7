#include "client/cli/moment.h"

#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/quantity.h"

#define LAST_SECOND (INT64_MAX / SB_SECOND - 1)

static struct tm day_of(int64_t ns)
{
    time_t seconds = ns / SB_SECOND;
    struct tm day;
    localtime_r(&seconds, &day);
    day.tm_hour = day.tm_min = day.tm_sec = 0;
    return day;
}

static int64_t ns_of(time_t seconds)
{
    return (seconds < 0 ? 0 : seconds > LAST_SECOND ? LAST_SECOND : seconds) * SB_SECOND;
}

static int64_t local_ns(struct tm fields, int days_later)
{
    fields.tm_mday += days_later;
    fields.tm_isdst = -1;
    return ns_of(mktime(&fields));
}

/* Gives what follows it, or NULL. */
static const char *read_time_of_day(const char *text, struct tm *fields)
{
    const char *rest = strptime(text, "%H:%M", fields);
    return rest && *rest == ':' ? strptime(rest, ":%S", fields) : rest;
}

static const char *read_day(const char *text, int64_t now, struct tm *fields)
{
    static const char *const days_ago[] = {"today", "yesterday"};
    *fields = day_of(now);
    for (int days = 0; days < (int)SB_LENGTH(days_ago); days++) {
        if (!strncmp(text, days_ago[days], strlen(days_ago[days]))) {
            fields->tm_mday -= days;
            return text + strlen(days_ago[days]);
        }
    }
    const char *rest = strptime(text, "%Y-%m-%d", fields);
    struct tm normal = *fields;
    timegm(&normal);
    return normal.tm_mday == fields->tm_mday && fields->tm_year >= 70 ? rest : NULL;
}

static bool parse_date(const char *text, int64_t now, int64_t *moment_ns)
{
    struct tm fields;
    const char *rest = read_day(text, now, &fields);
    if (rest && (*rest == ' ' || *rest == 'T'))
        rest = read_time_of_day(rest + 1, &fields);
    if (rest && !*rest) {
        *moment_ns = local_ns(fields, 0);
        return true;
    }
    struct tm zone = {0};
    if (!rest || !(rest = strptime(rest, "%z", &zone)) || *rest)
        return false;
    *moment_ns = ns_of(timegm(&fields) - zone.tm_gmtoff);
    return true;
}

bool moment_parse(const char *text, int64_t after_ns, int64_t *moment_ns)
{
    int64_t now = sb_wall_ns();
    uint64_t ns = 0;
    if (*text == '@' && sb_parse_quantity(text + 1, SB_SECONDS, &ns) == 0) {
        *moment_ns = ns < INT64_MAX ? (int64_t)ns : INT64_MAX;
        return true;
    }
    if (!strcmp(text, "now") || sb_parse_quantity(text, SB_DURATION, &ns) == 0) {
        *moment_ns = ns < (uint64_t)now ? now - (int64_t)ns : 0;
        return true;
    }
    struct tm fields = day_of(after_ns ? after_ns : now);
    const char *rest = read_time_of_day(text, &fields);
    if (!rest || *rest)
        return parse_date(text, now, moment_ns);
    int64_t that_day_ns = local_ns(fields, 0);
    *moment_ns = local_ns(fields, after_ns ? that_day_ns < after_ns : -(that_day_ns > now));
    return true;
}
