# The CPU worker and the producer.
FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /src
COPY . .
RUN UV_PROJECT_ENVIRONMENT=/opt/poolq uv sync --frozen --no-dev --extra formats --extra cloud --no-editable --compile-bytecode

FROM python:3.12-slim
COPY --from=build /opt/poolq /opt/poolq
RUN useradd --create-home --uid 10001 poolq && install -d -o poolq /home/poolq/out /home/poolq/data
USER poolq
WORKDIR /home/poolq
ENV PATH=/opt/poolq/bin:$PATH
CMD ["poolq", "worker", "-d", "CPU"]
