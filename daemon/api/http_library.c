#include "daemon/api/http_library.h"

#include <dlfcn.h>
#include <errno.h>

#define FIND(name) &&(mhd.name = (typeof(mhd.name))dlsym(library, "MHD_" #name))

struct mhd mhd;

int mhd_load(struct sb_error *error)
{
    void *library = dlopen("libmicrohttpd.so.12", RTLD_NOW);
    if (library MHD_FUNCTIONS(FIND))
        return 0;
    return sb_fail(error, -ELIBACC,
                   "--metrics needs libmicrohttpd; install it (on Debian, libmicrohttpd12): %s",
                   dlerror());
}
