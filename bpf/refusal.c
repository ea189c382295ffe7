/*
 * An errno does not tell the cause: the verifier gives EACCES as a lack of privilege does, and
 * lockdown gives EINVAL. So this reads what libbpf said, and what the process is allowed.
 */
#include "bpf/refusal.h"

#include <bpf/libbpf.h>
#include <linux/capability.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "common/cleanup.h"
#include "common/text.h"

#define FIRST_USER_NAMESPACE 0xeffffffdu /* PROC_USER_INIT_INO */
#define KERNEL_TYPES "/sys/kernel/btf/vmlinux"
#define LOG_BEGINS "-- BEGIN PROG LOAD LOG --"
#define LOG_TOTALS "\nprocessed " /* the line before says what is wrong */

static struct {
    char first_warning[120];
    char from_verifier[120];
} heard;

static libbpf_print_fn_t print_as_usual;

static void copy_line(char *out, size_t size, const char *line)
{
    snprintf(out, size, "%.*s", (int)strcspn(line, "\n"), line);
}

static void note_warning(const char *warning)
{
    if (!*heard.first_warning)
        copy_line(heard.first_warning, sizeof(heard.first_warning), warning);
    const char *log = strstr(warning, LOG_BEGINS);
    const char *totals = log ? strstr(log, LOG_TOTALS) : NULL;
    const char *before = totals ? memrchr(log, '\n', (size_t)(totals - log)) : NULL;
    if (before)
        copy_line(heard.from_verifier, sizeof(heard.from_verifier), before + 1);
}

__attribute__((format(printf, 2, 0))) static int on_message(enum libbpf_print_level level,
                                                            const char *format, va_list arguments)
{
    va_list again;
    va_copy(again, arguments);
    char *warning = NULL;
    if (level == LIBBPF_WARN && vasprintf(&warning, format, again) >= 0) {
        note_warning(warning);
        free(warning);
    }
    va_end(again);
    return getenv("LIBBPF_LOG_LEVEL") ? print_as_usual(level, format, arguments) : 0;
}

void refusal_listen(void)
{
    if (!print_as_usual)
        print_as_usual = libbpf_set_print(on_message);
    memset(&heard, 0, sizeof(heard));
}

static bool has_capability(unsigned capability)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    return syscall(SYS_capget, &header, sets) == 0 &&
           sets[capability / 32].effective >> capability % 32 & 1;
}

static bool is_in_user_namespace(void)
{
    struct stat namespace;
    return stat("/proc/self/ns/user", &namespace) == 0 && namespace.st_ino != FIRST_USER_NAMESPACE;
}

static struct refusal because(const char *words, const char *detail)
{
    struct refusal refusal = {0};
    char raw[2 * sizeof(refusal.text)];
    snprintf(raw, sizeof(raw), "%s%s", words, detail);
    sb_printable(refusal.text, sizeof(refusal.text), raw);
    return refusal;
}

static struct refusal explain(int cause, bool is_capable)
{
    if (cause != EPERM && cause != EACCES)
        return because(*heard.first_warning ? heard.first_warning : strerror(cause), "");
    if (is_in_user_namespace())
        return because("the kernel allows no probes from inside a user namespace", "");
    if (is_capable)
        return because("a seccomp filter or a security module forbids probes", "");
    return (struct refusal){.lacks_privilege = true, .text = "the process lacks privilege"};
}

/* The one helper that lockdown takes from the probes, which the verifier then does not know. */
static bool is_locked_down(void)
{
    return strstr(heard.from_verifier, " bpf_probe_read");
}

struct refusal refusal_of_load(int cause)
{
    if (is_locked_down())
        return because("the kernel's lockdown (confidentiality) forbids probes to read its memory",
                       "");
    if (*heard.from_verifier)
        return because("the kernel's verifier rejects the probes: ", heard.from_verifier);
    if (cause == ENOSYS)
        return because("the kernel offers no bpf() system call", "");
    if (cause != EPERM && cause != EACCES && access(KERNEL_TYPES, F_OK) < 0)
        return because("the kernel shows no BTF at " KERNEL_TYPES, "");
    return explain(cause, has_capability(CAP_SYS_ADMIN) ||
                              (has_capability(CAP_BPF) && has_capability(CAP_PERFMON)));
}

struct refusal refusal_of_attach(int cause)
{
    return explain(cause, has_capability(CAP_SYS_ADMIN));
}
