/*
 * The files that a process runs code from. They are opened through /proc, which reaches into any
 * container and to files that have since been replaced. Those with probes are attached to, once.
 */
#ifndef SB_TRACE_FILES_H
#define SB_TRACE_FILES_H

#include <time.h>

#include "bpf/wait_probe.h"
#include "client/cli/trace/table.h"

struct file {
    struct {
        uint64_t device;
        uint64_t inode;
    } key;
    struct timespec changed; /* tells it from a later file with its number, if it is not open */
    int fd;                  /* open if it has probes, or may be wanted for symbols; else -1 */
    bool has_probes;
    char *name;

    /* For unwind.c. */
    struct Dwfl *symbols;
    struct table frames;
};

struct mapping {
    struct file *file;
    uint64_t base;
};

struct mappings {
    size_t count;
    struct mapping list[];
};

void files_start(struct wait_probe *probe, bool keep_open);

/* `proc` is a descriptor of the /proc that has this PID. For free(); or NULL, with errno set. */
struct mappings *files_scan(int proc, uint32_t pid);
bool files_have_probes(const struct mappings *mappings);

#endif
