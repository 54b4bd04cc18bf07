# Wraps the archive that `./dev package` writes. `./dev image` builds it, and so does:
#
#     docker build -f deploy/Dockerfile --build-arg VARIANT=cuda -t ringfold:0.1.0-cuda out
#
# VARIANT is cpu, cuda or cuda-rdma.
ARG VARIANT=cpu
ARG BASE=debian:12-slim

FROM ${BASE} AS cpu

# NVIDIA's CUDA 13.0 images have older versions of both. Those of NCCL can hang.
FROM python:3.12-slim AS wheels
RUN pip install --no-deps --target /wheels nvidia-nccl-cu13==2.30.7 nvidia-cudnn-cu13==9.19.0.56

# The container runtime adds the host's driver.
FROM nvidia/cuda:13.0.2-runtime-ubuntu24.04 AS cuda
COPY --from=wheels /wheels/nvidia/nccl/lib /wheels/nvidia/cudnn/lib /opt/nvidia/lib/
ENV LD_LIBRARY_PATH=/opt/nvidia/lib:$LD_LIBRARY_PATH

FROM cuda AS cuda-rdma
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

FROM ${VARIANT}
ADD ringfold-*-linux-*.tar.gz /opt/
ENV PATH=/opt/ringfold/bin:$PATH
USER 65532:65532
EXPOSE 7465 9465
ENTRYPOINT ["/opt/ringfold/bin/ringfold"]
CMD ["--help"]
