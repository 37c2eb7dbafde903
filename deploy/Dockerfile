# From the repository's root: docker build -f deploy/Dockerfile -t farhand:local .
FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/farhand && /opt/farhand/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/farhand /opt/farhand
COPY deploy/check.py /opt/farhand/check.py
ENV PATH=/opt/farhand/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --user-group --no-create-home farhand
# By number, since Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
# gRPC, and the port for arrays that the manifests give as --data-port.
EXPOSE 7000 7001
CMD ["farhand", "--help"]
