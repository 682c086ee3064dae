# From the repository's root:  docker build --file deploy/Dockerfile --tag engine-core:0.1.0 .
# For GPUs: --build-arg EXTRAS='[cuda]'. For a small image without torch: EXTRAS='[images]'.
ARG EXTRAS="[torch]"

FROM python:3.11-slim AS base

FROM base AS build
ARG EXTRAS
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
# The image may run on any processor, and must not be built without its kernels.
RUN python -m venv /opt/engine-core \
    && ENGINE_CORE_KERNELS=all /opt/engine-core/bin/pip install --no-cache-dir \
        --constraint /source/constraints.txt "/source${EXTRAS}"

FROM base
ARG EXTRAS
# Triton compiles its launchers as it runs.
RUN case "${EXTRAS}" in *cuda*) \
        apt-get update \
        && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -r /var/lib/apt/lists ;; \
    esac
COPY --from=build /opt/engine-core /opt/engine-core
RUN useradd --uid 1000 --create-home engine
USER 1000
# A new volume that is mounted here takes this folder's owner.
RUN mkdir /home/engine/.cache
# GKE mounts NVIDIA's driver under /usr/local/nvidia, and does not tell the loader.
ENV PATH=/opt/engine-core/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENTRYPOINT ["engine-core"]
CMD ["--help"]
