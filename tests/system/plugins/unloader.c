/*
 * Usage: unloader PLUGIN. Has the plugin borrow from "own", and unloads it with that pool open. It
 * fails unless that gave it a second thread, and took it away again.
 */
#include <dlfcn.h>
#include <err.h>
#include <glob.h>
#include <unistd.h>

static size_t count_threads(void)
{
    glob_t threads = {0};
    glob("/proc/self/task/*", 0, NULL, &threads);
    size_t count = threads.gl_pathc;
    globfree(&threads);
    return count;
}

int main(int argc, char *argv[])
{
    void *plugin = argc > 1 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!plugin)
        errx(1, "%s", dlerror());
    int (*hold_own_slot)(void) = dlsym(plugin, "hold_own_slot");
    if (hold_own_slot() < 0 || count_threads() != 2)
        errx(1, "the plugin has no slot, or no thread");
    dlclose(plugin);
    if (dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD))
        errx(1, "the plugin is still loaded");
    alarm(20);
    while (count_threads() > 1) /* a thread that has been joined is listed for a moment more */
        usleep(1000);
    return 0;
}
