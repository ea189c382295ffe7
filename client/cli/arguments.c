#include "client/cli/arguments.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

#include "common/text.h"

#define MAX_OWN_OPTIONS 16
#define POSITIONAL 1
#define HELP 'h'
#define SYSTEM 998
#define UNSET 999
#define FIRST_OWN 1000
#define FIRST_SETTING 2000
#define SHARING_NOTE                                                                               \
    "Your pools are private. Add --system to use the pools that all users can share,\n"            \
    "or set " SB_DIR_VARIABLE " to the directory of another daemon."

struct table {
    struct option longs[MAX_OWN_OPTIONS + 2 * SB_KEY_COUNT + 4];
    char shorts[2 * MAX_OWN_OPTIONS + 4];
    char hyphenated[SB_KEY_COUNT][32];
};

static void print_settings(void)
{
    /* Each stands before the first setting of its group. */
    static const char *const headings[SB_KEY_COUNT] = {
        [SB_SET_SLOTS] = "Settings:",
        [SB_SET_QUEUES] = "Settings for passing slots between processes:",
        [SB_SET_FAIR] = "Settings for waiting:",
        [SB_SET_USER] = "Settings for who may use the pool, and how long it lasts:",
        [SB_SET_CLUSTER] = "Settings for a pool that spans hosts:",
        [SB_SET_MIN_IDLE] = "Settings for checking and replacing slots:",
        [SB_SET_CREATE] = "Settings for shell commands that look after values:",
        [SB_SET_CONNECT_TIMEOUT] = "Settings for connections:",
    };
    for (int key = 0; key < SB_KEY_COUNT; key++) {
        const struct sb_setting *setting = &sb_setting_table[key];
        if (headings[key])
            printf("\n%s\n", headings[key]);
        char form[64];
        snprintf(form, sizeof(form), "--%s %s", setting->name, setting->argument);
        for (char *at = form; (at = strchr(at, '_'));)
            *at = '-';
        printf("  %-28s %s", form, setting->help);
        if (setting->fallback)
            printf(" (default %s)", setting->fallback);
        putchar('\n');
    }
}

void cli_print_help(const struct cli_command *const commands[])
{
    puts("Usage: slotbag COMMAND [ARGUMENT]...\n"
         "Share GPUs, ports, buffers or connections between processes. A pool is a named\n"
         "set of slots, which processes borrow and return. For example:\n"
         "\n"
         "  slotbag create builds --slots 4\n"
         "  slotbag run builds -- make       # at most four of these run at once\n"
         "\nCommands:");
    for (size_t i = 0; commands[i]; i++)
        printf("  %-12s %s\n", commands[i]->name, commands[i]->summary);
    puts("\n`slotbag COMMAND --help` explains a command, `slotbag create --help` lists a\n"
         "pool's settings, and `slotbag --version` prints the version.\n\n" SHARING_NOTE);
}

void cli_help(const struct cli_command *command)
{
    printf("Usage: slotbag %s%s%s\n%c%s.\n", command->name, *command->arguments ? " " : "",
           command->arguments, command->summary[0] & ~0x20, command->summary + 1);
    if (command->options)
        printf("\n%s%s", *command->options == ' ' ? "Options:\n" : "", command->options);
    if (command->takes_settings)
        print_settings();
    puts("\n" SHARING_NOTE);
    exit(cli_finish(EXIT_SUCCESS));
}

static void build_table(const struct cli_syntax *syntax, struct table *table)
{
    struct option *next = table->longs;
    char *letters = stpcpy(table->shorts, "-:h"); /* in order, and silent: we print the errors */
    *next++ = (struct option){"help", no_argument, NULL, HELP};
    *next++ = (struct option){"system", no_argument, NULL, SYSTEM};
    for (int i = 0; syntax->options && syntax->options[i].name; i++) {
        const struct cli_option *own = &syntax->options[i];
        *next++ = (struct option){own->name, own->text ? required_argument : no_argument, NULL,
                                  FIRST_OWN + i};
        if (own->letter)
            letters += sprintf(letters, "%c%s", own->letter, own->text ? ":" : "");
    }
    if (syntax->settings)
        *next++ = (struct option){SB_UNSET, required_argument, NULL, UNSET};
    for (int key = 0; syntax->settings && key < SB_KEY_COUNT; key++) {
        const char *name = sb_setting_table[key].name;
        int argument =
            sb_setting_table[key].form == SB_FORM_SWITCH ? optional_argument : required_argument;
        *next++ = (struct option){name, argument, NULL, FIRST_SETTING + key};
        if (!strchr(name, '_'))
            continue;
        for (size_t i = 0; name[i]; i++)
            table->hyphenated[key][i] = (char)(name[i] == '_' ? '-' : name[i]);
        *next++ = (struct option){table->hyphenated[key], argument, NULL, FIRST_SETTING + key};
    }
}

/* Every user can read a process's arguments, for as long as it runs. */
static void take_setting(struct sb_settings *settings, enum sb_key key, char *value)
{
    struct sb_error error;
    if (sb_settings_put(settings, key, value, &error) < 0)
        cli_die_of_usage("%s", error.text);
    enum sb_form form = sb_setting_table[key].form;
    if (form == SB_FORM_PASSWORD ||
        (form == SB_FORM_ADDRESS && strcmp(value, settings->text[key]) != 0))
        explicit_bzero(value, strlen(value));
}

static void take_pair(struct sb_settings *settings, char *pair)
{
    struct sb_error error;
    size_t length = strcspn(pair, "=");
    int key = sb_settings_key(pair, length, &error);
    if (key < 0)
        cli_die_of_usage("%s", error.text);
    take_setting(settings, (enum sb_key)key, pair + length + 1);
}

static void take_option(const struct cli_syntax *syntax, int option)
{
    if (option >= FIRST_SETTING) {
        take_setting(syntax->settings, (enum sb_key)(option - FIRST_SETTING), optarg);
        return;
    }
    const struct cli_option *own = syntax->options;
    while (option != own->letter && option != FIRST_OWN + (own - syntax->options))
        own++;
    if (own->text)
        *own->text = optarg;
    else
        *own->flag = true;
}

static _Noreturn void refuse(char **argv, const struct cli_syntax *syntax,
                             const struct table *table, int option)
{
    char letter[] = {'-', (char)optopt, '\0'};
    const char *given = optopt > 0 && optopt < SYSTEM && strncmp(argv[optind - 1], "--", 2) != 0
                            ? letter
                            : argv[optind - 1];
    if (option == ':')
        cli_die_of_usage("%s needs a value", given);
    const char *kind = syntax->settings ? "setting or option" : "option";
    size_t length = strcspn(given, "=");
    struct sb_guess guess = {""};
    for (const struct option *known = table->longs; known->name; known++) {
        char spelt[sizeof(table->hyphenated[0]) + 2];
        snprintf(spelt, sizeof(spelt), "--%s", known->name);
        sb_guess(&guess, given, length, spelt);
    }
    if (*guess.text)
        cli_die_of_usage("unknown %s '%.*s'%s", kind, (int)length, given, guess.text);
    cli_die_of_usage("unknown %s '%.*s'; see slotbag %s --help", kind, (int)length, given, argv[0]);
}

static bool lacks_operand(const struct cli_syntax *syntax)
{
    return syntax->operand.text && !*syntax->operand.text;
}

const char *cli_parse(const struct cli_command *command, char **argv,
                      const struct cli_syntax *syntax)
{
    struct table table = {0};
    build_table(syntax, &table);
    int argc = 0;
    while (argv[argc])
        argc++;
    const char *pool = NULL;
    struct sb_error error;
    for (int option = 0;
         (option = getopt_long(argc, argv, table.shorts, table.longs, NULL)) != -1;) {
        if (option == HELP)
            cli_help(command);
        if (option == '?' || option == ':')
            refuse(argv, syntax, &table, option);
        /* As after an unquoted variable that is empty. */
        if (syntax->command && option != POSITIONAL && optarg == argv[optind - 1] &&
            !strcmp(argv[optind - 1], "--"))
            cli_die_of_usage("%s needs a value", argv[optind - 2]);
        if (option >= FIRST_SETTING && !optarg) /* a switch: its yes or no may be left out */
            optarg = argv[optind] && sb_parse_switch(argv[optind]) >= 0 ? argv[optind++] : "yes";
        if (option == SYSTEM) {
            sb_run_dir_choose_system();
        } else if (option == UNSET) {
            if (sb_settings_unset(syntax->settings, optarg, &error) < 0)
                cli_die_of_usage("%s", error.text);
        } else if (option != POSITIONAL) {
            take_option(syntax, option);
        } else if (!pool && !syntax->takes_no_pool) {
            pool = optarg;
        } else if (lacks_operand(syntax)) {
            *syntax->operand.text = optarg;
        } else if (syntax->settings && !syntax->command && strchr(optarg, '=')) {
            take_pair(syntax->settings, optarg);
        } else {
            optind--;
            break;
        }
    }
    if (!pool && argv[optind] && !syntax->takes_no_pool && !syntax->command)
        pool = argv[optind++];
    if (argv[optind] && lacks_operand(syntax))
        *syntax->operand.text = argv[optind++];
    if (syntax->command)
        *syntax->command = argv + optind;
    else if (argv[optind])
        cli_die_of_usage("unexpected argument '%s'; see slotbag %s --help",
                         sb_quote(argv[optind]).text, argv[0]);
    if (!pool && !syntax->pool_is_optional && !syntax->takes_no_pool)
        cli_die_of_usage("the pool's name is missing; see slotbag %s --help", argv[0]);
    if (lacks_operand(syntax))
        cli_die_of_usage("%s is missing after the pool's name '%s'; see slotbag %s --help",
                         syntax->operand.name, pool, argv[0]);
    if (pool && sb_check_name(pool, &error) < 0)
        cli_die_of_usage("%s", error.text);
    return pool;
}
