# The server's image. docs/kubernetes.md says how to build and run it.
#
# There is no CUDA base image: PyTorch's wheels bring the CUDA libraries and Triton, and the
# container runtime brings the driver.
FROM debian:bookworm-slim

# Triton compiles its launchers at run time, with a C compiler and Python's headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/turnout
ENV PATH=/opt/turnout/bin:$PATH

# PyTorch has its own layer, which a change to the source leaves alone. TORCH_INDEX_URL chooses
# another of its builds.
ARG TORCH_INDEX_URL=
COPY constraints.txt /usr/src/turnout/
RUN pip install --no-cache-dir --constraint /usr/src/turnout/constraints.txt \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch

COPY pyproject.toml README.md LICENSE /usr/src/turnout/
COPY src /usr/src/turnout/src
RUN pip install --no-cache-dir --constraint /usr/src/turnout/constraints.txt \
        "/usr/src/turnout[media]"

RUN useradd --uid 10001 --user-group --create-home turnout \
    && install --directory --owner turnout --group turnout /var/cache/turnout /var/cache/huggingface
# Triton's own default is under the home folder, where each new container would compile again.
ENV TURNOUT_CACHE_DIR=/var/cache/turnout \
    TRITON_CACHE_DIR=/var/cache/turnout/triton \
    HF_HOME=/var/cache/huggingface
# Some clusters mount NVIDIA's driver in this folder, and do not add it to the linker's cache.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/var/cache/turnout", "/var/cache/huggingface"]
# Kubernetes can verify runAsNonRoot only for a number.
USER 10001:10001
WORKDIR /home/turnout
EXPOSE 8000

# tini passes signals on to the server, and reaps orphaned processes.
ENTRYPOINT ["tini", "--", "turnout", "serve", "--host", "0.0.0.0"]
CMD ["--help"]
