# Build from the repository root: docker build -f deploy/Dockerfile -t tailrace:0.1.0 .

FROM rust:1.100-slim-trixie AS build
# g++, make, perl and zlib are needed to build librdkafka.
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      g++ libprotobuf-dev libssl-dev make perl pkg-config protobuf-compiler zlib1g-dev
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --locked --release --package tailrace \
 && install -s target/release/tailrace /usr/local/bin/tailrace

# With `gpfdist.expose: service`, the chart starts workers through `sh`, so this image must include it.
FROM debian:trixie-slim
# For JDBC sources: --build-arg PACKAGES=openjdk-25-jre-headless
ARG PACKAGES=
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates libssl3t64 zlib1g $PACKAGES \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/tailrace /usr/local/bin/tailrace
USER 65532:65532
EXPOSE 7420 8081
ENTRYPOINT ["tailrace"]
CMD ["--help"]
