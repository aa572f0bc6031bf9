# Build from the repository's root. docs/getting-started/install.md has the commands. Status: never built.
ARG CUDA_VERSION=13.0.2
ARG ROCM_VERSION=7.2
ARG UBUNTU_VERSION=24.04
ARG TORCH_VERSION=2.13.0
ARG RAY_VERSION=2.61.0
ARG EXTRAS=ray,datasets,s3,tensorboard,wandb

FROM scratch AS source
COPY pyproject.toml README.md LICENSE /burnish/
COPY src /burnish/src
COPY deploy/install.sh /burnish/

# The development image, since vLLM compiles some kernels at start-up.
FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu${UBUNTU_VERSION} AS cuda
ARG TORCH_VERSION RAY_VERSION EXTRAS
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu130
# Each is left out when empty.
ARG EFA_VERSION=""
ARG VLLM_VERSION=""
ENV PATH=/opt/venv/bin:$PATH
RUN --mount=from=source,source=/burnish,target=/burnish,rw bash /burnish/install.sh
ENV LD_LIBRARY_PATH=${EFA_VERSION:+/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:}$LD_LIBRARY_PATH
WORKDIR /work
CMD ["burnish", "--help"]

FROM rocm/dev-ubuntu-${UBUNTU_VERSION}:${ROCM_VERSION} AS rocm
ARG ROCM_VERSION TORCH_VERSION RAY_VERSION EXTRAS
ARG TORCH_INDEX=https://download.pytorch.org/whl/rocm${ROCM_VERSION}
ENV PATH=/opt/venv/bin:$PATH
RUN --mount=from=source,source=/burnish,target=/burnish,rw bash /burnish/install.sh
WORKDIR /work
CMD ["burnish", "--help"]
