/* What the command line says on standard error. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/cli/cli.h"
#include "common/text.h"

static int failure_status = EXIT_FAILURE;
static int usage_status = EXIT_USAGE;

void cli_fail_with(int status)
{
    failure_status = usage_status = status;
}

__attribute__((format(printf, 1, 0))) static void say(const char *format, va_list arguments)
{
    char raw[1024];
    char text[2 * sizeof(raw)];
    vsnprintf(raw, sizeof(raw), format, arguments);
    fprintf(stderr, "slotbag: %s\n", sb_printable(text, sizeof(text), raw));
}

void cli_say(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
}

void cli_die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    exit(failure_status);
}

void cli_die_of_usage(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    exit(usage_status);
}

static void say_why_waiting(const char *cause)
{
    cli_say("still waiting: %s", cause);
}

void cli_call(const struct sb_call *call, struct sb_answer *answer)
{
    struct sb_call attended = *call;
    attended.attended = true;
    attended.on_delay = say_why_waiting;
    struct sb_error error;
    if (sb_call(&attended, answer, &error) < 0)
        cli_die("%s", error.text);
    if (*answer->reply.message.text)
        cli_say("%s", answer->reply.message.text);
}

struct sb_error cli_diagnose(const struct sb_run_dir *run_dir, enum sb_topic topic)
{
    struct sb_call call = {
        .run_dir = *run_dir,
        .request = {.protocol = SB_PROTOCOL, .op = SB_OP_DIAGNOSE, .index = topic},
        .never_start = true};
    struct sb_answer answer;
    struct sb_error ignored;
    return sb_call(&call, &answer, &ignored) < 0 ? (struct sb_error){""} : answer.reply.message;
}
