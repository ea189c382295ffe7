#include "client/cli/trace/unwind.h"

#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <fcntl.h>
#include <string.h>
#include <sys/user.h>

#include "client/cli/cli.h"
#include "common/cleanup.h"

#define THE_THREAD 1 /* libdw wants a number for it */

struct unwinder {
    Dwfl *session;
    const struct wait_snapshot *snapshot;
    struct stack *stack;
    bool left_mappings;
};

struct known_frame {
    uint64_t key;
    struct frame frame;
};

/* Adds a file to a session: at this address, or with 0 where it was linked. NULL on failure. */
static Dwfl_Module *symbols_report(Dwfl *session, const struct file *file, uint64_t base)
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

static Dwarf_Word attribute_of(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    Dwarf_Word value = 0;
    dwarf_formudata(dwarf_attr(die, name, &attribute), &value);
    return value;
}

static bool is_in_our_header(const struct frame *frame)
{
    return frame->source && !strcmp(basename(frame->source), "slotbag-inline.h");
}

/* Part of a borrow is compiled into its caller, whose own line is the one to show. */
static void step_out_of_header(Dwarf_Die *unit, Dwarf_Addr address, struct frame *frame)
{
    SB_AUTO_FREE Dwarf_Die *innermost = NULL;
    SB_AUTO_FREE Dwarf_Die *scopes = NULL;
    Dwarf_Files *files = NULL;
    if (dwarf_getscopes(unit, address, &innermost) <= 0 ||
        dwarf_getsrcfiles(unit, &files, NULL) != 0)
        return;
    int count = dwarf_getscopes_die(innermost, &scopes);
    for (int i = 0; i < count && is_in_our_header(frame); i++) {
        if (dwarf_tag(&scopes[i]) != DW_TAG_inlined_subroutine)
            continue;
        frame->source = dwarf_filesrc(files, attribute_of(&scopes[i], DW_AT_call_file), NULL, NULL);
        frame->line = (int)attribute_of(&scopes[i], DW_AT_call_line);
    }
}

/* libdw asks an index of addresses, which clang does not write. Then each unit is tried. */
static Dwarf_Die *find_unit(Dwfl_Module *module, Dwarf_Addr address, Dwarf_Addr *bias)
{
    Dwarf_Die *unit = dwfl_module_addrdie(module, address, bias);
    if (unit && dwarf_haspc(unit, address - *bias) > 0)
        return unit;
    for (unit = NULL; (unit = dwfl_module_nextcu(module, unit, bias));)
        if (dwarf_haspc(unit, address - *bias) > 0)
            break;
    return unit;
}

static void find_line(Dwfl_Module *module, struct frame *frame)
{
    Dwarf_Addr bias = 0;
    Dwarf_Die *unit = find_unit(module, frame->address, &bias);
    Dwarf_Line *line = unit ? dwarf_getsrc_die(unit, frame->address - bias) : NULL;
    if (!line)
        return;
    frame->source = dwarf_linesrc(line, NULL, NULL);
    dwarf_lineno(line, &frame->line);
    if (is_in_our_header(frame))
        step_out_of_header(unit, frame->address - bias, frame);
}

/* The frame lasts as long as the trace. A file's symbols are read once, whoever maps it. */
static const struct frame *symbols_find(struct file *file, uint64_t address)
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
        find_line(module, frame);
    }
    return frame;
}

static pid_t next_thread(Dwfl *session, void *unwinder, void **thread)
{
    (void)session;
    if (*thread)
        return 0;
    *thread = unwinder;
    return THE_THREAD;
}

static bool read_stack(Dwfl *session, Dwarf_Addr address, Dwarf_Word *word, void *argument)
{
    (void)session;
    const struct wait_snapshot *snapshot = ((const struct unwinder *)argument)->snapshot;
    uint64_t offset = address - snapshot->address;
    if (offset > sizeof(snapshot->stack) - sizeof(*word))
        return false;
    memcpy(word, &snapshot->stack[offset], sizeof(*word));
    return true;
}

/* In the order in which DWARF numbers them. */
static bool set_registers(Dwfl_Thread *thread, void *argument)
{
    const struct wait_snapshot *snapshot = ((const struct unwinder *)argument)->snapshot;
#if defined(__x86_64__)
    struct user_regs_struct r;
    memcpy(&r, snapshot->registers, sizeof(r));
    Dwarf_Word words[] = {r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8,
                          r.r9,  r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rip};
    return dwfl_thread_state_registers(thread, 0, SB_LENGTH(words), words);
#elif defined(__aarch64__)
    Dwarf_Word words[33]; /* x0 to x30, sp, pc */
    memcpy(words, snapshot->registers, sizeof(words));
    dwfl_thread_state_register_pc(thread, words[32]);
    return dwfl_thread_state_registers(thread, 0, 32, words);
#else
    (void)thread, (void)snapshot;
    return false;
#endif
}

/* Unwind tables are in the file itself. */
static int find_no_debuginfo(Dwfl_Module *module, void **data, const char *name, Dwarf_Addr base,
                             const char *file, const char *link, GElf_Word crc, char **found)
{
    (void)module, (void)data, (void)name, (void)base;
    (void)file, (void)link, (void)crc, (void)found;
    return -1;
}

static void **file_of(Dwfl_Module *module)
{
    void **data = NULL;
    dwfl_module_info(module, &data, NULL, NULL, NULL, NULL, NULL, NULL);
    return data;
}

struct unwinder *unwinder_open(const struct mappings *mappings)
{
    static const Dwfl_Callbacks callbacks = {.find_debuginfo = find_no_debuginfo};
    static const Dwfl_Thread_Callbacks thread_callbacks = {.next_thread = next_thread,
                                                           .memory_read = read_stack,
                                                           .set_initial_registers = set_registers};
    struct unwinder *unwinder = or_die(calloc(1, sizeof(*unwinder)));
    unwinder->session = or_die(dwfl_begin(&callbacks));
    for (size_t i = 0; i < mappings->count; i++) {
        const struct mapping *mapping = &mappings->list[i];
        if (i > 0 && mapping->base == mapping[-1].base)
            continue; /* a second segment of code */
        Dwfl_Module *module = symbols_report(unwinder->session, mapping->file, mapping->base);
        if (module)
            *file_of(module) = mapping->file;
    }
    dwfl_report_end(unwinder->session, NULL, NULL);
    dwfl_attach_state(unwinder->session, NULL, THE_THREAD, &thread_callbacks, unwinder);
    return unwinder;
}

void unwinder_close(struct unwinder *unwinder)
{
    if (unwinder)
        dwfl_end(unwinder->session);
    free(unwinder);
}

static int add_frame(Dwfl_Frame *state, void *argument)
{
    struct unwinder *unwinder = argument;
    struct stack *stack = unwinder->stack;
    Dwarf_Addr address = 0;
    bool is_innermost = false;
    if (!dwfl_frame_pc(state, &address, &is_innermost))
        return DWARF_CB_ABORT;
    address -= !is_innermost; /* a return address may be on the line after the call */
    Dwfl_Module *module = dwfl_addrmodule(unwinder->session, address);
    Dwarf_Addr bias = 0;
    unwinder->left_mappings = !module || !dwfl_module_getelf(module, &bias);
    if (unwinder->left_mappings)
        return DWARF_CB_ABORT;
    stack->frames[stack->depth++] = symbols_find(*file_of(module), address - bias);
    return stack->depth < MAX_FRAMES ? DWARF_CB_OK : DWARF_CB_ABORT;
}

bool unwind(struct unwinder *unwinder, const struct wait_snapshot *snapshot, struct stack *stack)
{
    *unwinder = (struct unwinder){unwinder->session, snapshot, stack, false};
    stack->depth = 0;
    dwfl_getthread_frames(unwinder->session, THE_THREAD, add_frame, unwinder);
    return !unwinder->left_mappings;
}
