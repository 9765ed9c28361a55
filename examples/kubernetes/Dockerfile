# From the top of the repository: docker build -f examples/kubernetes/Dockerfile -t changeover .
FROM python:3.11-bookworm AS build
COPY pyproject.toml setup.py README.md MANIFEST.in /source/
COPY fastcore /source/fastcore
COPY protos /source/protos
COPY services /source/services
RUN python -m venv /opt/changeover && /opt/changeover/bin/pip install --no-cache-dir '/source[postgresql]'

FROM python:3.11-slim-bookworm
COPY --from=build /opt/changeover /opt/changeover
RUN useradd --uid 10000 --create-home --home-dir /var/lib/changeover changeover
USER 10000
ENV PATH=/opt/changeover/bin:$PATH CHANGEOVER_HOME=/var/lib/changeover/home
ENTRYPOINT ["changeover"]
