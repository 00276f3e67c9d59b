# The template that e2b-code-interpreter starts:
#   coppice build templates/code-interpreter --name code-interpreter-v1
FROM base
ARG PACKAGES="matplotlib numpy pandas"
ARG PIP_OPTIONS=""
RUN [ -z "$PACKAGES" ] || pip install --no-cache-dir --root-user-action=ignore $PIP_OPTIONS $PACKAGES
COPY server.py kernel.py /opt/interpreter/
ENV MPLBACKEND=agg
USER user
CMD ["python3", "/opt/interpreter/server.py"]
HEALTHCHECK CMD curl --fail --silent http://localhost:49999/health
