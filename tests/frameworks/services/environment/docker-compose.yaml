services:
  main:
    depends_on:
      store:
        condition: service_healthy
  store:
    image: 127.0.0.1:5000/store
    init: true
    command: [httpd, -f, -p, "8080", -h, /www]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8080/numbers.txt"]
      interval: 2s
      retries: 60
