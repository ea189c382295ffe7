/*
 * Usage: host PLUGIN [pass], with bias forced on. The main thread has the pool's slot biased to it.
 * A second thread earns a bias in the plugin, and then takes that slot: through the plugin if the
 * handle is to be passed. It unloads the plugin before it ends.
 */
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <slotbag.h>

static struct slotbag *pool;

static int cycle_here(struct slotbag *handle)
{
    struct slotbag_lease lease;
    int rc = slotbag_borrow(handle, 0, &lease);
    return rc < 0 ? rc : slotbag_return(handle, &lease);
}

static void *use_plugin(void *arguments)
{
    char **argv = arguments;
    void *plugin = dlopen(argv[1], RTLD_NOW);
    if (!plugin)
        errx(1, "%s", dlerror());
    int (*use_own_pool)(void) = dlsym(plugin, "use_own_pool");
    int (*cycle_there)(struct slotbag *) = dlsym(plugin, "cycle");
    if (use_own_pool() < 0 || (argv[2] ? cycle_there : cycle_here)(pool) < 0)
        errx(1, "the second thread failed");
    dlclose(plugin);
    return NULL;
}

int main(int argc, char *argv[])
{
    pthread_t thread;
    if (argc < 2 || slotbag_open("p", NULL, &pool) < 0 || cycle_here(pool) < 0)
        errx(1, "%s", slotbag_errmsg());
    return pthread_create(&thread, NULL, use_plugin, argv) || pthread_join(thread, NULL);
}
