# One image for the head, the workers and the gateways. In the repository's root:
#   docker build -f deploy/Dockerfile -t kvferry:0.1.0 .
# For a smaller one without CUDA, add --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu

FROM python:3.14-slim AS wheel
COPY . /src
RUN pip wheel --no-deps --wheel-dir /wheels /src

FROM python:3.14-slim
# Triton compiles its launchers with gcc, and UCX reaches RDMA devices through the verbs libraries.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev ibverbs-providers librdmacm1 redis-server \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX=
COPY scripts/constraints.txt /etc/kvferry/constraints.txt
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
    "$(grep '^torch==' /etc/kvferry/constraints.txt)"
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir -c /etc/kvferry/constraints.txt /wheels/*.whl
RUN useradd --uid 1000 --create-home kvferry && install -d -o kvferry -g kvferry /data /models

USER 1000
# `utility` brings NVML, for the energy counter.
ENV HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
# GKE mounts the driver here, and leaves it to the image to name these directories.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
EXPOSE 8000 8001
ENTRYPOINT ["kvferry"]
CMD ["--help"]
