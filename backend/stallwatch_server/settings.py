"""The server's configuration: flags, then ``STALLWATCH_*`` variables, then defaults."""

from __future__ import annotations

import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    SecretStr,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from stallwatch._core.addresses import PREFIX, is_loopback, parse_server
from stallwatch._core.findings import SEVERITIES, Severity
from stallwatch_server.diagnosis.thresholds import Thresholds

DEFAULT_PORT = 7878
SLACK_API_URL = "https://slack.com/api"


def _check_url(url: SecretStr) -> SecretStr:
    try:
        HttpUrl(url.get_secret_value())
    except ValueError:
        raise ValueError("expected an http or https URL") from None
    return SecretStr(url.get_secret_value().strip())


def _check_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", bare := token.get_secret_value().strip()) or "://" in bare:
        raise ValueError("expected a Slack bot token, such as xoxb-...")
    return SecretStr(bare)


SecretUrl = Annotated[SecretStr, AfterValidator(_check_url)]
SlackToken = Annotated[SecretStr, AfterValidator(_check_token)]
SlackChannel = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Route(BaseModel):
    """One destination of alerts, and which of them it gets."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(pattern=r"^[\w#][\w .#-]{0,59}$")
    slack: SecretUrl | None = None
    slack_bot_token: SlackToken | None = None
    channel: SlackChannel | None = None
    slack_api_url: SecretUrl | None = None  # None leaves it to the setting
    webhook: SecretUrl | None = None
    secret: SecretStr | None = Field(default=None, min_length=1)
    projects: frozenset[str] | None = None  # None for all
    severity: Literal["warning", "critical"] = "warning"  # and above
    at_end: bool | None = None  # also a message when a run ends; None leaves it to the setting

    @model_validator(mode="after")
    def _check_kind(self) -> Route:
        if sum(kind is not None for kind in (self.slack, self.slack_bot_token, self.webhook)) != 1:
            raise ValueError('a route needs either "slack", "slack_bot_token" or "webhook"')
        if (self.slack_bot_token is None) != (self.channel is None):
            raise ValueError('"slack_bot_token" and "channel" go together')
        if (self.webhook is None) != (self.secret is None):
            raise ValueError('"webhook" and "secret", which signs its messages, go together')
        return self

    @property
    def url(self) -> str:
        url = self.slack or self.webhook or self.slack_api_url
        return url.get_secret_value() if url else SLACK_API_URL

    @property
    def is_slack(self) -> bool:
        return self.webhook is None

    def wants(self, project: str, severity: Severity, is_end: bool = False) -> bool:
        grave_enough = SEVERITIES.index(severity) >= SEVERITIES.index(self.severity)
        is_wanted = bool(self.at_end) if is_end else grave_enough
        return is_wanted and (self.projects is None or project in self.projects)


class Settings(BaseSettings, Thresholds):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True)

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    db: str | None = Field(None, repr=False)
    public_url: str | None = None
    auth: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    slack_webhook: SecretUrl | None = None
    slack_bot_token: SlackToken | None = None
    slack_channel: SlackChannel | None = Field(None, validate_default=True)
    slack_api_url: SecretUrl | None = None
    webhook_secret: SecretStr | None = None
    webhook: SecretUrl | None = None
    alert_routes: list[Route] = []
    alert_at_end: bool = False
    keep_raw_days: float = Field(14, gt=0)
    keep_rollups_days: float = Field(365, gt=0)
    max_size_gib: float = Field(10, gt=0)
    behind_after: float = Field(10, gt=0, le=1e9)  # seconds of lag
    max_agents: int = Field(32_768, gt=0)
    idle_exit: float = Field(3600, gt=0)  # seconds; only for a server that `run` started

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: object) -> object:
        """Kubernetes sets STALLWATCH_PORT=tcp://... wherever a service is named stallwatch."""
        return DEFAULT_PORT if str(port).startswith("tcp://") else port

    @field_validator("public_url")
    @classmethod
    def _check_public_url(cls, url: str | None) -> str | None:
        return parse_server(url) if url else None

    @field_validator("slack_channel")
    @classmethod
    def _check_bot(cls, channel: str | None, info: ValidationInfo) -> str | None:
        if (channel is None) != (info.data.get("slack_bot_token") is None):
            raise ValueError(f"set both this and {PREFIX}SLACK_BOT_TOKEN, or neither")
        return channel

    @field_validator("webhook")
    @classmethod
    def _check_signed(cls, url: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if url is not None and info.data.get("webhook_secret") is None:
            raise ValueError(f"also set {PREFIX}WEBHOOK_SECRET, which signs its messages")
        return url

    @field_validator("alert_routes")
    @classmethod
    def _check_names(cls, routes: list[Route], info: ValidationInfo) -> list[Route]:
        short = {"slack": "slack_webhook", "slack-bot": "slack_bot_token", "webhook": "webhook"}
        names = [name for name, field in short.items() if info.data.get(field)]
        for route in routes:
            if route.name in names:
                raise ValueError(f"two routes are named {route.name!r}")
            names.append(route.name)
        return routes

    @property
    def needs_sign_in(self) -> bool:
        return self.auth or self.public_url is not None or not is_loopback(self.host)

    @property
    def routes(self) -> list[Route]:
        routes = list(self.alert_routes)
        if self.slack_webhook is not None:
            routes.append(Route(name="slack", slack=self.slack_webhook))
        if (token := self.slack_bot_token) is not None:
            routes.append(
                Route(name="slack-bot", slack_bot_token=token, channel=self.slack_channel)
            )
        if self.webhook is not None:
            routes.append(Route(name="webhook", webhook=self.webhook, secret=self.webhook_secret))
        defaults = {"at_end": self.alert_at_end, "slack_api_url": self.slack_api_url}
        return [
            route.model_copy(
                update=defaults | route.model_dump(include=set(defaults), exclude_none=True)
            )
            for route in routes
        ]
