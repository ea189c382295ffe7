/* strerrordesc_np(), which only glibc has. musl's strerror() is as safe in threads. */
#ifndef SB_COMMON_STRERROR_H
#define SB_COMMON_STRERROR_H

#include <string.h>

#ifndef __GLIBC__
#define strerrordesc_np strerror
#endif

#endif
