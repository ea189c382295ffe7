#include "client/cli/cli.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/clock.h"
#include "common/text.h"

#define PAUSE_STEP_NS (5 * SB_MS)
#define MOST_PAUSE_STEPS 50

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

void cli_add_argument(struct sb_call *call, const char *argument)
{
    static const struct sb_settings none;
    struct sb_environment *all = &call->environment;
    size_t length = all->length + strlen(argument) + 1;
    if (length > SB_ENVIRONMENT_SIZE)
        cli_die_of_usage("the arguments are longer than %s",
                         sb_size_text(SB_ENVIRONMENT_SIZE).text);
    all->bytes = or_die(realloc(all->bytes, length));
    memcpy(all->bytes + all->length, argument, length - all->length);
    all->length = (uint32_t)length;
    call->settings = &none; /* an environment is sent only with settings */
}

bool cli_ask_again(const struct sb_call *call, int times_asked, struct sb_answer *answer)
{
    struct timespec pause =
        sb_timespec(PAUSE_STEP_NS * (1 + sb_min((uint32_t)times_asked, MOST_PAUSE_STEPS)));
    nanosleep(&pause, NULL);
    struct sb_call question = *call;
    question.request.flags |= SB_REQUEST_ONLY_ASK;
    struct sb_error error;
    int rc = sb_call(&question, answer, &error);
    if (rc < 0 && rc != -ENOENT)
        cli_die("%s", error.text);
    return rc == 0;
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
