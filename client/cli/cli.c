#include "client/cli/cli.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/text.h"

static int failure_status = -1;

void cli_fail_with(int status)
{
    failure_status = status;
}

void cli_exit(int status)
{
    exit(failure_status < 0 ? status : failure_status);
}

void cli_say(const char *format, ...)
{
    char raw[1024];
    char text[2 * sizeof(raw)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof(raw), format, arguments);
    va_end(arguments);
    fprintf(stderr, "slotbag: %s\n", sb_printable(text, sizeof(text), raw));
}

void *or_die(void *allocated)
{
    if (!allocated)
        cli_die("out of memory");
    return allocated;
}

int cli_finish(int status)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        cli_die("cannot write the output: %m");
    return status;
}

static void say_why_waiting(const char *cause)
{
    cli_say("still waiting: %s", cause);
}

void cli_call(const struct sb_call *call, struct sb_answer *answer)
{
    struct sb_call interactive = *call;
    interactive.interactive = true;
    interactive.on_delay = say_why_waiting;
    struct sb_error error;
    if (sb_call(&interactive, answer, &error) < 0)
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
