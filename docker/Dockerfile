# From the repository's root:
#   docker build -f docker/Dockerfile -t octavo:gpu .
#   docker build -f docker/Dockerfile -t octavo:cpu --target cpu --build-arg TORCH_INDEX_URL=... .

# PyTorch's wheels bring CUDA's libraries, and this image has the headers that Triton needs.
FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/octavo/bin:$PATH


FROM base AS install
ARG TORCH_VERSION=2.13.0
# PyTorch's index for CPUs or for another CUDA. By default, pip's own, whose build is for CUDA.
ARG TORCH_INDEX_URL=
RUN python -m venv /opt/octavo \
    && pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} \
        "torch==$TORCH_VERSION"
WORKDIR /source
COPY pyproject.toml README.md ./
COPY kernels kernels
COPY engine engine
COPY server server
# Such as "ray".
ARG EXTRAS=
RUN pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"


FROM base AS runtime
RUN useradd --uid 10001 --create-home octavo \
    && install -d -o octavo -g octavo /cache/models /cache/kernels
ENV HF_HOME=/cache/models TRITON_CACHE_DIR=/cache/kernels
VOLUME ["/cache/models", "/cache/kernels"]
WORKDIR /home/octavo
EXPOSE 8000
# A first start downloads the model. Unlike urllib, http.client ignores HTTP_PROXY.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["python", "-S", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# With no shell in between, the server gets the signal to stop, and drains.
ENTRYPOINT ["octavo", "serve", "--host=0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]


FROM runtime AS cpu
COPY --from=install /opt/octavo /opt/octavo
USER 10001


FROM runtime AS gpu
# Triton compiles each kernel's launcher at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# Some Kubernetes services mount the driver's libraries in this folder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=install /opt/octavo /opt/octavo
USER 10001
