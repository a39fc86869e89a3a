# The server. docs/serving.md says how to build and run it.

FROM python:3.12-slim-bookworm AS build
# The distribution's release fixes the compiler's version.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml setup.cfg setup.py MANIFEST.in README.md ./
COPY jaxdiff jaxdiff
# A failed build of the CPU kernels is then an error, and not a slow image.
ENV JAXDIFF_STRICT_BUILD=1
RUN python -m venv /opt/jaxdiff && /opt/jaxdiff/bin/pip install --no-cache-dir ".[serve]"

# JAX's wheels bring CUDA with them, so the host needs only its driver.
FROM build AS build-cuda
RUN /opt/jaxdiff/bin/pip install --no-cache-dir ".[serve,cuda]"

FROM python:3.12-slim-bookworm AS server
RUN useradd --create-home --uid 1000 jaxdiff && install -d -o jaxdiff /home/jaxdiff/.cache
USER 1000
WORKDIR /home/jaxdiff
ENV PATH=/opt/jaxdiff/bin:$PATH
EXPOSE 8000
HEALTHCHECK --start-period=10m \
  CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
# On this address the server refuses to start without JAXDIFF_API_KEY.
ENTRYPOINT ["jaxdiff", "--mode=serve", "--host=0.0.0.0"]

FROM server AS cuda
COPY --from=build-cuda /opt/jaxdiff /opt/jaxdiff
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM server AS cpu
COPY --from=build /opt/jaxdiff /opt/jaxdiff
