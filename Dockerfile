FROM python:3.15-slim AS build
RUN pip install --no-cache-dir uv==0.14.1
ENV UV_PROJECT_ENVIRONMENT=/opt/shf UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /src
# Install the dependencies first, so that their layer stays cached when the code changes.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --all-extras --no-dev --no-install-project
COPY README.md LICENSE ./
COPY src src
RUN uv sync --locked --all-extras --no-dev --no-editable

FROM python:3.15-slim
COPY --from=build /opt/shf /opt/shf
ENV PATH=/opt/shf/bin:$PATH
# shf reads $CONFIG, or else ./config.conf: this file takes its settings from environment variables.
WORKDIR /etc/shf
COPY config/docker.conf config.conf
# The daemon touches this file every 5s, with any config. /dev/shm is writable in a read-only container too.
ENV SHF_ALIVE_FILE=/dev/shm/shf-alive
HEALTHCHECK --interval=10s --start-period=30s CMD test -n "$(find "$SHF_ALIVE_FILE" -mmin -0.5)"
USER 65532:65532
ENTRYPOINT ["shf"]
