/*
 * When the kernel will not take the probes, the daemon and `slotbag trace` name the real cause.
 * Lockdown lasts until a reboot, so tests/guest/init tries that one.
 */
#include <elf.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/stat.h>

#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/seccomp.h"
#include "tests/support/tracer.h"

#define DAEMON "bin/slotbagd"
#define TRACER "libexec/slotbag/trace"

/* Has the probes read beyond their stack wherever they would have read the clock. */
static size_t break_probes(char *object)
{
    static const struct bpf_insn good = {.code = BPF_JMP | BPF_CALL, .imm = BPF_FUNC_ktime_get_ns};
    static const struct bpf_insn bad = {
        .code = BPF_LDX | BPF_MEM | BPF_DW, .src_reg = BPF_REG_10, .off = 8};
    Elf64_Ehdr header;
    memcpy(&header, object, sizeof(header));
    if (header.e_machine != EM_BPF)
        return 0;
    size_t count = 0;
    char *end = object + header.e_shoff;
    for (char *at = object; (at = memmem(at, (size_t)(end - at), &good, sizeof(good))); count++)
        memcpy(at, &bad, sizeof(bad));
    return count;
}

static char *copy_with_broken_probes(const char *program)
{
    char *copy = sandbox_path(basename(program));
    succeeded(RUN("cp", built(program), copy));
    SB_AUTO_CLOSE int fd = open(copy, O_RDWR | O_CLOEXEC);
    size_t size = (size_t)lseek(fd, 0, SEEK_END);
    char *file = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    assert_ptr_not_equal(file, MAP_FAILED);
    size_t count = 0;
    for (char *at = file; (at = memmem(at, size - (size_t)(at - file), ELFMAG, SELFMAG)); at++)
        count += break_probes(at);
    munmap(file, size);
    assert_true(count > 0);
    return copy;
}

/* Each test takes one thing away from a host that otherwise has probes. */
static void require_probes_and_no_daemon(void)
{
    require_probes();
    succeeded(SLOTBAG("shutdown"));
}

static const char *reason_of_daemon(void (*prepare)(void))
{
    succeeded(program_finish(program_start(
        prepare, (const char *const[]){built("bin/slotbag"), "create", "p", "slots=1", NULL})));
    assert_false(daemon_has_probes());
    return text_field(json_object_get(status_json(), "daemon"), "reason");
}

static const char *reason_of_tracer(void (*prepare)(void), const char *tracer)
{
    struct result result =
        program_finish(program_start(prepare, (const char *const[]){tracer, "-d", "1", NULL}));
    expect_failure(result, 1, "slotbag top");
    return result.err;
}

static void expect_only_cause(const char *reason, const char *cause)
{
    static const char *const causes[] = {"root", "BTF", "verifier", "lockdown", "seccomp"};
    ASSERT_CONTAINS(reason, cause);
    for (size_t i = 0; i < SB_LENGTH(causes); i++)
        if (!strstr(cause, causes[i]) && strstr(reason, causes[i]))
            fail_msg("'%s' is blamed too: %s", causes[i], reason);
}

static void expect_of_both(void (*prepare)(void), const char *cause)
{
    expect_only_cause(reason_of_daemon(prepare), cause);
    expect_only_cause(reason_of_tracer(prepare, built(TRACER)), cause);
}

static void unset_variable(void *name)
{
    unsetenv(name);
}

static void set_variable(char *name, const char *value)
{
    setenv(name, value, true);
    at_test_end(unset_variable, name);
}

static void test_the_verifier_is_quoted(void **state)
{
    (void)state;
    require_probes_and_no_daemon();
    set_variable("SLOTBAGD", copy_with_broken_probes(DAEMON));
    const char *reasons[] = {reason_of_daemon(NULL),
                             reason_of_tracer(NULL, copy_with_broken_probes(TRACER))};
    for (size_t i = 0; i < SB_LENGTH(reasons); i++) {
        expect_only_cause(reasons[i], "verifier");
        ASSERT_CONTAINS(reasons[i], "off=8 size=8");
    }
    assert_null(strstr(reasons[1], "6.1"));
    assert_reclaims("p");
}

static void pass_for_linux_2_6(void)
{
    personality(UNAME26);
}

static void test_a_refused_trace_says_when_the_kernel_is_too_old(void **state)
{
    (void)state;
    require_probes();
    ASSERT_CONTAINS(reason_of_tracer(pass_for_linux_2_6, copy_with_broken_probes(TRACER)),
                    "tracing needs Linux 6.1");
}

static void test_libbpf_logs_when_asked(void **state)
{
    (void)state;
    require_probes();
    set_variable("LIBBPF_LOG_LEVEL", "debug");
    struct result result = RUN(copy_with_broken_probes(TRACER));
    ASSERT_CONTAINS(result.err, "BEGIN PROG LOAD LOG");
    ASSERT_CONTAINS(result.err, "the kernel's verifier");
}

static void test_a_kernel_without_btf(void **state)
{
    (void)state;
    require_probes_and_no_daemon();
    private_mounts();
    mount_tmpfs("/sys/kernel/btf", NULL);
    /* libbpf also looks for a kernel's image in these. */
    static const char *const others[] = {"/boot", "/usr/lib/debug", "/lib/modules"};
    for (size_t i = 0; i < SB_LENGTH(others); i++)
        if (access(others[i], F_OK) == 0)
            mount_tmpfs(others[i], NULL);
    expect_of_both(NULL, "no BTF");
}

static void test_a_kernel_without_uprobes(void **state)
{
    (void)state;
    require_probes();
    private_mounts();
    mount_tmpfs("/sys/bus/event_source/devices", NULL);
    expect_only_cause(reason_of_tracer(NULL, built(TRACER)), "no uprobes");
}

static void filter_bpf(void)
{
    refuse_system_call(SYS_bpf, EPERM);
}

static void test_root_behind_a_filter_is_not_told_to_be_root(void **state)
{
    (void)state;
    require_probes_and_no_daemon();
    expect_of_both(filter_bpf, "seccomp");
}

/* Newer libbpf attaches by a command of bpf(), where the kernel has it. */
static void filter_attaching(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_bpf, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, BPF_LINK_CREATE, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EACCES),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){SB_LENGTH(steps), steps});
    refuse_system_call(SYS_perf_event_open, EACCES);
}

static void test_a_refused_attach_is_not_blamed_on_privilege(void **state)
{
    (void)state;
    require_root();
    require_probes();
    struct result result = program_finish(
        program_start(filter_attaching, (const char *const[]){built(TRACER), "-d", "1", NULL}));
    EXPECT_REFUSED(result, "seccomp");
    assert_null(strstr(result.err, "needs root"));
}

static void remove_bpf(void)
{
    refuse_system_call(SYS_bpf, ENOSYS);
}

static void test_a_kernel_without_bpf(void **state)
{
    (void)state;
    expect_of_both(remove_bpf, "no bpf() system call");
}

static void enter_user_namespace(void)
{
    if (unshare(CLONE_NEWUSER) < 0)
        abort();
    write_file("/proc/self/uid_map", "0 0 1");
}

static void test_root_of_a_user_namespace_is_told_that_it_is_one(void **state)
{
    (void)state;
    require_root();
    ASSERT_CONTAINS(reason_of_tracer(enter_user_namespace, built(TRACER)), "user namespace");
}

int main(void)
{
    continue_in_a_copy_of_the_build();
    const struct CMUnitTest tests[] = {
        TEST(test_the_verifier_is_quoted),
        TEST(test_a_refused_trace_says_when_the_kernel_is_too_old),
        TEST(test_libbpf_logs_when_asked),
        TEST(test_a_kernel_without_btf),
        TEST(test_a_kernel_without_uprobes),
        TEST(test_root_behind_a_filter_is_not_told_to_be_root),
        TEST(test_a_refused_attach_is_not_blamed_on_privilege),
        TEST(test_a_kernel_without_bpf),
        TEST(test_root_of_a_user_namespace_is_told_that_it_is_one),
    };
    return RUN_ONCE(tests);
}
