/* Runs the main() of a shared object, which brings in its libraries as late as a plugin does. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    void *object = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    int (*run)(void) = object ? (int (*)(void))dlsym(object, "main") : NULL;
    if (run)
        return run();
    fprintf(stderr, "%s\n", argc == 2 ? dlerror() : "give the path of a shared object");
    return 1;
}
