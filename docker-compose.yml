# docker compose up -d                        the server, on SQLite
# docker compose --profile postgres up -d     with PostgreSQL
# docs/how-to/deploy-the-server.md says what goes into .env.
services:
  stallwatch:
    build: .
    # It also exits, and so starts again, while PostgreSQL is not ready yet.
    restart: unless-stopped
    ports:
      - "7878:7878"
    volumes:
      - data:/data
    environment:
      STALLWATCH_DB: ${STALLWATCH_DB:-}
      STALLWATCH_PUBLIC_URL: ${STALLWATCH_PUBLIC_URL:-}
      STALLWATCH_SLACK_WEBHOOK: ${STALLWATCH_SLACK_WEBHOOK:-}
      STALLWATCH_SLACK_BOT_TOKEN: ${STALLWATCH_SLACK_BOT_TOKEN:-}
      STALLWATCH_SLACK_CHANNEL: ${STALLWATCH_SLACK_CHANNEL:-}
      STALLWATCH_SLACK_API_URL: ${STALLWATCH_SLACK_API_URL:-}
      STALLWATCH_WEBHOOK: ${STALLWATCH_WEBHOOK:-}
      STALLWATCH_WEBHOOK_SECRET: ${STALLWATCH_WEBHOOK_SECRET:-}
      STALLWATCH_ALERT_ROUTES: ${STALLWATCH_ALERT_ROUTES:-}
      STALLWATCH_KEEP_RAW_DAYS: ${STALLWATCH_KEEP_RAW_DAYS:-}
      STALLWATCH_KEEP_ROLLUPS_DAYS: ${STALLWATCH_KEEP_ROLLUPS_DAYS:-}
      STALLWATCH_MAX_SIZE_GIB: ${STALLWATCH_MAX_SIZE_GIB:-}
    ulimits:
      nofile: 65536 # a socket for each rank

  postgres:
    image: postgres:15
    profiles: [postgres]
    restart: unless-stopped
    volumes:
      - postgres:/var/lib/postgresql/data
    environment:
      POSTGRES_USER: stallwatch
      # The image refuses to start without one.
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-}
    healthcheck:
      test: [CMD, pg_isready, --username=stallwatch]
      interval: 10s

volumes:
  data:
  postgres:
