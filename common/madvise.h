/* madvise(2), with the advice of Linux 5.14 that glibc before 2.35 and musl 1.2.3 do not name. */
#ifndef SB_COMMON_MADVISE_H
#define SB_COMMON_MADVISE_H

#include <sys/mman.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

#endif
