# One image for every role, with or without a GPU: torch's wheel brings its own CUDA libraries.
FROM python:3.12-slim

# The C compiler builds the CPU kernels for the host's processor, and Triton's launchers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# Override it to match your CUDA driver. It has its own layer, since it is most of the image.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"

COPY pyproject.toml README.md LICENSE /src/
COPY kernels /src/kernels
COPY shared /src/shared
COPY services /src/services
RUN pip install --no-cache-dir "/src[otel]"

# A new named volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 10001 kvrelay \
    && install --directory --owner kvrelay /models /secret
USER 10001
WORKDIR /home/kvrelay
ENV HF_HOME=/models

EXPOSE 8000
CMD ["kvrelay", "serve", "HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]
