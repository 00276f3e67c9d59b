FROM 127.0.0.1:5000/debian
ENV ANSWER=/app/answer
WORKDIR /app
COPY numbers.txt .
RUN touch $ANSWER
