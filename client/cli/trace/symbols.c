#include "client/cli/trace/symbols.h"

#include <fcntl.h>

#include "common/cleanup.h"

struct known_frame {
    uint64_t key;
    struct frame frame;
};

Dwfl_Module *symbols_report(Dwfl *session, const struct file *file, uint64_t base)
{
    SB_AUTO_CLOSE int fd = fcntl(file->fd, F_DUPFD_CLOEXEC, 0);
    Dwfl_Module *module =
        fd < 0 ? NULL : dwfl_report_elf(session, file->name, file->name, fd, base, base == 0);
    if (module)
        sb_take_fd(&fd);
    return module;
}

static void open_symbols(struct file *file)
{
    /* By build ID under /usr/lib/debug. The standard search would also ask debuginfod servers. */
    static const Dwfl_Callbacks callbacks = {.find_debuginfo = dwfl_build_id_find_debuginfo};
    file->frames = (struct table)TABLE_OF(struct known_frame);
    file->symbols = or_die(dwfl_begin(&callbacks));
    symbols_report(file->symbols, file, 0);
    dwfl_report_end(file->symbols, NULL, NULL);
}

const struct frame *symbols_find(struct file *file, uint64_t address)
{
    if (!file->symbols)
        open_symbols(file);
    struct frame *frame = &((struct known_frame *)table_get(&file->frames, &address))->frame;
    if (frame->file)
        return frame;
    *frame = (struct frame){.address = address, .file = file->name};
    Dwfl_Module *module = dwfl_addrmodule(file->symbols, address);
    if (module) {
        frame->function = dwfl_module_addrname(module, address);
        frame->source = dwfl_lineinfo(dwfl_module_getsrc(module, address), NULL, &frame->line, NULL,
                                      NULL, NULL);
    }
    return frame;
}
