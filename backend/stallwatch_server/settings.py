"""The server's configuration: flags, then ``STALLWATCH_*`` variables, then defaults."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from stallwatch._core.addresses import PREFIX, is_loopback, parse_server
from stallwatch._core.findings import SEVERITIES, Severity
from stallwatch_server.diagnosis.thresholds import Thresholds

DEFAULT_PORT = 7878


def _check_url(url: SecretStr) -> SecretStr:
    try:
        HttpUrl(url.get_secret_value())
    except ValueError:
        raise ValueError("expected an http or https URL") from None
    return SecretStr(url.get_secret_value().strip())


SecretUrl = Annotated[SecretStr, AfterValidator(_check_url)]


class Route(BaseModel):
    """One destination of alerts, and which of them it gets."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(pattern=r"^[\w#][\w .#-]{0,59}$")
    slack: SecretUrl | None = None
    webhook: SecretUrl | None = None
    secret: SecretStr | None = Field(default=None, min_length=1)
    projects: frozenset[str] | None = None  # None for all
    severity: Literal["warning", "critical"] = "warning"  # and above
    at_end: bool | None = None  # also a message when a run ends; None leaves it to the setting

    @model_validator(mode="after")
    def _check_kind(self) -> Route:
        if (self.slack is None) == (self.webhook is None):
            raise ValueError('a route needs either "slack" or "webhook"')
        if (self.webhook is None) != (self.secret is None):
            raise ValueError('"webhook" and "secret", which signs its messages, go together')
        return self

    @property
    def url(self) -> str:
        url = self.slack or self.webhook
        assert url is not None
        return url.get_secret_value()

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
    slack_webhook: SecretUrl | None = None
    webhook_secret: SecretStr | None = None
    webhook: SecretUrl | None = None
    alert_routes: list[Route] = []
    alert_at_end: bool = False
    keep_raw_days: float = Field(14, gt=0)
    keep_rollups_days: float = Field(365, gt=0)
    max_size_gib: float = Field(10, gt=0)
    behind_after: float = Field(10, gt=0, le=1e9)  # seconds of lag
    max_agents: int = Field(8192, gt=0)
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

    @field_validator("webhook")
    @classmethod
    def _check_signed(cls, url: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if url is not None and info.data.get("webhook_secret") is None:
            raise ValueError(f"also set {PREFIX}WEBHOOK_SECRET, which signs its messages")
        return url

    @field_validator("alert_routes")
    @classmethod
    def _check_names(cls, routes: list[Route], info: ValidationInfo) -> list[Route]:
        short = {"slack": "slack_webhook", "webhook": "webhook"}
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
        if self.webhook is not None:
            routes.append(Route(name="webhook", webhook=self.webhook, secret=self.webhook_secret))
        default = {"at_end": self.alert_at_end}
        return [r.model_copy(update=default) if r.at_end is None else r for r in routes]
