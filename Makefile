# make deps   install what is missing      make test    run the tests
# make        build                        make bench   measure, beside other pools
# make demo   watch workers being killed   make install [PREFIX=...] [DESTDIR=...]
# make deb    build Debian packages        make wheel   build a Python wheel [PYTHON=...]

VERSION := $(shell sed -n 's/.*SLOTBAG_VERSION "\(.*\)"/\1/p' client/lib/slotbag.h)
SONAME := libslotbag.so.0
PQ_SONAME := libslotbag-pq.so.0

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
TOOLDIR := $(abspath $(BINDIR)/../libexec/slotbag)
DATADIR ?= $(PREFIX)/share
BUILD ?= build

CFLAGS ?= -O2 -g
CLANG ?= clang
OBJCOPY ?= objcopy
PKG_CONFIG ?= pkg-config

# Whatever asks a tool is expanded late (=), since `deps` may only just have installed that tool.
BPFTOOL ?= $(shell scripts/find-bpftool)
libs = $(shell $(PKG_CONFIG) --libs $(1))
DAEMON_LIBS = $(call libs,liburing libbpf)
CLUSTER_LIBS = $(call libs,libcurl libcrypto jansson)
PQ_CPPFLAGS = -Iclient/pq -isystem $(shell $(PKG_CONFIG) --variable=includedir libpq)

WARNINGS := -Wall -Wextra -Wconversion -Wshadow -Wstrict-prototypes -Wformat=2 $(if $(WERROR),-Werror)
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
OWN_CPPFLAGS := -std=gnu11 -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -I. -Iclient/lib -isystem $(BUILD)/bpf \
	-DSB_VERSION='"$(VERSION)"' -DSB_BINDIR='"$(BINDIR)"'
# Without the alignment, an unrelated change moves the fast paths and their speed by up to 8%.
COMPILE = $(CC) $(OWN_CPPFLAGS) $(CPPFLAGS) $(WARNINGS) $(SANITIZERS) -pthread -fPIC \
	-fvisibility=hidden -falign-functions=64 $(CFLAGS) -MMD -MP
LINK = $(CC) $(SANITIZERS) -pthread $(CFLAGS) $(LDFLAGS)
BPF_FLAGS = -target bpf -std=gnu11 -ffreestanding -O2 -g -I. -Wall -Wextra $(if $(WERROR),-Werror) \
	$(addprefix -idirafter ,$(wildcard /usr/include/$(PROCESSOR)-linux-gnu*)) -D__TARGET_ARCH_$(BPF_ARCH)
PROCESSOR = $(firstword $(subst -, ,$(shell $(CC) -dumpmachine)))
BPF_ARCH = $(patsubst x86_64,x86,$(patsubst aarch64,arm64,$(PROCESSOR)))
# For programs that use the library as any other program would.
WITH_LIBRARY = -L$(BUILD)/lib -lslotbag -Wl,-rpath,'$$ORIGIN/../lib'

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(filter-out %.bpf.c,$(wildcard $(1))))
SHM := $(call objects,shm/*.c common/*.c)
CLIENT := $(call objects,client/lib/*.c) $(SHM)
DAEMON := $(call objects,daemon/*.c $(patsubst %,daemon/%/*.c,api kind os pool store) bpf/exit_probe.c bpf/refusal.c) $(SHM)
CLI_COMMON := $(call objects,$(addprefix client/cli/,arguments.c cli.c report*.c tools.c)) $(CLIENT)
SKELETONS := $(patsubst %.bpf.c,$(BUILD)/%.skel.h,$(wildcard bpf/*.bpf.c))
SHARED := $(BUILD)/lib/libslotbag.so
PROGRAMS := $(BUILD)/bin/slotbag $(BUILD)/bin/slotbagd
TOOLS := $(patsubst client/cli/%/main.c,$(BUILD)/libexec/slotbag/%,$(wildcard client/cli/*/main.c))
CONNECTOR := $(BUILD)/libexec/slotbag/slotbag-connector
CLUSTER_HELPER := $(BUILD)/libexec/slotbag/slotbag-cluster
PQ_SHARED := $(BUILD)/lib/libslotbag-pq.so
WHEEL := $(BUILD)/wheel
EXAMPLES := $(BUILD)/examples/worker $(BUILD)/examples/demo
ALL_EXAMPLES := $(patsubst client/%.c,$(BUILD)/%,$(wildcard client/examples/*.c))
SUITE_SOURCES := $(sort $(shell find tests -name 'test_*.c'))
suite = $(BUILD)/tests/$(basename $(notdir $(1)))
SUITES := $(foreach source,$(SUITE_SOURCES),$(call suite,$(source)))

PAGES := $(patsubst docs/%.md,$(BUILD)/%,$(wildcard docs/man/*.md))

.PHONY: need-liburing need-libbpf
.PHONY: deb wheel docs all deps demo test test-programs test-python soak fuzz bench install uninstall lint format clean FORCE
.DELETE_ON_ERROR:
.SECONDARY:

all: $(PROGRAMS) $(TOOLS) $(CONNECTOR) $(CLUSTER_HELPER) $(SHARED) $(PQ_SHARED) $(BUILD)/lib/libslotbag.a $(EXAMPLES)

deps:
	@scripts/deps $(DEPS)

# Everything that is built waits for this file, and so, even with -j, for `deps` if that was asked.
# It changes when the flags do.
FLAGS := $(BUILD)/flags
$(FLAGS): FORCE | $(filter deps,$(MAKECMDGOALS))
	@mkdir -p $(@D)
	@echo '$(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $(SANITIZE) $(WERROR)' > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

$(BUILD)/bindir: FORCE | $(FLAGS)
	@echo '$(BINDIR)' | cmp -s - $@ || echo '$(BINDIR)' > $@
$(BUILD)/obj/client/lib/autostart.o: $(BUILD)/bindir

# liburing 2.3 brought io_uring_get_events(). libbpf 1.1 is the oldest that has been tried.
OLDEST_liburing := 2.3
OLDEST_libbpf := 1.1
need-liburing need-libbpf: need-%: | $(FLAGS)
	@$(PKG_CONFIG) --atleast-version=$(OLDEST_$*) $* || { \
		echo "slotbag needs $* $(OLDEST_$*) or later, and this system has" \
			"$$($(PKG_CONFIG) --modversion $* 2> /dev/null || echo none that $(PKG_CONFIG) can find)." \
			"docs/install.md says what to do." >&2; exit 1; }
$(BUILD)/obj/daemon/os/poller.o: | need-liburing

MAY_USE_LIBPQ := daemon/connector/% client/pq/% client/examples/% tests/%
$(BUILD)/obj/%.o: %.c $(FLAGS)
	@mkdir -p $(@D)
	$(COMPILE) $(if $(filter $(MAY_USE_LIBPQ),$<),$(PQ_CPPFLAGS)) -c $< -o $@

$(BUILD)/bpf/%.bpf.o: bpf/%.bpf.c $(wildcard bpf/*.h) shm/probes.h shm/word.h $(FLAGS) | need-libbpf
	@mkdir -p $(@D)
	$(CLANG) $(BPF_FLAGS) -c $< -o $@.full
	$(BPFTOOL) gen object $@ $@.full

$(BUILD)/bpf/%.skel.h: $(BUILD)/bpf/%.bpf.o
	$(BPFTOOL) gen skeleton $< > $@
$(call objects,bpf/*.c): $(SKELETONS)

# nodelete: threads may still run the library's destructor after a dlclose().
$(SHARED): $(CLIENT) client/lib/slotbag.map
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,$(SONAME),--version-script=client/lib/slotbag.map,-z,nodelete \
		-Wl,-Bsymbolic-functions $(CLIENT) -o $@.$(VERSION)
	ln -sf $(@F).$(VERSION) $(@D)/$(SONAME)
	ln -sf $(SONAME) $@

$(PQ_SHARED): $(call objects,client/pq/*.c) client/pq/slotbag-pq.map $(SHARED)
	$(LINK) -shared -Wl,-soname,$(PQ_SONAME),--version-script=$(filter %.map,$^),-z,nodelete \
		$(filter %.o,$^) -L$(@D) -lslotbag $(call libs,libpq) -o $@.$(VERSION)
	ln -sf $(@F).$(VERSION) $(@D)/$(PQ_SONAME)
	ln -sf $(PQ_SONAME) $@

# One object, so that the archive too exports nothing but the API, and the anchor that its probes
# must share with those of the program.
$(BUILD)/lib/libslotbag.a: $(CLIENT)
	@mkdir -p $(@D)
	$(CC) -r -nostdlib $^ -o $(BUILD)/obj/slotbag.o
	$(OBJCOPY) --localize-hidden $(BUILD)/obj/slotbag.o
	$(OBJCOPY) --globalize-symbol=_.stapsdt.base $(BUILD)/obj/slotbag.o
	rm -f $@ && $(AR) rcs $@ $(BUILD)/obj/slotbag.o

$(BUILD)/bin/slotbagd $(WHEEL)/bin/slotbagd: $(DAEMON)
	@mkdir -p $(@D)
	$(LINK) $^ $(DAEMON_LIBS) -o $@

# A program of its own, so that the daemon loads neither libpq nor OpenSSL.
$(CONNECTOR) $(WHEEL)/libexec/slotbag/slotbag-connector: \
		$(call objects,daemon/connector/*.c common/error.c common/text.c \
		$(addprefix daemon/os/,connector_message.c half_close.c privileges.c sock_diag.c))
	@mkdir -p $(@D)
	$(LINK) $^ $(call libs,libpq openssl) -o $@

# Likewise, so that the daemon loads neither libcurl nor jansson.
$(CLUSTER_HELPER) $(WHEEL)/libexec/slotbag/slotbag-cluster: \
		$(call objects,daemon/cluster/*.c common/*.c \
		$(addprefix daemon/os/,cluster_message.c privileges.c))
	@mkdir -p $(@D)
	$(LINK) $^ $(CLUSTER_LIBS) -o $@

# The dynamic loader would be a sixth of the cost of `slotbag run`.
CLI_LINKAGE ?= $(if $(SANITIZE),,$(if $(filter /%,$(shell $(CC) -print-file-name=libjansson.a)),-static-pie))

$(BUILD)/bin/slotbag $(WHEEL)/bin/slotbag: \
		$(call objects,client/cli/*.c client/cli/run/*.c client/cli/doctor/*.c) $(CLIENT)
	@mkdir -p $(@D)
	$(LINK) $(CLI_LINKAGE) $^ $(call libs,jansson) -o $@

# Programs of their own, so that `slotbag run` does not pay for loading their libraries.
$(BUILD)/libexec/slotbag/top $(WHEEL)/libexec/slotbag/top: \
		$(call objects,client/cli/top/*.c) $(CLI_COMMON)
	@mkdir -p $(@D)
	$(LINK) $^ $(call libs,ncursesw) -o $@

$(BUILD)/libexec/slotbag/trace $(WHEEL)/libexec/slotbag/trace: \
		$(call objects,client/cli/trace/*.c bpf/wait*.c bpf/refusal.c) $(CLI_COMMON)
	@mkdir -p $(@D)
	$(LINK) $^ $(call libs,libbpf libdw libelf jansson) -o $@

$(BUILD)/examples/%: $(BUILD)/obj/client/examples/%.o $(SHARED)
	@mkdir -p $(@D)
	$(LINK) $< $(WITH_LIBRARY) $(OWN_LIBS) -o $@

$(BUILD)/examples/redis_workers $(BUILD)/tests/test_connections: OWN_LIBS = $(call libs,hiredis)

# These need libslotbag as a direct dependency, since their run path serves only those.
WITH_PQ = -Xlinker --no-as-needed -lslotbag -lslotbag-pq $(call libs,libpq)
PQ_USERS := $(filter %/postgres_workers,$(ALL_EXAMPLES)) $(BUILD)/tests/test_postgres_soak \
	$(foreach source,$(filter tests/client/pq/%,$(SUITE_SOURCES)),$(call suite,$(source)))
$(PQ_USERS): private OWN_LIBS = $(WITH_PQ)
$(PQ_USERS): $(PQ_SHARED)
$(foreach source,$(wildcard tests/daemon/kind/test_postgres*.c),$(call suite,$(source))): \
	private OWN_LIBS = $(call libs,libpq)
$(BUILD)/tests/test_etcd: $(call objects,daemon/cluster/etcd*.c)
$(BUILD)/tests/test_cluster_sharing: $(call objects,tests/daemon/cluster/simulation.c \
	$(addprefix daemon/cluster/,asking.c demand.c plan.c sharing.c))
$(BUILD)/tests/test_cluster_helper $(BUILD)/tests/test_cluster_recovery: \
	$(call objects,tests/daemon/cluster/played_daemon.c daemon/os/cluster_message.c)
$(BUILD)/tests/test_etcd: private OWN_LIBS = $(CLUSTER_LIBS)
$(BUILD)/tests/test_tls: private OWN_LIBS = $(call libs,openssl)

demo: all
	@$(BUILD)/examples/demo

# The suites reach into segments, so they link the protocol too.
$(foreach source,$(SUITE_SOURCES),$(eval $(call suite,$(source)): $(call objects,$(source))))
$(SUITES): $(call objects,tests/support/*.c) $(SHM) $(SHARED)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(WITH_LIBRARY) $(call libs,cmocka jansson) $(OWN_LIBS) -o $@

test-programs: all $(ALL_EXAMPLES) $(SUITES)

test: test-programs
	@tests/run $(if $(ONLY),$(ONLY:%=$(BUILD)/tests/test_%),$(SUITES))

test-python: all
	@client/python/tests/run $(abspath $(BUILD))

soak: all $(filter %soak %every_call,$(SUITES))
	EVERY_STEP=1 $(BUILD)/tests/test_every_call
	SOAK_SECONDS=600 $(BUILD)/tests/test_cluster_soak
	SOAK_FAULTS=100000 $(BUILD)/tests/test_soak
	SOAK_FAULTS=10000 $(BUILD)/tests/test_temporary_soak
	SOAK_FAULTS=10000 $(BUILD)/tests/test_jobserver_soak
	SOAK_FAULTS=10000 $(BUILD)/tests/test_postgres_soak

# Wants CC=clang SANITIZE=fuzzer-no-link,address,undefined.
FUZZERS := $(patsubst tests/%.c,$(BUILD)/%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_SUPPORT := $(filter-out $(call objects,tests/fuzz/fuzz_*.c),$(call objects,tests/fuzz/*.c))
FUZZ_SECONDS ?= 10

$(BUILD)/fuzz/%: $(BUILD)/obj/tests/fuzz/%.o $(FUZZ_SUPPORT) $(filter-out %/main.o,$(DAEMON))
	@mkdir -p $(@D)
	$(LINK) -fsanitize=fuzzer $^ $(DAEMON_LIBS) -o $@

fuzz: $(FUZZERS)
	@tests/fuzz/run $(BUILD) $(FUZZ_SECONDS)

JARS := $(addprefix /usr/share/java/,HikariCP.jar commons-pool2.jar slf4j-api.jar slf4j-nop.jar)

$(BUILD)/bench/bench: $(call objects,tests/bench/*.c) $(SHARED) $(PQ_SHARED)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(WITH_LIBRARY) $(WITH_PQ) $(call libs,jansson hiredis) -lm -ldl -o $@

$(BUILD)/bench/bench-static: $(call objects,tests/bench/*.c client/pq/*.c) $(BUILD)/lib/libslotbag.a
	@mkdir -p $(@D)
	$(LINK) $^ $(call libs,jansson hiredis libpq) -lm -ldl -o $@

# Without the header's inline code, so that it also runs on the library that BASELINE names.
$(BUILD)/obj/calls/%.o: %.c $(FLAGS)
	@mkdir -p $(@D)
	$(COMPILE) $(PQ_CPPFLAGS) -DSLOTBAG_NO_INLINE -c $< -o $@

# It is linked to a copy without symbol versions, or the loader would refuse an older library.
$(BUILD)/bench/bench-calls: $(patsubst %.c,$(BUILD)/obj/calls/%.o,$(wildcard tests/bench/*.c client/pq/*.c)) $(SHARED)
	@mkdir -p $(@D)/unversioned
	$(LINK) -shared -Wl,-soname,$(SONAME) $(CLIENT) -o $(@D)/unversioned/libslotbag.so
	$(LINK) $(filter %.o,$^) -L$(@D)/unversioned $(WITH_LIBRARY) -Wl,-z,lazy $(call libs,jansson hiredis libpq) -lm -ldl -o $@

# A peer whose packages are missing is left out, and the benchmark says so.
bench: all $(addprefix $(BUILD)/bench/,bench bench-static bench-calls)
	@if $(PKG_CONFIG) --exists libdpdk; then \
		$(CC) -std=gnu11 -D_GNU_SOURCE -I. -Iclient/lib $(CFLAGS) $$($(PKG_CONFIG) --cflags libdpdk) \
		tests/bench/dpdk/*.c $(addprefix tests/bench/,child.c workers.c number.c os.c) \
		$$($(PKG_CONFIG) --libs libdpdk) -pthread -lm -o $(BUILD)/bench/dpdk; fi
	@if [ -x tests/bench/iceoryx/build ]; then tests/bench/iceoryx/build $(BUILD)/bench; fi
	@if command -v javac > /dev/null && ls $(JARS) > /dev/null 2>&1; then \
		javac -cp $(subst $() ,:,$(JARS)) -d $(BUILD)/bench/classes tests/bench/java/*.java; fi
	@PATH="$(abspath $(BUILD)/bin):$$PATH" $(BUILD)/bench/bench -c $(BUILD)/bench/chart.svg $(BENCH)
	@$(if $(BENCH),,printf '\nLinked statically:\n' && \
		PATH="$(abspath $(BUILD)/bin):$$PATH" $(BUILD)/bench/bench-static shapes)
	@$(if $(BENCH),,printf '\nThrough plain calls (FFI, programs built with the header of 0.1.0):\n' && \
		PATH="$(abspath $(BUILD)/bin):$$PATH" $(BUILD)/bench/bench-calls single)

# The settings' page takes its table from the parser. A test fails if it is out of date.
docs: $(BUILD)/bin/slotbag
	scripts/settings-table $< < docs/man/slotbag-settings.5.md > $(BUILD)/settings.md
	cp $(BUILD)/settings.md docs/man/slotbag-settings.5.md

$(BUILD)/man/%: docs/man/%.md scripts/man-page $(FLAGS)
	@mkdir -p $(@D)
	scripts/man-page $(VERSION) $< > $@

# What is installed is staged under the build first, so that `uninstall` has the same list.
STAGE := $(BUILD)/stage
FILL = sed -e 's|@PREFIX@|$(PREFIX)|; s|@BINDIR@|$(BINDIR)|; s|@LIBDIR@|$(LIBDIR)|' \
	-e 's|@INCLUDEDIR@|$(INCLUDEDIR)|; s|@VERSION@|$(VERSION)|' \
	-e 's|@INCLUDEDIR_FROM_LIBDIR@|$(shell realpath -ms --relative-to='$(LIBDIR)' '$(INCLUDEDIR)')|'
put = install -D -m $(1) $(2) '$(STAGE)$(strip $(3))'
put_in = install -D -m $(1) -t '$(STAGE)$(strip $(3))' $(2)

$(STAGE).list: all $(PAGES)
	@rm -rf $(STAGE)
	@$(call put_in,755,$(PROGRAMS),$(BINDIR))
	@$(call put_in,755,$(TOOLS) $(CONNECTOR) $(CLUSTER_HELPER),$(TOOLDIR))
	@$(call put_in,644,$(wildcard client/lib/slotbag*.h),$(INCLUDEDIR))
	@$(call put_in,644,$(BUILD)/lib/libslotbag.a $(SHARED).$(VERSION),$(LIBDIR))
	@cp -P $(SHARED) $(BUILD)/lib/$(SONAME) '$(STAGE)$(LIBDIR)'
	@$(FILL) client/lib/slotbag.pc.in > $(BUILD)/slotbag.pc
	@$(call put_in,644,$(BUILD)/slotbag.pc,$(LIBDIR)/pkgconfig)
	@$(FILL) client/lib/slotbag-config.cmake.in > $(BUILD)/slotbag-config.cmake
	@$(FILL) client/lib/slotbag-config-version.cmake.in > $(BUILD)/slotbag-config-version.cmake
	@$(call put_in,644,$(BUILD)/slotbag-config*.cmake,$(LIBDIR)/cmake/slotbag)
	@$(call put_in,644,client/pq/slotbag-pq.h,$(INCLUDEDIR))
	@$(call put_in,644,$(PQ_SHARED).$(VERSION),$(LIBDIR))
	@cp -P $(PQ_SHARED) $(BUILD)/lib/$(PQ_SONAME) '$(STAGE)$(LIBDIR)'
	@$(FILL) client/pq/slotbag-pq.pc.in > $(BUILD)/slotbag-pq.pc
	@$(call put_in,644,$(BUILD)/slotbag-pq.pc,$(LIBDIR)/pkgconfig)
	@$(FILL) daemon/systemd/slotbagd.service.in > $(BUILD)/slotbagd.service
	@$(call put_in,644,$(BUILD)/slotbagd.service,$(PREFIX)/lib/systemd/system)
	@$(call put,644,daemon/systemd/slotbag.sysusers,$(PREFIX)/lib/sysusers.d/slotbag.conf)
	@$(call put_in,644,daemon/systemd/slotbag.conf $(wildcard daemon/*.yml),$(DATADIR)/slotbag)
	@$(call put,644,client/cli/completion/slotbag.bash,$(DATADIR)/bash-completion/completions/slotbag)
	@$(call put_in,644,client/cli/completion/_slotbag,$(DATADIR)/zsh/site-functions)
	@scripts/install-pages '$(STAGE)$(DATADIR)/man' $(PAGES)
	@cd $(STAGE) && find . ! -type d | cut -c2- | sort > $(abspath $@)

# File by file, so that the modes of directories that exist are left alone.
install: $(STAGE).list
	@umask 022 && while read -r file; do \
		echo "$(DESTDIR)$$file" && mkdir -p "$(DESTDIR)$${file%/*}" && \
		cp -P --preserve=mode --remove-destination "$(STAGE)$$file" "$(DESTDIR)$$file" || exit 1; \
	done < $<
	@rm -rf $(STAGE) $<

deb:
	@scripts/deb $(BUILD)

# The wheel's programs carry their libraries, except those that speak TLS: the host's own get its
# security updates and know where its certificates are. The maps tell whose notices to ship.
HOST_LIBS := libpq openssl libcrypto libcurl
static_libs = -Wl,--push-state,-Bstatic $(shell $(PKG_CONFIG) --static --libs $(1)) -Wl,--pop-state
$(WHEEL)/%: private libs = $(foreach library,$(1),$(if $(filter $(HOST_LIBS),$(library)), \
	$(shell $(PKG_CONFIG) --libs $(library)),$(call static_libs,$(library)))) -Wl,-Map=$@.map

wheel: $(patsubst $(BUILD)/%,$(WHEEL)/%,$(PROGRAMS) $(TOOLS) $(CONNECTOR) $(CLUSTER_HELPER))
	@PYTHON=$(PYTHON) client/python/make-wheel $(BUILD)

uninstall: $(STAGE).list
	@while read -r file; do rm -f "$(DESTDIR)$$file"; done < $<
	@rm -rf $(STAGE) $<
	@rmdir '$(DESTDIR)$(TOOLDIR)' '$(DESTDIR)$(DATADIR)/slotbag' \
		'$(DESTDIR)$(LIBDIR)/cmake/slotbag' 2> /dev/null || true

C_FILES = $(shell find common shm client daemon bpf tests -name '*.[ch]')
TIDIED = $(filter-out %.h %.bpf.c tests/bench/dpdk/% tests/bench/iceoryx/%,$(C_FILES))

PYTHON ?= /usr/bin/python3
PYTHON_INCLUDE = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')

format:
	clang-format -i $(C_FILES)

# How far the analyser follows each function. Its own default, 225000, takes six minutes.
ANALYZER_NODES ?= 40000

$(BUILD)/tidy/%: % .clang-tidy $(SKELETONS) $(filter %.h,$(C_FILES))
	@mkdir -p $(@D)
	@clang-tidy --quiet $< -- $(if $(filter %.bpf.c,$<),$(BPF_FLAGS),$(OWN_CPPFLAGS) $(PQ_CPPFLAGS) \
		-Xclang -analyzer-config -Xclang max-nodes=$(ANALYZER_NODES) \
		$(if $(filter client/python/%,$<),-isystem $(PYTHON_INCLUDE))) > $@ 2>&1 \
		|| { cat $@; false; }

lint: $(addprefix $(BUILD)/tidy/,$(TIDIED) $(wildcard bpf/*.bpf.c))
	clang-format --dry-run --Werror $(C_FILES)
	shellcheck $$(grep -rlE '^#!.*sh$$' .ci scripts tests client/python) client/cli/completion/*.bash
	$(PYTHON) -m flake8 --config client/python/.flake8 scripts/check-layers tests/packages/kubernetes
	$(PYTHON) -m mypy --strict --cache-dir $(BUILD)/mypy scripts/check-layers
	$(PYTHON) -m mypy --strict --cache-dir $(BUILD)/mypy tests/packages/kubernetes
	tests/check-layers-can-fail
	scripts/check-layers

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2> /dev/null)
