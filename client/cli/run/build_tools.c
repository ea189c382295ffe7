#include "client/cli/run/build_tools.h"

#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>

#include "client/cli/cli.h"

#define FIRST_NINJA "1.13" /* with a jobserver client */

static const struct tool {
    const char *name;
    const char *with_values; /* its short options that take one */
    const char *first_version;
} tools[] = {
    {"make", "CEfIoW", NULL},
    {"gmake", "CEfIoW", NULL},
    {"ninja", "Cdfklw", FIRST_NINJA},
    {"ninja-build", "Cdfklw", FIRST_NINJA},
};

/* The word with a -j of anything but 1, or NULL. */
static const char *find_jobs_option(const struct tool *tool, char **words)
{
    for (; *words && strcmp(*words, "--") != 0; words++) {
        const char *word = *words;
        const char *jobs = NULL;
        if (!strncmp(word, "--jobs", 6) && (!word[6] || word[6] == '=')) {
            jobs = word + 6 + (word[6] == '=');
        } else if (word[0] == '-' && word[1] != '-') {
            size_t flags = strcspn(word, tool->with_values);
            const char *letter = memchr(word, 'j', flags);
            jobs = letter ? letter + 1 : NULL;
            words += !letter && word[flags] && !word[flags + 1] && words[1];
        }
        if (jobs && strcmp(*jobs || !words[1] ? jobs : words[1], "1") != 0)
            return word;
    }
    return NULL;
}

/* Leaves `version` empty if the program does not say. */
static void ask_version(char *program, char *version, size_t size)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return;
    SB_AUTO_CLOSE int answer = ends[0];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    pid_t pid = 0;
    int rc = posix_spawnp(&pid, program, &actions, NULL, (char *[]){program, "--version", NULL},
                          environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (rc != 0)
        return;
    ssize_t length = read(answer, version, size - 1);
    version[length > 0 ? length : 0] = '\0';
    version[strcspn(version, "\n")] = '\0';
    sb_close(&answer);
    waitpid(pid, NULL, 0);
}

void check_build_tool(char **command)
{
    const struct tool *tool = tools;
    while (strcmp(tool->name, basename(command[0])) != 0)
        if (++tool == tools + SB_LENGTH(tools))
            return;
    char version[64] = "";
    if (tool->first_version)
        ask_version(command[0], version, sizeof(version));
    /* Kitware's builds had the client earlier, and say so. */
    if (*version && strverscmp(version, tool->first_version) < 0 && !strstr(version, "jobserver"))
        cli_die("%s %s would ignore the jobserver; use %s or later, or replace --jobserver by "
                "--take N and give it -j N",
                tool->name, version, tool->first_version);
    const char *option = find_jobs_option(tool, command + 1);
    if (option)
        cli_die("with '%s', %s would ignore the jobserver; leave that option out", option,
                tool->name);
}
