# `base` is the node's own template. Any image will do.
FROM base AS data
RUN seq 4 8 >/numbers.txt
COPY more.txt /
RUN cat /more.txt >>/numbers.txt

FROM base
ENV ANSWER=/app/answer
WORKDIR /app
COPY --from=data /numbers.txt .
