# Build it from the top of slotbag's source tree; ../cluster.md has the commands.
FROM debian:12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends make
COPY . /src
RUN make -C /src deps DEPS=deb deb

FROM debian:12-slim AS etcd
RUN apt-get update && apt-get install -y --no-install-recommends etcd-server etcd-client

# Naming systemd-standalone-sysusers keeps the rest of systemd out.
FROM debian:12-slim AS slotbag
COPY --from=build /src/build/deb/*.deb /debs/
RUN apt-get update && apt-get install -y --no-install-recommends systemd-standalone-sysusers \
    /debs/slotbag_*.deb /debs/slotbag-cluster_*.deb /debs/slotbag-connector_*.deb
