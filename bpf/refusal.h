/* Finds out why the kernel would not load or attach a probe. For one thread at a time. */
#ifndef SB_BPF_REFUSAL_H
#define SB_BPF_REFUSAL_H

#include <stdbool.h>

struct refusal {
    bool lacks_privilege; /* then the caller says which it needs */
    char text[160];
};

/* Before each attempt. libbpf's messages are noted, and printed only with LIBBPF_LOG_LEVEL. */
void refusal_listen(void);

/* After an attempt has failed with this errno. */
struct refusal refusal_of_load(int cause);
struct refusal refusal_of_attach(int cause);

#endif
