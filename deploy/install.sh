#!/usr/bin/env bash
# What both targets of the Dockerfile install. Its build arguments arrive as variables.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1

# Triton needs a compiler, the `code` reward needs bubblewrap, and KubeRay's probes need wget.
apt-get update
apt-get install -y --no-install-recommends \
    bubblewrap build-essential ca-certificates python3-dev python3-venv wget

if [ -n "${EFA_VERSION:-}" ]; then
    # It brings libfabric, and the plugin through which NCCL uses that.
    folder=$(mktemp -d)
    wget -qO- "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_VERSION.tar.gz" |
        tar -xz -C "$folder" --strip-components=1
    flags=(-y --skip-kmod --skip-limit-conf --no-verify)
    # Newer installers would take NVIDIA's base for an NGC image, and install another plugin.
    if grep -q -e --disable-ngc "$folder/efa_installer.sh"; then flags+=(--disable-ngc); fi
    (cd "$folder" && ./efa_installer.sh "${flags[@]}")
    ls /opt/amazon/ofi-nccl/lib/libnccl-net*.so # without it, NCCL would quietly use TCP
    rm -rf "$folder"
fi
rm -rf /var/lib/apt/lists/*

python3 -m venv /opt/venv
/opt/venv/bin/pip install --index-url "$TORCH_INDEX" "torch==$TORCH_VERSION"
# In one call, so that no package can replace this torch.
/opt/venv/bin/pip install "/burnish[$EXTRAS]" "torch==$TORCH_VERSION" "ray==$RAY_VERSION" \
    ${VLLM_VERSION:+"vllm==$VLLM_VERSION"}
