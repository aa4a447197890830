# docker build -t sconce .                        for the CPU
# docker build -t sconce:cuda --target cuda .     for NVIDIA cards
ARG CUDA_VERSION=12.8.1

FROM rust:1.95-slim-bookworm AS toolchain

FROM toolchain AS build-cpu
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS build-cuda
# The oldest cards that the portable back end's kernels must run on. The tuned ones are compiled at start-up.
ARG CUDA_COMPUTE_CAP=80
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=toolchain /usr/local/rustup /usr/local/rustup
COPY --from=toolchain /usr/local/cargo /usr/local/cargo
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local --features cuda

FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda
COPY --from=build-cuda /usr/local/bin/sconce /usr/local/bin/
RUN install -d -o 10001 -g 10001 /cache
USER 10001:10001
ENV SCONCE_HOST=0.0.0.0 XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["sconce"]
CMD ["serve"]

FROM debian:bookworm-slim AS cpu
COPY --from=toolchain /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build-cpu /usr/local/bin/sconce /usr/local/bin/
RUN install -d -o 10001 -g 10001 /cache
USER 10001:10001
ENV SCONCE_HOST=0.0.0.0 XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["sconce"]
CMD ["serve"]
