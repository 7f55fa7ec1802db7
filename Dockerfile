# For a sidecar or an init container: docker build -t rankwatch:0.1.0 .
# Its Python need not be the job's.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml ./
# Every dependency but torch, which only workers import.
RUN python -c "import re, tomllib; \
    project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
    print(*(d for d in project['dependencies'] if not re.match(r'torch(?![\w.-])', d)), sep='\n')" \
    > requirements.txt
RUN python -m venv /opt/rankwatch \
    && /opt/rankwatch/bin/pip install --no-cache-dir --requirement requirements.txt
COPY README.md LICENSE ./
COPY exporter ./exporter
# The package gets a path that does not depend on the Python, for an init container to copy.
RUN /opt/rankwatch/bin/pip install --no-cache-dir --no-deps . \
    && cd /opt/rankwatch/lib/python3*/site-packages \
    && mkdir /opt/rankwatch/package && mv rankwatch /opt/rankwatch/package/ \
    && echo /opt/rankwatch/package > rankwatch.pth

FROM ${BASE}
COPY --from=build /opt/rankwatch /opt/rankwatch
# Mount volumes on these two, and the root file system can be read-only.
RUN install -d -m 1777 /run/rankwatch /var/lib/rankwatch
ENV PATH=/opt/rankwatch/bin:$PATH \
    RANKWATCH_RUNTIME_DIR=/run/rankwatch \
    RANKWATCH_INCIDENT_DIR=/var/lib/rankwatch/incidents \
    RANKWATCH_LOST_TIME_DIR=/var/lib/rankwatch/lost-time
# Any user will do, but it must be the job's.
USER 1000:1000
EXPOSE 29310
ENTRYPOINT ["rankwatch"]
CMD ["agent"]
