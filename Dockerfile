FROM python:3.14-slim AS source
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/mefa/bin:$PATH
WORKDIR /source
RUN python -m venv /opt/mefa
COPY pyproject.toml constraints.txt README.md ./
COPY client_sdk client_sdk
COPY server server

FROM source AS build-authentication
# Versions are pinned in constraints.txt.
# hadolint ignore=DL3013
RUN pip install --constraint constraints.txt '.[authenticate,cluster,otel]'

FROM build-authentication AS build-server
# PyPI's torch for Linux brings several gigabytes of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# hadolint ignore=DL3013
RUN pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && pip install --constraint constraints.txt '.[server,pretrained,cluster]'

FROM python:3.14-slim AS runtime
RUN useradd --uid 10001 --create-home mefa && install -d -o mefa -m 700 /store
ENV PATH=/opt/mefa/bin:$PATH MEFA_STORE=/store MEFA_LISTEN=0.0.0.0:50051
USER 10001
VOLUME /store
EXPOSE 50051
HEALTHCHECK --interval=30s --timeout=10s --start-period=20s CMD ["mefa", "health"]
ENTRYPOINT ["mefa"]
CMD ["serve"]

FROM runtime AS authentication
COPY --from=build-authentication /opt/mefa /opt/mefa
ENV MEFA_AUTHENTICATION_ONLY=true

FROM runtime AS server
COPY --from=build-server /opt/mefa /opt/mefa
