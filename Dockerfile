# docker build -t gpuelm .                             for CUDA 13
# docker build -t gpuelm --build-arg DEVICE=cuda12 .   for older drivers and GPUs
# docker build -t gpuelm --build-arg DEVICE=cpu .      without CUDA
#
# The CUDA libraries come as wheels with CuPy, and the driver comes from the host, so the image
# needs no CUDA base image.
ARG PYTHON_VERSION=3.12

FROM python:${PYTHON_VERSION}-slim AS build
ARG DEVICE=cuda13
WORKDIR /source
RUN apt-get update -q && apt-get install -qy --no-install-recommends gcc libc6-dev
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY kernels kernels
COPY gpuelm gpuelm
RUN case "$DEVICE" in \
        cpu) target=. ;; \
        cuda12 | cuda13) target=".[$DEVICE]" ;; \
        *) echo "DEVICE must be cuda13, cuda12 or cpu, not '$DEVICE'." >&2; exit 1 ;; \
    esac \
    && python -m venv /opt/gpuelm \
    && /opt/gpuelm/bin/python -m pip install --no-cache-dir "$target"

FROM python:${PYTHON_VERSION}-slim
COPY --from=build /opt/gpuelm /opt/gpuelm
RUN useradd --create-home --uid 1000 gpuelm
# CuPy keeps compiled kernels where any user can write, so that `docker run --user` works too.
ENV PATH=/opt/gpuelm/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    CUPY_CACHE_DIR=/tmp/cupy \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/gpuelm
CMD ["python", "-m", "gpuelm", "check"]
