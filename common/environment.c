#include "common/environment.h"

#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>

#include "common/cleanup.h"
#include "common/text.h"

/* umask(2) can only read it by changing it, under the feet of other threads. */
static unsigned long read_umask(void)
{
    unsigned long mask = 022;
    FILE *status = fopen("/proc/self/status", "re");
    if (!status)
        return mask;
    for (char line[128]; fgets(line, sizeof(line), status);)
        if (!strncmp(line, "Umask:", strlen("Umask:")))
            mask = strtoul(line + strlen("Umask:"), NULL, 8);
    fclose(status);
    return mask;
}

int sb_environment_capture(struct sb_environment *environment, const char *directory,
                           struct sb_error *error)
{
    /* A set-user-ID program's surroundings were chosen by somebody with fewer rights. */
    bool trusted = !getauxval(AT_SECURE);
    SB_AUTO_FREE char *here = directory || !trusted ? NULL : getcwd(NULL, 0);
    char *bytes = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&bytes, &length);
    if (!out)
        return sb_fail_errno(error, "cannot copy the environment");
    directory = here ? here : directory;
    fprintf(out, "%s%c%lo%c", directory ? directory : "", '\0', trusted ? read_umask() : 077, '\0');
    for (char **variable = environ; trusted && variable && *variable; variable++)
        fwrite(*variable, strlen(*variable) + 1, 1, out);
    int rc = fclose(out) == 0 ? 0 : sb_fail_errno(error, "cannot copy the environment");
    if (rc == 0 && length > SB_ENVIRONMENT_SIZE)
        rc = sb_fail(error, -E2BIG,
                     "the environment takes %s, and a pool's commands can keep at most %s; unset "
                     "its largest variables",
                     sb_size_text(length).text, sb_size_text(SB_ENVIRONMENT_SIZE).text);
    if (rc < 0)
        free(bytes);
    else
        *environment = (struct sb_environment){bytes, (uint32_t)length};
    return rc;
}

bool sb_settings_have_commands(const struct sb_settings *settings)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (settings->text[key] && sb_key_is_command(key))
            return true;
    return false;
}
