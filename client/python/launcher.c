/*
 * The `slotbag` and `slotbagd` scripts of the Python package. Each runs the program of its own name
 * that is in the package, without the time that Python takes to start.
 *
 * An installer tells a script nothing of where the package went, so this looks in the places that
 * a virtual environment, --user, --prefix and --target use.
 */
#include <err.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/lib/slotbag.h"

/* Several Pythons may share a prefix, each with a release of its own. */
#define THIS_RELEASE "slotbag-" SLOTBAG_VERSION ".dist-info"
#define FAILED 125 /* as for a failure of `slotbag run` itself */

/* Gives a pattern that matches only this text. */
static void escape(const char *text, char *pattern)
{
    for (; *text; text++) {
        if (strchr("\\*?[", *text))
            *pattern++ = '\\';
        *pattern++ = *text;
    }
    *pattern = '\0';
}

int main(int argc, char **argv)
{
    static const char *const places[] = {"lib/python3*/*-packages", "lib64/python3*/*-packages",
                                         "."};
    (void)argc;
    char self[PATH_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof(self) - 1) < 0)
        err(FAILED, "cannot find where slotbag is installed");
    const char *name = strrchr(self, '/') + 1;
    const char *prefix = dirname(dirname(self));
    char escaped[2 * PATH_MAX];
    escape(prefix, escaped);
    for (size_t i = 0; i < sizeof(places) / sizeof(*places); i++) {
        char path[3 * PATH_MAX];
        snprintf(path, sizeof(path), "%s/%s/" THIS_RELEASE, escaped, places[i]);
        glob_t found;
        if (glob(path, 0, NULL, &found) != 0)
            continue;
        snprintf(path, sizeof(path), "%s/slotbag/bin/%s", dirname(found.gl_pathv[0]), name);
        execv(path, argv);
        err(FAILED, "cannot run %s", path);
    }
    errx(FAILED, "the Python package is not under %s; run it as `python3 -m slotbag`", prefix);
}
