/* What a user gets from `make install` and `make demo`. Run it from the top of the source tree. */
#include <string.h>

#include "tests/support/expect.h"
#include "tests/support/installed.h"
#include "tests/support/servers.h"

static char *needed_by(const char *file)
{
    return SHELL("readelf -d '%s' | sed -n 's/.*(NEEDED).*\\[\\(.*\\)\\]/\\1/p'", file);
}

static void test_install_stays_within_destdir_and_prefix(void **state)
{
    (void)state;
    const char *destdir = scratch_directory();
    const char *prefix = sandbox_path("usr");
    const char *where = format("DESTDIR=%s PREFIX=%s", destdir, prefix);
    run_make(format("install %s", where));

    assert_int_equal(access(prefix, F_OK), -1);
    assert_string_equal(SHELL("find %s ! -type d ! -path '%s%s/*'", destdir, destdir, prefix), "");
    SHELL("cd %s%s; test -x bin/slotbag; test -x bin/slotbagd; ls -L include/slotbag.h "
          "lib/libslotbag.so lib/libslotbag.a libexec/slotbag/slotbag-cluster",
          destdir, prefix);
    const char *description = read_file(format("%s%s/lib/pkgconfig/slotbag.pc", destdir, prefix));
    ASSERT_CONTAINS(description, format("prefix=%s\n", prefix));
    ASSERT_CONTAINS(description, "Version: " SLOTBAG_VERSION);
    assert_null(strstr(description, destdir));

    run_make(format("uninstall %s", where));
    assert_string_equal(SHELL("find %s ! -type d -o -name slotbag", destdir), "");
}

static void test_the_installed_command_finds_its_tools(void **state)
{
    (void)state;
    const char *prefix = installed_prefix();
    ASSERT_CONTAINS(SHELL("%s/bin/slotbag top --help", prefix), "Usage: slotbag top");
    ASSERT_CONTAINS(SHELL("ln -s bin/slotbag %s/link; %s/link top --help", prefix, prefix),
                    "Usage: slotbag top");
}

static void test_both_libraries_export_the_header_and_nothing_else(void **state)
{
    (void)state;
    const char *prefix = installed_prefix();
    const char *declared =
        SHELL("${CC:-cc} -E -P %s/include/slotbag.h | grep -o 'slotbag_[a-z_]*(' | tr -d '(' | "
              "grep -v slotbag_private_ | sort -u",
              prefix);
    ASSERT_CONTAINS(declared, "slotbag_borrow\n");
    static const char names[] =
        "awk 'NF == 3 && $2 != \"A\" && !/slotbag_private_/ { sub(/@.*/, \"\", $3); print $3 }'";
    assert_string_equal(
        SHELL("nm -D --defined-only %s/lib/libslotbag.so | %s | sort", prefix, names), declared);
    assert_string_equal(
        SHELL("nm -g --defined-only %s/lib/libslotbag.a | grep -v stapsdt | %s | sort", prefix,
              names),
        declared);
}

static void test_the_library_has_a_soname_and_needs_libc_alone(void **state)
{
    (void)state;
    const char *library = built("lib/libslotbag.so");
    ASSERT_CONTAINS(SHELL("readelf -d '%s' | grep SONAME", library), "[libslotbag.so.");
    char *needed = needed_by(library);
    ASSERT_CONTAINS(needed, "libc.so");
    for (const char *name = NULL; *(name = strsep(&needed, "\n"));)
        if (!strstr(name, "libc.so") && !strstr(name, "ld-linux") && !strstr(name, "san.so"))
            fail_msg("the library needs %s", name);
}

static void test_the_header_stands_alone_in_strict_c(void **state)
{
    (void)state;
    SHELL("for standard in c99 c11; do ${CC:-cc} -std=$standard -pedantic -Wall -Wextra "
          "-Wconversion -Werror -fsyntax-only -O2 -x c %1$s/include/slotbag.h; done; "
          "clang -O2 -Wall -Wextra -Wold-style-cast -Wzero-as-null-pointer-constant -Werror "
          "-fsyntax-only -x c++ %1$s/include/slotbag.h",
          installed_prefix());
}

static void assert_example_runs(const char *prefix, const char *flags, const char *environment)
{
    SHELL("export PKG_CONFIG_PATH=%s/lib/pkgconfig; %s client/examples/worker.c %s -o %s/worker",
          prefix, matching_compiler(), flags, prefix);
    ASSERT_CONTAINS(SHELL("%s %s/worker ada 2 0", environment, prefix), "ada is done");
    assert_string_equal(SHELL("readlink /proc/%d/exe", daemon_pid()),
                        SHELL("realpath %s/bin/slotbagd", prefix));
}

static void test_the_example_builds_by_pkg_config_and_finds_its_daemon(void **state)
{
    (void)state;
    const char *prefix = installed_prefix();
    assert_example_runs(prefix, "$(pkg-config --cflags --libs slotbag)",
                        format("LD_LIBRARY_PATH=%s/lib", prefix));
}

static void test_the_example_links_statically(void **state)
{
    (void)state;
    const char *prefix = installed_prefix();
    assert_example_runs(prefix, format("-I%s/include %s/lib/libslotbag.a", prefix, prefix),
                        format("SLOTBAGD=%s/bin/slotbagd", prefix));
    assert_null(strstr(needed_by(format("%s/worker", prefix)), "slotbag"));
}

static void test_the_postgres_example_builds_by_pkg_config_and_finds_the_connector(void **state)
{
    (void)state;
    const char *prefix = installed_prefix();
    SHELL("export PKG_CONFIG_PATH=%s/lib/pkgconfig; %s client/examples/postgres_workers.c "
          "$(pkg-config --cflags --libs slotbag-pq) -o %s/workers",
          prefix, matching_compiler(), prefix);
    const char *uri = format("postgresql://127.0.0.1:%u/shop", reserve_address(AF_INET).port);
    SHELL("%s/bin/slotbag create postgres --slots 4 --fail-fast --connect %s", prefix, uri);
    EXPECT_REFUSED(
        RUN("env", format("LD_LIBRARY_PATH=%s/lib", prefix), format("%s/workers", prefix), uri),
        "Connection refused");
    const char *needed = needed_by(format("%s/bin/slotbagd", prefix));
    assert_true(!strstr(needed, "libpq") && !strstr(needed, "libssl"));
}

static void test_the_installed_daemon_finds_the_cluster_helper_and_loads_no_libcurl(void **state)
{
    (void)state;
    const char *prefix = installed_prefix();
    const char *nowhere = format("127.0.0.1:%u", reserve_address(AF_INET).port);
    const char *file = sandbox_path("conf");
    write_file(file, format("[p]\nslots = 1\ncluster = etcd://%s\n", nowhere));
    SHELL("%s/bin/slotbagd --detach --config %s", prefix, file);
    EXPECT_LOG("%s", nowhere);
    assert_null(strstr(needed_by(format("%s/bin/slotbagd", prefix)), "libcurl"));
}

static struct result configure_with_cmake(const char *project, const char *prefix,
                                          const char *lines)
{
    write_file(format("%s/CMakeLists.txt", project), lines);
    return RUN("env", format("CC=%s", SHELL("printf %%s \"%s\"", matching_compiler())), "cmake",
               "-S", project, "-B", format("%s/build", project),
               format("-DCMAKE_PREFIX_PATH=%s", prefix));
}

static void test_programs_build_by_cmake_from_a_prefix_that_was_moved(void **state)
{
    (void)state;
    if (RUN("sh", "-c", "command -v cmake").status != 0)
        lacking("cmake");
    const char *project = scratch_directory();
    const char *prefix = format("%s/moved", project);
    SHELL("mv %s %s; cp client/examples/worker.c %s", installed_prefix(), prefix, project);
    /* It calls nothing of libslotbag, which must be found all the same. */
    write_file(format("%s/postgres.c", project),
               "#include <slotbag-pq.h>\n"
               "int main(void) { slotbag_pq_close(0); return !PQlibVersion(); }\n");
    const char *head = "cmake_minimum_required(VERSION 3.19)\nproject(examples C)\n";
    succeeded(configure_with_cmake(project, prefix,
                                   format("%sfind_package(slotbag 0.1 REQUIRED)\n"
                                          "find_package(slotbag " SLOTBAG_VERSION
                                          " EXACT REQUIRED COMPONENTS pq)\n"
                                          "add_executable(shared worker.c)\n"
                                          "target_link_libraries(shared slotbag::slotbag)\n"
                                          "add_executable(static worker.c)\n"
                                          "target_link_libraries(static slotbag::static)\n"
                                          "add_executable(postgres postgres.c)\n"
                                          "target_link_libraries(postgres slotbag::pq)\n",
                                          head)));
    SHELL("env -u MAKEFLAGS cmake --build %s/build", project);

    ASSERT_CONTAINS(SHELL("%s/build/shared ada 2 0", project), "ada is done");
    assert_string_equal(SHELL("readlink /proc/%d/exe", daemon_pid()),
                        SHELL("realpath %s/bin/slotbagd", prefix));
    ASSERT_CONTAINS(SHELL("%s/build/static bob 2 0", project), "bob is done");
    assert_null(strstr(needed_by(format("%s/build/static", project)), "slotbag"));
    SHELL("%s/build/postgres", project);

    SHELL("rm %s/lib/libslotbag-pq.so", prefix);
    static const char *const refused[][2] = {{"99", "99"},
                                             {"0.1...<0.2", "range"},
                                             {"COMPONENTS mysql", "no component 'mysql'"},
                                             {"COMPONENTS pq", "libslotbag-pq is not installed"}};
    for (size_t i = 0; i < SB_LENGTH(refused); i++) {
        const char *lines = format("%sfind_package(slotbag %s REQUIRED NO_DEFAULT_PATH PATHS %s)\n",
                                   head, refused[i][0], prefix);
        struct result result = configure_with_cmake(project, prefix, lines);
        assert_int_not_equal(result.status, 0);
        ASSERT_CONTAINS(result.err, refused[i][1]);
    }
}

static void test_the_demo_survives_its_kills_and_clears_up(void **state)
{
    (void)state;
    const char *said = succeeded(RUN(built("examples/demo"))).out;
    ASSERT_CONTAINS(said, "whose holder died");
    ASSERT_CONTAINS(said, "ms after the kill");
    ASSERT_CONTAINS(said, "while waiting");
    assert_int_equal(count_of(said, "is done"), 2);

    const char *directory = strstr(said, "/dev/shm/");
    assert_non_null(directory);
    assert_int_equal(access(format("%.*s", (int)strcspn(directory, "\n"), directory), F_OK), -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_install_stays_within_destdir_and_prefix),
        TEST(test_the_installed_command_finds_its_tools),
        TEST(test_both_libraries_export_the_header_and_nothing_else),
        TEST(test_the_library_has_a_soname_and_needs_libc_alone),
        TEST(test_the_header_stands_alone_in_strict_c),
        TEST(test_the_example_builds_by_pkg_config_and_finds_its_daemon),
        TEST(test_the_example_links_statically),
        TEST(test_the_postgres_example_builds_by_pkg_config_and_finds_the_connector),
        TEST(test_the_installed_daemon_finds_the_cluster_helper_and_loads_no_libcurl),
        TEST(test_programs_build_by_cmake_from_a_prefix_that_was_moved),
        TEST(test_the_demo_survives_its_kills_and_clears_up),
    };
    return RUN_ONCE(tests);
}
